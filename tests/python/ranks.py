"""What the ranks of the PyTorch jobs in test_hook.py and test_rendezvous.py do.

As a program it imports PyTorch once, and for each line of its input forks the ranks of a job.
"""

import contextlib
import copy
import ctypes
import fcntl
import importlib
import io
import json
import multiprocessing
import os
import pkgutil
import signal
import sys
import threading
import time
import unittest
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import pslite
import pslite.torch

raises = unittest.TestCase().assertRaisesRegex
CLONE_NEWNET = 0x40000000


def attached(network=None, **options):
    model = DistributedDataParallel(network or nn.Linear(1, 1, bias=False), **options)
    return model, pslite.torch.attach(model)


def gradient(model, value):
    """Of a model with one weight: the average of the ranks' values."""
    model.zero_grad()
    weight = model.module.weight
    model(torch.tensor([value], dtype=weight.dtype)).sum().backward()
    return weight.grad.item()


def await_file(path):
    while not os.path.exists(path):
        time.sleep(0.02)


# ---- Meeting ----


def average(rank, value=None, late=0, until=None):
    """With `until`, the job stays up until that file exists."""
    model = DistributedDataParallel(nn.Linear(1, 1, bias=False))
    time.sleep(late)
    node = pslite.torch.attach(model).node
    mean = gradient(model, value or 1 + 2 * rank)
    address, servers = node.peer(pslite.Role.WORKER, rank).address, node.count(pslite.Role.SERVER)
    # In one write, since ranks may share the pipe.
    print(f"average {mean}\naddress {address}\nservers {servers}\n", end="", flush=True)
    if until:
        Path(f"{until}.up").touch()
        await_file(until)


def spawned(rank, method):
    dist.init_process_group("gloo", method, rank=rank, world_size=2)
    average(rank)
    dist.destroy_process_group()


def subgroups(rank):
    pairs = [dist.new_group(pair) for pair in ([0, 2], [1, 3])]
    pair, _ = attached(process_group=pairs[rank % 2])
    world, _ = attached()
    assert gradient(pair, rank) == 1 + rank % 2
    assert gradient(world, rank) == 1.5


def new_worlds(rank, folder):
    """The ranks swap each time, and the nodes of the earlier groups don't pile up."""
    threads = []
    for number in range(4):
        dist.barrier()  # the other rank may still be connecting
        dist.destroy_process_group()
        rank = 1 - rank
        dist.init_process_group("gloo", f"file://{folder}/{number}", rank=rank, world_size=2)
        model, state = attached()
        assert state.node.rank() == rank and gradient(model, rank) == 0.5
        names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
        threads.append(sum(name.startswith("pslite-callback") for name in names))
        del model, state
    assert threads == [1] * 4, threads


def slow_loader(rank, folder):
    """Rank 0 is killed while its data loader's process is in a read that outlasts it."""

    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            Path(folder, "reading").write_text(str(os.getpid()))
            Path(folder, "is-reading").touch()
            os.closerange(1, 3)  # for whose end a test may wait
            time.sleep(120)

    model, _ = attached()
    for _ in range(2):  # the second step still talks through gloo, whose sockets the loader keeps
        gradient(model, 1)
    if rank == 0:
        _batches = iter(torch.utils.data.DataLoader(Slow(), num_workers=1))
        await_file(f"{folder}/is-reading")
        os.kill(os.getpid(), signal.SIGKILL)
    with raises(pslite.Error, "lost"):
        gradient(model, 1)


# ---- Training ----


def train(network, rank, hook, divide=None, accumulate=False, **options):
    model = DistributedDataParallel(network, bucket_cap_mb=0.001, **options)
    if hook == "attach":
        pslite.torch.attach(model)
    elif hook:
        model.register_comm_hook(hook, pslite.torch.all_reduce_hook)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(1 + rank)
    with model.join(divide_by_initial_world_size=divide is not False, enable=divide is not None):
        for _ in range(3 if divide is None else 2 + rank):
            optimiser.zero_grad()
            if accumulate:
                with model.no_sync():
                    model(torch.randint(10, [4])).square().mean().backward()
            model(torch.randint(10, [4])).square().mean().backward()
            optimiser.step()
    return network.state_dict()


