"""What the ranks of the jobs in test_embedding_bag.py do.

Under torchrun with two ranks, it runs all checks on the device that its argument names.
"""

import contextlib
import copy
import gc
import itertools
import pickle
import sys
import tempfile
import unittest
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pslite
import pslite.torch
from pslite.torch import EmbeddingBag, TableOptimizer

raises = unittest.TestCase().assertRaisesRegex
warns = unittest.TestCase().assertWarnsRegex
ROWS, WIDTH = 30, 5
OPTIMIZERS = {
    "sgd": (pslite.SGD, torch.optim.SGD),
    "adagrad": (pslite.Adagrad, torch.optim.Adagrad),
    "adam": (pslite.Adam, torch.optim.SparseAdam),
}
numbers = itertools.count()


class Place:
    """A rank of a job, and its device."""

    def __init__(self, node, device):
        self.node, self.device, self.rank = node, device, node.rank()

    def table(self, optimizer="adagrad", shared=False):
        """Returns a new table. Only this rank uses it, unless it is `shared`."""
        name = f"{next(numbers)}" + ("" if shared else f"-{self.rank}")
        init = pslite.Normal(std=1, seed=1)
        return self.node.table(name, dim=WIDTH, init=init, optimizer=OPTIMIZERS[optimizer][0](0.1))

    def rows(self, table):
        return torch.as_tensor(table.pull(range(ROWS)).wait()).to(self.device, copy=True)

    def ids(self, *shape):
        return torch.randint(ROWS, shape).to(self.device)

    def twins(self, optimizer="adagrad", synchronous=False, mode="sum", **options):
        """Returns a bag, PyTorch's bag with the same rows, and PyTorch's optimiser for that."""
        table = self.table(optimizer, shared=synchronous)
        ours = EmbeddingBag(table, mode, synchronous=synchronous, **options).to(self.device)
        theirs = nn.EmbeddingBag.from_pretrained(
            self.rows(table), freeze=False, mode=mode, sparse=mode != "max", **options
        )
        return ours, theirs, OPTIMIZERS[optimizer][1](theirs.parameters(), lr=0.1)

    def assert_same_rows(self, ours, theirs):
        assert_close(self.rows(ours.table), theirs.weight.detach(), rtol=1e-4, atol=1e-4)

    def train(self, ours, theirs, optimizer, loss_of):
        """Makes a step with each bag, and compares the losses and the rows."""
        losses = [loss_of(bag) for bag in (ours, theirs)]
        assert_close(*losses, rtol=1e-4, atol=1e-4)
        for loss in losses:
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        self.assert_same_rows(ours, theirs)


def loss_on(*batches):
    return lambda bag: sum(bag(ids).sin().sum() for ids in batches)


# ---- One worker at a time ----


def check_every_form_of_input(at):
    for mode, padding, last in itertools.product(("sum", "mean", "max"), (None, 3), (False, True)):
        ours, theirs, optimizer = at.twins(mode=mode, padding_idx=padding, include_last_offset=last)
        ids = torch.cat([at.ids(18), torch.tensor([3, 3], device=at.device)])
        offsets = torch.tensor([0, 0, 4, 9, 9, 18, 20], device=at.device)
        nested = torch.nested.nested_tensor_from_jagged(ids, offsets)
        for inputs in (
            (ids, offsets),
            (ids.int(), offsets.int()),
            (ids.view(5, 4),),
            (ids.view(4, 5).T,),
            (ids[18:].view(1, 2),),
            (ids[:0], offsets[:2]),
            (nested,),
        ):
            assert_close(ours(*inputs), theirs(*inputs), rtol=1e-4, atol=1e-4)
            at.train(ours, theirs, optimizer, lambda bag, given=inputs: bag(*given).sin().sum())
    assert EmbeddingBag(ours.table).mode == nn.EmbeddingBag(1, 1).mode


def check_every_optimizer(at):
    for name in OPTIMIZERS:
        twins = at.twins(name, padding_idx=3)
        for _ in range(8):
            at.train(*twins, loss_on(at.ids(4, 3)))


