"""Checks the results of the backend "pslite". Every rank of a job runs every check.

As a program under torchrun, it takes the device.
"""

import contextlib
import copy
import gc
import itertools
import sys
import tempfile
import threading
import unittest
import warnings
import weakref

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed import ReduceOp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import pslite.torch

raises = unittest.TestCase().assertRaisesRegex
FLOATS = torch.float32, torch.float64, torch.float16, torch.bfloat16
INTEGERS = torch.int8, torch.uint8, torch.int32, torch.int64
ARITHMETIC = ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.PRODUCT
BITWISE = ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR


def same(found, expected):
    assert_close(found, expected, rtol=0, atol=0, check_device=False)


class Checks:
    def __init__(self, device):
        self.device = device
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.ranks = range(self.size)
        self.gloo = dist.new_group(backend="gloo")

    def of(self, rank, *shape, dtype=torch.float32):
        """What that rank contributes: small whole numbers, whose sums and products are exact."""
        numbers = torch.randint(4, shape, generator=torch.Generator().manual_seed(rank))
        return numbers.to(self.device, dtype)

    def own(self, *shape, **options):
        return self.of(self.rank, *shape, **options)

    def total(self, *shape, **options):
        return sum(self.of(rank, *shape, **options) for rank in self.ranks)

    def blank(self, *shape, dtype=torch.float32):
        return torch.full(shape, 9, device=self.device).to(dtype)

    def check_reductions(self):
        for dtype, op in [
            *itertools.product(FLOATS, [*ARITHMETIC, ReduceOp.AVG]),
            *itertools.product(INTEGERS, ARITHMETIC + BITWISE),
            *itertools.product([torch.bool], ARITHMETIC),
            (torch.complex64, ReduceOp.SUM),
        ]:
            shape = self.size, 37
            expected = self.own(*shape, dtype=dtype).cpu()
            dist.all_reduce(expected, op, self.gloo)
            everywhere, on_root = self.own(*shape, dtype=dtype), self.own(*shape, dtype=dtype)
            part = self.blank(1, 37, dtype=dtype)
            dist.reduce_scatter_tensor(part, everywhere, op)
            dist.all_reduce(everywhere, op)
            dist.reduce(on_root, 1, op)
            compare = assert_close if op == ReduceOp.AVG else same
            compare(everywhere.cpu(), expected)
            compare(part[0].cpu(), expected[self.rank])
            compare(
                on_root.cpu(), expected if self.rank == 1 else self.own(*shape, dtype=dtype).cpu()
            )

    def check_copies(self):
        dtypes = *FLOATS, *INTEGERS, torch.bool, torch.int16, torch.complex128
        for dtype, count in [
            *((dtype, 5) for dtype in dtypes),
            (FLOATS[0], 0),
            (FLOATS[0], 700_001),
        ]:
            rows = [self.of(rank, self.size, count, dtype=dtype) for rank in self.ranks]
            own, is_root = rows[self.rank], self.rank == 1
            found = own.clone()
            dist.broadcast(found, 1)
            same(found, rows[1])
            found = self.blank(self.size, count, dtype=dtype)
            dist.all_to_all_single(found, own)
            same(found, torch.stack([each[self.rank] for each in rows]))
            dist.all_gather_into_tensor(found, own[0])
            same(found, torch.stack([each[0] for each in rows]))
            dist.gather(own[1], list(found) if is_root else None, 1)
            same(found, torch.stack([each[int(is_root)] for each in rows]))
            dist.scatter(found[0], list(own) if is_root else None, 1)
            same(found[0], rows[1][self.rank])

    def check_parts_of_different_sizes(self):
        parts = [self.blank(rank) for rank in self.ranks]
        dist.all_gather(parts, self.own(self.rank))
        same(parts, [self.of(rank, rank) for rank in self.ranks])
        dist.reduce_scatter(parts[self.rank], [self.own(rank) for rank in self.ranks])
        same(parts[self.rank], self.total(self.rank))
        expected = [self.of(rank, self.rank + 2 * rank, 2) for rank in self.ranks]
        sent = [self.own(rank + 2 * self.rank, 2) for rank in self.ranks]
        parts = [self.blank(*part.shape) for part in expected]
        dist.all_to_all(parts, sent)
        same(parts, expected)
        found = self.blank(sum(map(len, expected)), 2)
        dist.all_to_all_single(found, torch.cat(sent), list(map(len, parts)), list(map(len, sent)))
        same(found, torch.cat(expected))

    def check_unusual_tensors(self):
        matrix = self.own(4, 6)
        dist.all_reduce(matrix[:, ::2])
        same(matrix[:, ::2], self.total(4, 6)[:, ::2])
        same(matrix[:, 1::2], self.own(4, 6)[:, 1::2])
        dist.all_reduce(parameter := nn.Parameter(self.own(4, 6).T))
        same(parameter.detach(), self.total(4, 6).T)
        with torch.inference_mode():
            frozen = self.own(4, 6).T
        dist.all_reduce(frozen, async_op=True).get_future().wait()
        same(frozen, self.total(4, 6).T)
        dist.reduce(conjugate := (self.own(3) * 1j).conj(), 0)
        same(conjugate.resolve_conj(), (self.own(3) if self.rank else self.total(3)) * -1j)
        dist.all_reduce(scaled := self.own(5), dist._make_nccl_premul_sum(self.rank + 0.5))
        same(scaled, sum(self.of(rank, 5) * (rank + 0.5) for rank in self.ranks))
        dist.all_reduce(sparse := (self.own(6, 2) * self.rank).to_sparse(1))
        same(sparse.to_dense(), sum(self.of(rank, 6, 2) * rank for rank in self.ranks))

    def check_inputs_that_overlap_outputs(self):
        dist.all_to_all_single(both := self.own(self.size, 50_000), both)
        same(both, torch.stack([self.of(rank, *both.shape)[self.rank] for rank in self.ranks]))

    def check_wrong_arguments(self):
        with raises(ValueError, f"need a tensor of {2 * self.size} elements"):
            dist.all_gather_into_tensor(self.blank(1), self.own(2))
        with raises(ValueError, "torch.int32 and of torch.float32"):
            dist.all_gather_into_tensor(self.blank(self.size), self.own(1, dtype=torch.int32))
        with raises(ValueError, "can't be split"):
            dist.all_to_all_single(self.blank(self.size + 1), self.own(self.size + 1))
        with raises(ValueError, "complex"):
            dist.reduce(self.own(1, dtype=torch.complex64), 0, ReduceOp.MAX)
        with raises(ValueError, "another shape"):
            dist.all_reduce(self.own(self.rank + 1).to_sparse())
        with raises(pslite.Error, "single memory location"):
            dist.all_reduce(self.own(1).expand(3))
        with raises(TypeError, "meta"):
            dist.broadcast(torch.empty(1, device="meta"), 0)

    def check_messages(self):
        after, before = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        first, second = self.blank(300_000), self.blank(3, 2).T
        for work in dist.batch_isend_irecv(
            [
                dist.P2POp(dist.isend, self.own(2, 3), after, tag=2),
                dist.P2POp(dist.isend, self.own(300_000), after, tag=1),
                dist.P2POp(dist.irecv, first, before, tag=1),
                dist.P2POp(dist.irecv, second, before, tag=2),
            ]
        ):
            work.wait()
        same([first, second], [self.of(before, 300_000), self.of(before, 2, 3)])
        if self.rank:
            dist.send(self.own(6), 0)
        for _ in self.ranks[1:] if self.rank == 0 else []:
            sender = dist.recv(found := self.blank(6))
            same(found, self.of(sender, 6))

    def check_handles(self):
        tensors = [self.own(count) for count in (400_000, 3, 1000)]
        works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
        dist.barrier()
        assert all(work.is_completed() for work in works)
        same(tensors, [self.total(len(tensor)) for tensor in tensors])
        same(works[1].get_future().wait(), [self.total(3)])
        dist.all_reduce(sparse := self.own(6).to_sparse(), async_op=True)
        dist.barrier()
        same(sparse.to_dense(), self.total(6))

        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        future = dist.all_reduce(self.own(3), async_op=True).get_future().then(again)
        same(future.wait(), self.total(3) * self.size)
        dist.group.WORLD.allreduce(found := self.own(9), ReduceOp.MAX).wait()
        same(found, torch.stack([self.of(rank, 9) for rank in self.ranks]).amax(0))
        dist.group.WORLD.broadcast(found := self.own(9), 1).wait()
        same(found, self.of(1, 9))

    def check_results_are_freed_without_the_collector(self):
        def after(use):
            use(dist.all_reduce(tensor := self.own(3, 2).T, async_op=True))
            return weakref.ref(tensor)

        uses = id, lambda work: work.wait(), lambda work: work.get_future().then(id).wait()
        gc.disable()
        tensors = [after(use) for use in uses]
        dist.barrier()
        for thread in threading.enumerate():
            if thread.name == "pslite-future":
                thread.join()
        assert all(tensor() is None for tensor in tensors)
        gc.enable()

    def check_the_methods_that_newer_pytorch_calls(self):
        world, own = dist.group.WORLD, self.own(self.size)
        # PyTorch 2.16 fails to start if C++ lists a device for which it has no backend.
        assert world._device_types and not dist.ProcessGroup._device_types.fget(world)
        rows = torch.stack([self.of(rank, self.size) for rank in self.ranks])
        world.all_gather_single(found := self.blank(*rows.shape), own, None).wait()
        same(found, rows)
        world.all_gather_single_coalesced([found.zero_()], [own], None).wait()
        same(found, rows)
        (options := dist.GatherOptions()).rootRank = 1
        found.zero_()
        world.gather_single(found if self.rank == 1 else own[:0], own, options).wait()
        same(found, rows * (self.rank == 1))
        world.reduce_scatter_single(found := self.blank(), own, None).wait()
        same(found, rows.sum(0)[self.rank])
        world.reduce_scatter_single_coalesced([found.zero_()], [own], None).wait()
        same(found, rows.sum(0)[self.rank])
        world.all_to_all_single(found := self.blank(self.size), own, [], [], None).wait()
        same(found, rows[:, self.rank])

    def check_coalescing(self):
        for device in None, torch.device(self.device):
            tensors = [self.own(2), self.own(70_000)]
            with dist._coalescing_manager(device=device, async_ops=True) as manager:
                for tensor in tensors:
                    dist.all_reduce(tensor)
            manager.wait()
            same(tensors, [self.total(2), self.total(70_000)])
        found = [[self.blank(2), self.blank(3)] for _ in self.ranks]
        with warnings.catch_warnings(action="ignore"):
            dist.all_gather_coalesced(found, [self.own(2), self.own(3)])
        same(found, [[self.of(rank, 2), self.of(rank, 3)] for rank in self.ranks])

    def check_functional_collectives(self):
        world, own, total = dist.group.WORLD, self.own(self.size), self.total(self.size)
        gathered = torch.cat([self.of(rank, self.size) for rank in self.ranks])
        same(functional.all_reduce(own, "sum", world) + 0, total)
        same(functional.all_gather_tensor(own, 0, world) + 0, gathered)
        same(functional.reduce_scatter_tensor(own, "sum", 0, world)[0] + 0, total[self.rank])
        dist.all_reduce(twice := functional.all_reduce(own, "sum", world))
        same(twice + 0, total * self.size)
        operators, found = torch.ops._c10d_functional, self.blank(self.size**2)
        for group in world, self.gloo if self.device == "cpu" else world:
            operators.all_gather_into_tensor_out(
                own, self.size, group.group_name, out=found.zero_()
            )
            same(operators.wait_tensor(found), gathered)

    def check_objects(self):
        def results(group):
            own, is_root = {"rank": self.rank, "text": "x" * 1000 * self.rank}, self.rank == 1
            everywhere, on_root, copied, part = [0] * self.size, [0] * self.size, [own], [0]
            dist.all_gather_object(everywhere, own, group)
            dist.gather_object(own, on_root if is_root else None, 1, group)
            dist.broadcast_object_list(copied, 1, group)
            dist.scatter_object_list(part, everywhere[::-1], 1, group)
            passed = [own]
            if self.rank < 2:
                (dist.send_object_list if is_root else dist.recv_object_list)(
                    passed, 1 - self.rank, group
                )
            return everywhere, on_root, copied, part, passed

        assert results(None) == results(self.gloo)

    def check_subgroups(self):
        last_two = list(self.ranks[-2:])
        # A group that is made again gets the same name from PyTorch.
        for is_local in False, True, True:
            group = dist.new_group(last_two, use_local_synchronization=is_local)
            if self.rank in last_two:
                dist.all_reduce(found := self.own(4), group=group)
                same(found, sum(self.of(rank, 4) for rank in last_two))
                dist.broadcast(found := self.own(4), last_two[1], group)
                same(found, self.of(last_two[1], 4))
                dist.destroy_process_group(group)
                with raises(pslite.Error, "closed"):
                    group.barrier()
        mesh = init_device_mesh(self.device, (1, self.size))
        sharded = distribute_tensor(self.own(7, 5), mesh, [Replicate(), Shard(0)])
        same(
            sharded.redistribute(placements=[Replicate(), Shard(1)]).full_tensor(), self.of(0, 7, 5)
        )

    def train(self, model, make_batch):
        """Returns the losses, and this rank's share of the parameters and buffers."""
        optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
        torch.manual_seed(self.rank)
        for _ in range(4):
            losses.append(model(make_batch().to(self.device)).square().mean())
            optimiser.zero_grad()
            losses[-1].backward()
            optimiser.step()
        state = [getattr(each, "to_local", each.clone)() for each in model.state_dict().values()]
        return torch.stack(losses).detach(), state

    def compare_training(self, network, wrap, make_batch=lambda: torch.randn(5, 8)):
        ours, theirs = (
            self.train(wrap(copy.deepcopy(network).to(self.device), group), make_batch)
            for group in (dist.group.WORLD, self.gloo)
        )
        assert_close(ours, theirs)

    def network(self, *middle):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 31), *middle, nn.Tanh(), nn.Linear(31, 10))

    def check_ddp(self):
        def replicated(hook=None, **options):
            def wrap(network, group):
                model = DistributedDataParallel(network, process_group=group, **options)
                if hook:
                    hook(model, group)
                return model

            return wrap

        def power_sgd(model, group):
            state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2)
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)

        def in_python(model, group):
            model.register_comm_hook(group, default_hooks.allreduce_hook)

        def attach(model, group):
            return group is self.gloo or pslite.torch.attach(model)

        network = self.network(nn.BatchNorm1d(31))
        self.compare_training(network, replicated(bucket_cap_mb=1e-4))
        self.compare_training(network, replicated(find_unused_parameters=True))
        for hook in in_python, attach, *[power_sgd] * (self.device == "cpu"):
            self.compare_training(self.network(), replicated(hook))
        table = nn.Sequential(nn.Embedding(20, 8, sparse=True), self.network())
        self.compare_training(table, replicated(), lambda: torch.randint(20, [5]))

    def check_ddp_with_uneven_inputs(self):
        def train(group, by_all_ranks):
            network = self.network(nn.BatchNorm1d(31)).to(self.device)
            options = {"bucket_cap_mb": 1e-4, "find_unused_parameters": by_all_ranks}
            model = DistributedDataParallel(network, process_group=group, **options)
            with model.join(divide_by_initial_world_size=by_all_ranks):
                for step in range(1 + 2 * self.rank):
                    with model.no_sync() if step % 2 else contextlib.nullcontext():
                        model(self.own(5, 8)).sum().backward()
            return [parameter.grad for parameter in model.parameters()], model.state_dict()

        for by_all_ranks in False, True:
            assert_close(train(dist.group.WORLD, by_all_ranks), train(self.gloo, by_all_ranks))

    def sharded(self, network, group):
        mesh = DeviceMesh.from_group(group, self.device)
        fully_shard(network[0], mesh=mesh)
        return fully_shard(network, mesh=mesh)

    def check_fsdp(self):
        self.compare_training(self.network(), self.sharded)

    def check_sync_batch_norm(self):
        """PyTorch has this layer only for GPUs."""

        def wrap(network, group):
            network = nn.SyncBatchNorm.convert_sync_batchnorm(network, group)
            return DistributedDataParallel(network, process_group=group)

        if self.device == "cuda":
            network = self.network(nn.BatchNorm1d(31))
            self.compare_training(network, wrap, lambda: torch.randn(4 + self.rank, 8))

    def check_streams(self):
        """An operation waits for the work on the current stream."""
        if self.device == "cuda":
            tensor, own = self.blank(1 << 20), self.own(1 << 20)
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(100_000_000)
                work = dist.all_reduce(tensor.copy_(own), async_op=True)
            work.wait()
            same(tensor, self.total(1 << 20))

    def check_checkpoints(self):
        state = self.sharded(self.network().to(self.device), dist.group.WORLD).state_dict()
        with tempfile.TemporaryDirectory() as own_folder:
            dist.broadcast_object_list(folder := [own_folder], 0)
            checkpoint.async_save(state, checkpoint_id=folder[0]).result()
            loaded = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
            checkpoint.load(loaded, checkpoint_id=folder[0])
            dist.barrier()
        same(
            {name: each.full_tensor() for name, each in loaded.items()}, self.network().state_dict()
        )

    def check_forked_loaders(self):
        data = torch.utils.data.DataLoader(range(2), num_workers=1, multiprocessing_context="fork")
        for number in data:
            dist.all_reduce(found := number.to(self.device, copy=True))
            same(found, number * self.size)


def run_checks(rank, device="cpu"):
    checks = Checks(device)
    for name in vars(Checks):
        if name.startswith("check_"):
            getattr(checks, name)()
            print(f"{name} passed\n", end="", flush=True)


if __name__ == "__main__":
    dist.init_process_group("pslite")
    run_checks(dist.get_rank(), sys.argv[1])
    dist.destroy_process_group()