def matches_gloo(rank, direct=False, sparse=False, unused=False, **options):
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Embedding(10, 20, sparse=sparse), *map(nn.Linear, [20] * 3, [20] * 3))
    if unused:
        ours.spare = nn.Parameter(torch.ones(3))
    theirs = copy.deepcopy(ours)
    hook = pslite.torch.start() if direct else "attach"
    torch.testing.assert_close(
        train(ours, rank, hook, **options), train(theirs, rank, None, **options)
    )


def huge_gradients(rank, dtype):
    model, _ = attached(nn.Linear(1, 1, bias=False, dtype=getattr(torch, dtype)))
    assert gradient(model, 3e38) == torch.tensor(3e38, dtype=getattr(torch, dtype)).item()


def extreme_gradients_under_join(rank):
    model, _ = attached(nn.Linear(1, 1, bias=False, dtype=torch.half))
    with model.join(divide_by_initial_world_size=False):
        for value in [1, 65504, 2**-24] if rank == 0 else [1]:
            assert gradient(model, value) == value


def collective_after_the_last_bucket(rank, joined):
    """Rank 0 doesn't use the first layer, so it has all its gradients before the collective."""
    other_group = dist.new_group(timeout=timedelta(seconds=20))

    def exchange(values):
        dist.all_reduce(values.clone(), group=other_group)

    class Network(nn.Sequential):
        def forward(self, values):
            middle = self[0](values) if rank else values * 1
            middle.register_hook(exchange)
            return self[1](middle)

    model, _ = attached(Network(nn.Linear(1, 1), nn.Linear(1, 1)), find_unused_parameters=True)
    with model.join(divide_by_initial_world_size=False, enable=joined):
        for _ in range(2):
            model.zero_grad()
            (model(torch.ones(1, requires_grad=True)) * (1 + rank)).backward()
            assert model.module[1].bias.grad == 1.5


def models_in_either_order(rank, sparse):
    """With find_unused_parameters, PyTorch's forward pass doesn't wait for new buckets."""
    groups = [dist.new_group(timeout=timedelta(seconds=20)) for _ in range(2)]
    models = [
        attached(
            nn.Embedding(1, 1, sparse=sparse), process_group=group, find_unused_parameters=True
        )[0]
        for group in groups
    ]
    began = time.monotonic()
    for _ in range(3):
        order = models if rank else models[::-1]
        sum(model(torch.tensor([0])) * (1 + rank) for model in order).sum().backward()
        for model in models:
            assert model.module.weight.grad.to_dense() == 1.5
            model.zero_grad()
    assert time.monotonic() - began < 20


def copies(rank, direct):
    model = DistributedDataParallel(nn.Linear(1, 1, bias=False))
    if direct:
        model.register_comm_hook(pslite.torch.start(), pslite.torch.all_reduce_hook)
    else:
        pslite.torch.attach(model)
    saved = io.BytesIO()
    torch.save(model, saved)
    assert direct or b"pslite" not in saved.getvalue()
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    twin = copy.deepcopy(model)
    pslite.torch.attach(twin)
    assert [gradient(each, rank) for each in (model, loaded, twin)] == [0.5] * 3


def skipped_step(rank, absent, freezes, folder):
    model, _ = attached()
    for _ in range(2):
        gradient(model, 1)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3))
    if rank == absent:
        Path(folder, "absent").write_text(str(os.getpid()))
        if freezes:
            os.kill(os.getpid(), signal.SIGSTOP)
        for other in set(range(dist.get_world_size())) - {absent}:
            await_file(f"{folder}/{other}")
        return
    began = time.monotonic()
    try:
        gradient(model, 1)
    except pslite.Error as error:
        print(error.status, error)
    assert time.monotonic() - began > 1
    Path(folder, str(rank)).touch()
    for other in set(range(dist.get_world_size())) - {absent}:
        await_file(f"{folder}/{other}")
    with contextlib.suppress(ProcessLookupError):
        os.kill(int(Path(folder, "absent").read_text()), signal.SIGCONT)


def long_pause(rank, seconds):
    """As under a debugger."""
    model, _ = attached()
    if rank == 1:
        if (child := os.fork()) == 0:
            os.kill(os.getppid(), signal.SIGSTOP)
            time.sleep(seconds)
            os.kill(os.getppid(), signal.SIGCONT)
            os._exit(0)
        os.waitpid(child, 0)
    assert gradient(model, rank) == 0.5