def check_a_forward_pass_on_another_stream(at):
    """On a GPU, the gradients are late on that stream, which is not the stream of backward()."""
    ours, theirs, optimizer = at.twins()
    ids, gpu = at.ids(4, 3), torch.get_device_module(at.device)

    def loss_of(bag):
        gpu.synchronize()
        with gpu.stream(gpu.Stream()):
            pooled = bag(ids)
            if at.device == "cuda":
                pooled.register_hook(lambda _: torch.cuda._sleep(100_000_000))
            loss = pooled.sin().sum()
        gpu.synchronize()
        return loss

    for _ in range(3):
        at.train(ours, theirs, optimizer, loss_of)


def check_per_sample_weights(at):
    ours, theirs, optimizer = at.twins()
    ids, first = at.ids(4, 3), torch.rand(4, 3).to(at.device)
    weights = {bag: first.clone().requires_grad_() for bag in (ours, theirs)}
    at.train(ours, theirs, optimizer, lambda bag: bag(ids, None, weights[bag]).sin().sum())
    assert_close(weights[ours].grad, weights[theirs].grad)


def check_one_step_for_each_backward_pass(at):
    ours, theirs, optimizer = at.twins("adam")
    seconds = {ours: EmbeddingBag(copy.copy(ours.table), "sum"), theirs: theirs}
    first, second = at.ids(9, 3), at.ids(9, 3)
    one = torch.ones((), device=at.device, requires_grad=True)

    def two_bags(bag):
        return loss_on(first)(bag) + loss_on(second)(seconds[bag])

    def checkpoints(reentrant):
        return lambda bag: sum(
            checkpoint(lambda x, ids: x * loss_on(ids)(bag), one, ids, use_reentrant=reentrant)
            for ids in (first, second)
        )

    for loss_of in loss_on(first, second), two_bags, checkpoints(False), checkpoints(True):
        at.train(ours, theirs, optimizer, loss_of)


def check_evaluation_creates_no_rows(at):
    table, ids = at.table(), at.ids(4, 3)
    bag = EmbeddingBag(table)
    with torch.no_grad():
        bag.prefetch(ids)
        assert not bag(ids).requires_grad
    assert not bag.eval()(ids).requires_grad
    assert not bag.train().requires_grad_(False)(ids).requires_grad
    assert table.count().wait() == 0
    bag.requires_grad_()(ids)
    assert table.count().wait() == len(ids.unique())


def check_ids_of_64_bits(at):
    table = at.table("sgd")
    ids = torch.tensor([[-(2**63)], [-2], [2**63 - 1], [-1]], device=at.device)
    bag = EmbeddingBag(table, padding_idx=2**64 - 1)
    before = bag(ids)
    before.sum().backward()
    assert table.count().wait() == 3 and not before[3].any()
    assert_close(bag(ids.view(torch.uint64))[:3], before[:3] - 0.1)
    assert_close(bag(ids[1:2].int()), before[1:2] - 0.1)
    with raises(TypeError, "torch.float32, but must be whole numbers"):
        bag(ids.float())


def check_tables_of_other_dtypes(at):
    ids = torch.tensor([[1], [2]], device=at.device)
    for dtype in torch.float64, torch.float16, torch.bfloat16:
        options = {"init": pslite.Zeros(), "optimizer": pslite.SGD(2**-15), "dtype": dtype}
        bag = EmbeddingBag(at.node.table(f"{dtype}-{at.rank}", dim=WIDTH, **options), "sum")
        bag.prefetch(ids)
        bag.prefetch(ids)
        bag(ids).backward(torch.full((2, WIDTH), 2**15, dtype=dtype, device=at.device))
        assert_close(bag(ids), torch.full((2, WIDTH), -1, dtype=dtype, device=at.device))


def check_failures_leave_the_rows_alone(at):
    ours, theirs, optimizer = at.twins()
    with raises(FloatingPointError, f"{ours.table.name}.*infinity"):
        (ours(at.ids(4, 3)).sum() * torch.inf).backward()

    # This hook runs after the bag has got its gradients.
    failing = torch.ones((), device=at.device, requires_grad=True).clone()
    failing.register_hook(lambda _: 1 / 0)
    with raises(ZeroDivisionError, ""):
        (failing * ours(at.ids(4, 3)).sum()).backward()

    refused = mock.Mock(**{"wait.side_effect": pslite.Error("refused")})
    with mock.patch.object(pslite.Table, "push", return_value=refused), raises(pslite.Error, "ref"):
        ours(at.ids(4, 3)).sum().backward()
    at.train(ours, theirs, optimizer, loss_on(at.ids(4, 3)))


