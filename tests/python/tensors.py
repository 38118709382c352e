"""Checks of PyTorch's tensors and of the hook: torchrun --nproc-per-node 2 tensors.py DEVICE"""

import copy
import sys
import unittest
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import pslite
import pslite.torch

raises = unittest.TestCase().assertRaisesRegex


def check_all_reduce(state):
    for dtype in torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int32:
        pattern = (torch.arange(1_000_003) % 32).to(dtype)
        whole = pattern * (1 + rank)
        state.group.all_reduce(whole[5:]).wait()
        assert torch.equal(whole[5:], pattern[5:] * 3), dtype
        assert torch.equal(whole[:5], pattern[:5] * (1 + rank)), dtype
    state.group.all_reduce(torch.empty(0)).wait()
    parameter = nn.Parameter(torch.full((3, 1, 2), float(rank)))
    assert state.group.broadcast(parameter, root=1).wait() is parameter and parameter.sum() == 6


def check_refusals(state):
    for kind, text, tensor in [
        (ValueError, r"\(3, 2\), is not contiguous", torch.zeros(2, 3).T),
        (ValueError, "not contiguous", torch.zeros(1).expand(4)),
        (ValueError, "lazy view", torch.zeros(1, dtype=torch.cfloat).conj().imag),
        (TypeError, "dtype int64", torch.zeros(2, dtype=torch.long)),
        (TypeError, "sparse_coo", torch.zeros(2).to_sparse()),
        (TypeError, "on meta", torch.zeros(2, device="meta")),
    ]:
        with raises(kind, text):
            state.group.all_reduce(tensor)
    with raises(TypeError, "dtype bfloat16, but this application's is float16"):
        state.node.worker(dtype=torch.half).push(1, torch.zeros(1, dtype=torch.bfloat16))


def check_handler(state):
    def double(request):
        values = torch.from_numpy(request.values).view(torch.bfloat16).to(device)
        request.reply(values * 2, copy=request.command == 0)

    state.node.serve(double, 1, dtype=torch.bfloat16)
    worker = state.node.worker(1, dtype=torch.bfloat16)
    for command in 0, 1:
        values = torch.randn(8, 100_000).bfloat16()
        keys = torch.arange(8, device="cpu")
        out = worker.push_pull(keys, values.clone(), torch.empty_like(values), command=command)
        assert torch.equal(out.wait(), values * 2)


def check_stream(state):
    """The all-reduce must wait for what the current stream has yet to do."""
    tensor = torch.zeros(1 << 20)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        tensor += 1
        ticket = state.group.all_reduce(tensor)
    assert (ticket.wait() == 2).all()


def check_hook(state):
    """With several buckets, and a worker that runs out of batches early."""
    state._registers_buckets = True  # as under rdma
    torch.manual_seed(0)
    ours = nn.Sequential(*(nn.Linear(600, 600) for _ in range(4)))
    theirs = copy.deepcopy(ours)
    for network in ours, theirs:
        model = DistributedDataParallel(network, bucket_cap_mb=1)
        if network is ours:
            pslite.torch.attach(model, state)
        optimiser = torch.optim.SGD(model.parameters(), lr=1)
        torch.manual_seed(1 + rank)
        with model.join():
            for _ in range(3 + rank):
                optimiser.zero_grad()
                model(torch.randn(4, 600)).square().mean().backward()
                optimiser.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    sizes = [size for _, size in state._registered]
    assert len(sizes) > 1 and sum(sizes) == sum(map(torch.numel, ours.parameters()))


def check_two_models(state):
    """One model's first bucket doesn't hide another's, whose registration must outlast it."""

    def send(is_last):
        gradients = torch.ones(4)
        bucket = SimpleNamespace(buffer=lambda: gradients, index=lambda: 0, is_last=lambda: is_last)
        return pslite.torch.all_reduce_hook(state, bucket)

    if rank == 1:
        dist.barrier()
    futures = [send(False), send(False)]
    if rank == 0:
        assert len(state._in_flight) == 2
        dist.barrier()
    assert all(future.wait().sum() == 4 for future in [*futures, send(True)])


def check_subgroup(state):
    alone = [dist.new_group([member]) for member in range(2)][rank]
    with raises(ValueError, "1 replicas, but pslite's job has 2"):
        pslite.torch.attach(DistributedDataParallel(nn.Linear(1, 1), process_group=alone), state)


def check_loss(state):
    """A worker's loss is the library's exception in the other's backward pass."""
    model = DistributedDataParallel(nn.Linear(4, 4))
    pslite.torch.attach(model, state)
    if rank == 0:
        with raises(pslite.Error, r"(worker|server) 1"):
            model(torch.ones(4)).sum().backward()
    state.node.leave()


device = torch.device(sys.argv[1])
dist.init_process_group("gloo")
rank = dist.get_rank()
started = pslite.torch.start()
checks = [check_all_reduce, check_refusals, check_handler, check_hook]
checks += [check_two_models, check_subgroup]
for check in checks + [check_stream] * (device.type == "cuda") + [check_loss]:
    with device:
        check(started)
    dist.barrier()
    print(f"{check.__name__} passed\n", end="", flush=True)
dist.destroy_process_group()