def selects_the_gpu(rank):
    """With gradients that claim to be on GPU 1, and a record of each thread's current device."""
    state, current, completed_on = pslite.torch.start(), threading.local(), []

    class Future(torch.futures.Future):
        def __init__(self, devices):
            super().__init__()

        def __class_getitem__(cls, _):
            return cls

        def set_result(self, result):
            completed_on.append(getattr(current, "device", torch.device("cuda", 0)))
            super().set_result(None)

    gradients = mock.Mock(is_cuda=True, is_sparse=False, device=torch.device("cuda", 1))
    bucket = SimpleNamespace(buffer=lambda: gradients, index=lambda: 0, is_last=lambda: False)
    plain = state.group.all_reduce
    state.group.all_reduce = lambda _, **options: plain(torch.ones(1), **options)
    with (
        mock.patch("torch.futures.Future", Future),
        mock.patch("torch.cuda.set_device", lambda device: setattr(current, "device", device)),
    ):
        pslite.torch.all_reduce_hook(state, bucket).wait()
    assert completed_on == [gradients.device]


def meets_on_its_own_gpu(rank):
    """With a group that claims to have only NCCL, in a program that never selects a GPU."""
    from pslite.torch._models import gpu_for

    group = SimpleNamespace(_device_types=[torch.device("cuda")])
    with mock.patch.multiple("torch.cuda", current_device=lambda: 0, device_count=lambda: 8):
        assert gpu_for(group, torch.device("cuda", 5)).index == 5
        assert gpu_for(group, None).index == rank
        assert gpu_for(dist.group.WORLD, torch.device("cuda", 5)) is None


def on_old_pytorch(rank):
    """PyTorch 2.0 lacks the names that this removes."""
    group = dist.group.WORLD
    for name in [name for name in sys.modules if name.startswith("pslite.torch")]:
        del sys.modules[name]
    sys.modules["torch._compile"] = None
    del dist.distributed_c10d._get_process_group_store, dist.Store.check
    with mock.patch.object(dist.ProcessGroup, "shutdown"):
        del dist.ProcessGroup.shutdown
        models = importlib.import_module("pslite.torch._models")
    assert gradient(attached()[0], rank) == 0.5
    with mock.patch.object(dist.ProcessGroup, "_device_types", property()):
        assert models.timeout_of(group) == 180 and models.gpu_for(group, None) is None
    if rank == 0:
        assert "rank 1 did not" in pslite.torch._missing_ranks.explain(group, "call", 1, 1)


# ---- Ending ----


def last_step(rank, abruptly):
    model, _ = attached(nn.Linear(1000, 2000, bias=False))
    model(torch.full([1000], float(rank))).sum().backward()
    assert (model.module.weight.grad == 0.5).all()
    if abruptly:
        os._exit(0)


def works_alone(rank, alone, patience, folder):
    """Some ranks go on until the others' processes have ended."""
    pslite.torch._EXIT_TIMEOUT = patience or pslite.torch._EXIT_TIMEOUT
    model, state = attached()
    if rank not in alone:
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
    gradient(model, 1)
    if rank in alone:
        fcntl.flock(lock := os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
        os.close(lock)
        time.sleep(0.5)
        state.node.finish()


# ---- The program ----


def run_rank(function, rank, size, method, environment, namespace, log, arguments, backend="gloo"):
    for stream in 1, 2:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    if namespace:
        with open(f"/run/netns/{namespace}", "rb") as handle:
            assert ctypes.CDLL(None).setns(handle.fileno(), CLONE_NEWNET) == 0
    for name, value in environment.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: str(value)})
    dist.init_process_group(backend, method, timedelta(minutes=3), size, rank)
    (globals().get(function) or pkgutil.resolve_name(function))(rank, **arguments)
    if dist.is_initialized():
        dist.destroy_process_group()


def main():
    torch.set_num_threads(1)
    torch.optim.SGD([nn.Parameter()], lr=1)  # imports much
    for line in sys.stdin:
        patience, ranks = json.loads(line)
        # A function in another file is named as "module:function". The ranks share its imports.
        if ":" in ranks[0]["function"]:
            pkgutil.resolve_name(ranks[0]["function"])
        fork = multiprocessing.get_context("fork")
        children = [fork.Process(target=run_rank, kwargs=rank) for rank in ranks]
        for child in children:
            child.start()
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline and any(child.is_alive() for child in children):
            time.sleep(0.02)
        print(json.dumps([child.exitcode for child in children]), flush=True)
        for child in children:
            child.kill()
            child.is_alive()


if __name__ == "__main__":
    main()