@contextlib.contextmanager
def without_pulls():
    with mock.patch.object(pslite.Table, "pull", side_effect=AssertionError("a pull was made")):
        yield


def check_prefetched_rows_are_current(at):
    ours, theirs, optimizer = at.twins()
    batches = [at.ids(6, 3) for _ in range(7)]
    for ids in batches[:2]:
        ours.prefetch(ids.cpu())
    for ids, later in zip(batches, batches[2:], strict=False):
        ours.prefetch(later)
        with without_pulls():
            loss = loss_on(ids)(ours)
        losses = {ours: loss, theirs: loss_on(ids)(theirs)}
        at.train(ours, theirs, optimizer, losses.get)


def check_a_stale_prefetch_is_one_step_old(at):
    ours, theirs, optimizer = at.twins()
    ids = at.ids(6, 3)
    old, losses = theirs(ids), {bag: loss_on(ids)(bag) for bag in (ours, theirs)}
    ours.prefetch(ids, allow_stale=True)
    at.train(ours, theirs, optimizer, losses.get)
    assert_close(ours(ids), old)
    assert_close(ours(ids), theirs(ids))


def check_an_unfit_prefetch_is_not_used(at):
    ours, theirs, optimizer = at.twins()
    ids = at.ids(6, 3)
    ours.prefetch(ids)
    ids.copy_(at.ids(6, 3))
    assert_close(ours(ids), theirs(ids))

    ours.prefetch(ids)
    at.train(EmbeddingBag(ours.table, "sum"), theirs, optimizer, loss_on(ids))
    assert_close(ours(ids), theirs(ids))

    ours.prefetch(ids, allow_stale=True)
    for _ in range(3):
        at.train(ours, theirs, optimizer, loss_on(at.ids(6, 3)))
    assert_close(ours(ids), theirs(ids))

    ours.prefetch(ids)
    ours.table.fill(range(ROWS), torch.zeros(ROWS, WIDTH)).wait()
    assert not ours(ids).any()

    with tempfile.TemporaryDirectory() as folder:
        if at.node.count() == 1:
            ours.table.save(folder).wait()
            ours.table.fill(None, torch.ones(ROWS, WIDTH)).wait()
            ours.prefetch(ids)
            ours.table.load(folder).wait()
            assert not ours(ids).any()


def check_the_optimizer_accumulates_and_schedules(at):
    ours, theirs, optimizer = at.twins("adam")
    optimizers = TableOptimizer(ours), optimizer
    schedulers = [torch.optim.lr_scheduler.StepLR(each, 1, 0.5) for each in optimizers]
    for is_dropped in False, True, False, False:
        for ids, bag in itertools.product([at.ids(6, 3), at.ids(6, 3)], (ours, theirs)):
            loss_on(ids)(bag).backward()
        for each, scheduler in zip(optimizers, schedulers, strict=True):
            if not is_dropped:
                each.step()
                scheduler.step()
            each.zero_grad()
        at.assert_same_rows(ours, theirs)


def check_zero_grad_of_any_holder_drops_the_gradients(at):
    ours, theirs, optimizer = at.twins("sgd")
    model = nn.Sequential(nn.Sequential())
    model[0].append(ours)
    tables = TableOptimizer(model)
    for holder in ours, model[0], model, nn.Sequential(model):
        dropped, kept = at.ids(6, 3), at.ids(6, 3)
        loss_on(dropped)(ours).backward()
        holder.zero_grad()
        for bag, each in (ours, tables), (theirs, optimizer):
            loss_on(kept)(bag).backward()
            each.step()
            each.zero_grad()
        at.assert_same_rows(ours, theirs)
    with warns(UserWarning, "shares the table"):
        twin = copy.deepcopy(nn.Sequential(model, nn.Linear(1, 1)))
    twin[1].bias.grad = torch.ones(1)
    twin.zero_grad(set_to_none=True)
    assert twin[1].bias.grad is None


def check_the_optimizer_trains_a_bag_in_eval_mode(at):
    ours, theirs, optimizer = at.twins()
    ids = at.ids(6, 3)
    for bag, each in (ours, TableOptimizer(ours)), (theirs, optimizer):
        loss_on(ids)(bag.eval()).backward()
        each.step()
    at.assert_same_rows(ours, theirs)
    ours(ids + ROWS)
    assert ours.table.count().wait() == ROWS
    with raises(TypeError, "generator, but must be the module"):
        TableOptimizer(ours.parameters())
    with raises(TypeError, "list, but must be a tensor"):
        ours([[1, 2]])


def check_scaled_gradients_are_never_pushed(at):
    ours, theirs, optimizer = at.twins("sgd")
    scaler = torch.amp.GradScaler(at.device)
    with raises(RuntimeError, "GradScaler.*TableOptimizer"):
        scaler.scale(ours(at.ids(4, 3)).sum()).backward()
    optimizers = {ours: TableOptimizer(ours), theirs: optimizer}
    scalers = {ours: scaler, theirs: torch.amp.GradScaler(at.device)}
    for factor, unscales in (1, False), (torch.inf, False), (1, True), (torch.inf, True):
        ids = at.ids(4, 3)
        for bag, each in optimizers.items():
            each.zero_grad()
            with torch.autocast(at.device, torch.float16):
                loss = loss_on(ids)(bag) * factor
            scalers[bag].scale(loss).backward()
            if unscales:
                scalers[bag].unscale_(each)
            scalers[bag].step(each)
            scalers[bag].update()
        at.assert_same_rows(ours, theirs)
    assert scaler.get_scale() == 2**14


def check_the_duties_of_a_module(at):
    ours, theirs, optimizer = at.twins()
    model, ids = nn.Sequential(ours), at.ids(4, 3)
    assert not model.state_dict() and not list(model.parameters()) and not list(model.buffers())
    assert model(ids.cpu()).device == ids.device
    with raises(TypeError, "state_dict.*table.save"):
        pickle.dumps(model)
    with warns(UserWarning, "shares the table"):
        twin = copy.deepcopy(model)
    at.train(twin[0], theirs, optimizer, loss_on(ids))
    assert twin.half()(ids).dtype == torch.float16 and model(ids).dtype == torch.float32
    twin.double()
    at.train(twin[0], theirs, optimizer, lambda bag: loss_on(ids)(bag).float())
    with raises(TypeError, "int, but must be a table"):
        EmbeddingBag(1000, 64)


def check_compiled_models(at):
    twins = at.twins()
    compiled = torch.compile(lambda bag, ids: bag(ids + 0).sin().sum(), backend="aot_eager")
    for ids in at.ids(4, 3), at.ids(4, 3):
        at.train(*twins, lambda bag, ids=ids: compiled(bag, ids))


# ---- All workers together ----


def check_pretrained_rows(at):
    table, rows = at.table(shared=True), torch.randn(ROWS, WIDTH).to(at.device)
    bag = EmbeddingBag.from_pretrained(table, rows, mode="max")
    ids = torch.arange(ROWS, device=at.device)[:, None]
    assert bag(ids).equal(rows) and not bag(ids).requires_grad
    with raises(ValueError, r"\(30, 2\).*width 5"):
        EmbeddingBag.from_pretrained(table, rows[:, :2])


class Network(nn.Module):
    def __init__(self, bag):
        super().__init__()
        torch.manual_seed(0)
        self.bag, self.dense = bag, nn.Linear(WIDTH, 1)

    def forward(self, ids, factor=1):
        """Does not use the bag if there are no ids. `factor` changes only the bag's gradients."""
        rows = self.bag(ids) if len(ids) else torch.ones(1, WIDTH, device=ids.device)
        if len(ids):
            rows.register_hook(lambda gradient: gradient * factor)
        return {"loss": self.dense(rows).sin().sum()}


def replicas(at, optimizer):
    """Returns a model with a synchronous bag under DDP, the same model in this process alone, and
    the optimisers of both."""
    ours, theirs, sparse = at.twins(optimizer, synchronous=True)
    model, alone = (Network(bag).to(at.device) for bag in (ours, theirs))
    dense = [torch.optim.SGD(each.dense.parameters(), lr=0.1) for each in (model, alone)]
    return DistributedDataParallel(model), alone, [*dense, sparse]


def check_rounds_equal_ddp(at):
    for name, prefetches in itertools.product(OPTIMIZERS, (False, True)):
        model, alone, optimizers = replicas(at, name)
        # For each step and each backward pass in it, the size of the batch of each rank.
        steps = [[0, 4]], [[4, 4]], [[3, 2], [4, 0]], [[0, 0]], [[4, 1]], [[2, 0], [0, 0]], [[2, 2]]
        steps = [[[at.ids(size, 3) for size in sizes] for sizes in step] for step in steps]
        for step, following in zip(steps, steps[1:] + steps[:1], strict=True):
            if prefetches:
                model.module.bag.prefetch(following[0][at.rank])
            for batches in step:
                with contextlib.nullcontext() if batches is step[-1] else model.no_sync():
                    model(batches[at.rank])["loss"].backward()
                (sum(alone(ids)["loss"] for ids in batches) / len(batches)).backward()
            alone.bag(at.ids(0, 3)).sum().backward()  # for Adam, a round without ids is a step
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            at.assert_same_rows(model.module.bag, alone.bag)
            assert_close(model.module.dense.weight, alone.dense.weight)
    with raises(RuntimeError, r"under join\(\)"), model.join():
        model(at.ids(4, 3))


def check_ddp_continues_after_a_failed_push(at):
    model = DistributedDataParallel(Network(EmbeddingBag(at.table())).to(at.device))
    for _ in range(2):
        with raises(FloatingPointError, "infinity"):
            model(at.ids(4, 3), torch.inf)["loss"].backward()
        model(at.ids(4, 3))["loss"].backward()


def check_a_compiled_ddp_keeps_its_rounds(at):
    model, alone, optimizers = replicas(at, "adagrad")
    batches = at.ids(0, 3), at.ids(4, 3)
    torch.compile(model, backend="aot_eager")(batches[at.rank])["loss"].backward()
    (sum(alone(ids)["loss"] for ids in batches) / 2).backward()
    optimizers[-1].step()
    at.assert_same_rows(model.module.bag, alone.bag)


def check_an_overflow_on_one_rank_skips_the_step_on_all(at):
    model, alone, (dense, *others) = replicas(at, "adam")
    tables, scaler = TableOptimizer(model), torch.amp.GradScaler(at.device, init_scale=1024.0)
    for factors, sizes in ((1, 1), (4, 0)), ((1, torch.inf), (0, 4)), ((1, 1), (4, 4)):
        batches = [at.ids(size, 3) for size in sizes]
        scaler.scale(model(batches[at.rank], factors[at.rank])["loss"]).backward()
        scaler.step(dense)
        scaler.step(tables)
        scaler.update()
        model.zero_grad()
        (sum(alone(ids)["loss"] for ids in batches) / 2).backward()
        for optimizer in others[:1] if torch.inf in factors else others:
            optimizer.step()
        alone.zero_grad()
        at.assert_same_rows(model.module.bag, alone.bag)
    assert scaler.get_scale() == 512


def one_rank_ends_early(rank):
    at = Place(pslite.torch.start().node, "cpu")
    bag = EmbeddingBag(at.table(shared=True), synchronous=True)
    if rank == 0:
        with raises(pslite.Error, "worker 1"):
            bag(at.ids(4, 3)).sum().backward()
    at.node.finish()


def run(rank, names, device="cpu"):
    """Runs the checks in one job."""
    gc.freeze()  # keeps the search for GradScalers short
    node = pslite.torch.start().node
    for name in names:
        torch.manual_seed(0)
        globals()[f"check_{name}"](Place(node, device))
        print(name, "passed", flush=True)
    node.finish()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    checks = [name.removeprefix("check_") for name in dir() if name.startswith("check_")]
    run(dist.get_rank(), sys.argv[2:] or checks, sys.argv[1])
    dist.destroy_process_group()
