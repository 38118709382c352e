"""What the ranks of the jobs in test_backend.py do, when the backend starts, fails or ends."""

import contextlib
import os
import signal
import threading
import time
import unittest
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import pslite
import pslite.torch
from pslite.torch._meeting import InStore

raises = unittest.TestCase().assertRaisesRegex
SHORT = timedelta(seconds=0.5)


def total(group=None):
    dist.all_reduce(tensor := torch.tensor(dist.get_rank() + 1), group=group)
    return tensor.item()


def summed(rank):
    print(dist.get_backend(), total())


def start_again(rank, store, **options):
    size = dist.get_world_size()
    dist.destroy_process_group()
    dist.init_process_group("pslite", store=store, rank=rank, world_size=size, **options)


# ---- Starting ----


def reuses_its_store(rank, path):
    """As after a restart by torchrun. The first attempt breaks off, and leaves keys behind."""
    store = dist.FileStore(path)
    signals = dist.PrefixStore("test", store)
    dist.destroy_process_group()
    for alone in 0, 1:
        if rank == alone:
            with raises(pslite.Error, f"0.5 s: rank {rank} was still waiting for rank {1 - rank}"):
                dist.init_process_group(
                    "pslite", store=store, rank=rank, world_size=2, timeout=SHORT
                )
            signals.set(str(alone), "gave up")
        signals.wait([str(alone)], timedelta(minutes=1))
    dist.init_process_group("pslite", store=store, rank=rank, world_size=2)
    threads = len(os.listdir("/proc/self/task"))
    for _ in range(2):
        assert total() == 3
        start_again(rank, store)
    assert len(os.listdir("/proc/self/task")) <= threads


def keeps_its_token_secret(rank, path):
    with mock.patch("pslite.start", wraps=pslite.start) as start:
        start_again(rank, dist.FileStore(path))
    assert total() == 3
    token = start.call_args.kwargs["PSLITE_TOKEN"].encode()
    stored = Path(path).read_bytes()
    assert b"pslite/asks" in stored and token not in stored and token.hex().encode() not in stored


def distrusts_the_store(rank, path):
    """The store reports a second token, and that no rank has chosen its token."""
    gather = InStore.gather

    def altered(meeting, own):
        found = gather(meeting, own)
        if hasattr(own, "has_chosen_token"):
            return [[own.network, str(each), False] for each in meeting.ranks]
        return found

    with mock.patch.object(InStore, "gather", altered), raises(pslite.Error, "another token"):
        start_again(rank, dist.FileStore(path))


def takes_settings(rank, path):
    start_again(rank, dist.FileStore(path), pg_options={"PSLITE_VAN": "tcp"})
    assert total() == 3
    assert dist.group.WORLD._job.node.peer(pslite.Role.SERVER, 1 - rank).van == "tcp"


def beside_another_job(rank):
    """The environment describes a job whose ranks are the other way round."""
    with pslite.start() as node:
        assert node.rank() == 1 - rank
        node.aggregate()
        assert node.group().all_reduce(torch.ones(1)).wait() == 2
        assert total() == 3


def inside_gloo(rank):
    group = dist.new_group([1, 2], backend="pslite")
    if rank:
        assert total(group) == 5
        group.set_timeout(SHORT)
    if rank == 1:
        with raises(pslite.Error, "rank 2") as caught:
            total(group)
        assert "worker" not in str(caught.exception)
    dist.barrier()


def is_compiled(rank):
    """DDP calls the group from within the compiled code, when it rebuilds its buckets."""
    model = torch.compile(DistributedDataParallel(torch.nn.Linear(1, 1)), backend="eager")
    for _ in range(2):
        model(torch.ones(1)).backward()
    compiled = torch._dynamo.eval_frame._debug_get_cache_entry_list
    assert not compiled(type(dist.group.WORLD)._issue.__code__)
    with model.join(divide_by_initial_world_size=False):
        model(torch.ones(1)).backward()


def trains_after_join_has_thrown(rank):
    """DDP keeps its handle on the count of active ranks from the last step before the error."""
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    options = {"divide_by_initial_world_size": False, "throw_on_early_termination": True}
    with raises(RuntimeError, "exhausted"), model.join(**options):
        for _ in range(2 + rank):
            model(torch.ones(1)).backward()
    with model.join(enable=False):
        model(torch.ones(1)).backward()


# ---- Failing ----


def stalls(rank):
    """Rank 3 never calls. It is rank 2 of the subgroup."""
    group, other = dist.new_group([1, 2, 3], SHORT), dist.new_group([1, 2, 3], SHORT)
    if rank in (1, 2):
        with raises(pslite.Error, r"\brank 3\b") as caught:
            total(group)
        assert f"rank {3 - rank}" not in str(caught.exception).split("rank 3")[1], caught.exception
        work = dist.barrier(other, async_op=True)
        with raises(RuntimeError, r"\brank 3\b"):
            work.get_future().wait()
        assert work.is_completed() and not work.is_success()
    messages = dist.new_group([1, 2, 3], SHORT)
    if rank == 1:
        with raises(pslite.Error, "rank 3 did not send a message with tag 7 within .* 0.5 s"):
            dist.recv(torch.empty(1), 3, messages, 7)
    assert total() == 10


def waits_briefly(rank):
    """The caller's own timeout leaves the operation in flight. So does the group's for a receive
    that nobody waits for."""
    group = dist.new_group(timeout=timedelta(seconds=0.1))
    tensor, message = torch.ones(1), torch.zeros(1)
    if rank == 0:
        receive, work = dist.irecv(message, 1, group), dist.all_reduce(tensor, async_op=True)
        with raises(pslite.Error, "still in flight after 0.3 s"):
            work.wait(timedelta(seconds=0.3))
        assert not work.is_completed() and not receive.is_completed()
    group.set_timeout(timedelta(minutes=1))
    dist.barrier(group)
    if rank == 0:
        assert work.wait() and receive.wait(timedelta(minutes=1)) and (tensor, message) == (2, 1)
    else:
        dist.send(tensor, 0, group)
        dist.all_reduce(tensor)


def disagrees(rank):
    """The groups have PyTorch's default timeout, of 30 minutes."""
    one, two = torch.ones(1), torch.ones(2)
    for calls in [
        (lambda g: dist.all_reduce(one, group=g), lambda g: dist.broadcast(one, 0, g)),
        (lambda g: dist.barrier(g), lambda g: dist.all_gather_into_tensor(two, one, g)),
        (lambda g: dist.all_reduce(one, group=g), lambda g: dist.all_reduce(two, group=g)),
        (lambda g: dist.all_reduce(one, group=g), lambda g: dist.all_reduce(one.int(), group=g)),
        (lambda g: dist.broadcast(one, 1, g), lambda g: dist.broadcast(one, 0, g)),
    ]:
        with raises(pslite.Error, "rank [01]"):
            calls[rank](dist.new_group())


def loses_a_rank(rank, victim, how):
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    loss = model(torch.ones(1))
    dist.all_gather_object(processes := [0] * 3, os.getpid())
    if rank == victim:
        # The collective's last answers may still be on their way to the other ranks.
        time.sleep(0.2)
        if how == "raises":
            raise ZeroDivisionError("of the victim")
        os.kill(os.getpid(), signal.SIGKILL if how == "dies" else signal.SIGSTOP)
    if how == "freezes":
        dist.group.WORLD.set_timeout(2 * SHORT)
    with raises(RuntimeError, rf"\brank {victim}\b"):
        loss.backward()
    if how == "freezes":
        dist.distributed_c10d._abort_process_group()
        with contextlib.suppress(ProcessLookupError):
            os.kill(processes[victim], signal.SIGKILL)


# ---- Ending ----


def ends(rank, how):
    """Rank 0 ends with operations in flight, and without destroy_process_group unless asked."""
    tensor = torch.ones(300_000)
    dist.irecv(torch.empty(1), 1 - rank)
    if rank == 0:
        work = dist.all_reduce(tensor, async_op=True)
        if how == "with a future":
            work.get_future().then(lambda _: print("called back"))
        else:
            dist.destroy_process_group()
            os._exit(0)
    else:
        time.sleep(0.3)
        dist.all_reduce(tensor)
        assert (tensor == 2).all()
    raise SystemExit


def outlives_rank_0(rank):
    """Rank 0 holds the scheduler."""
    group = dist.new_group([1, 2])
    dist.all_gather_object(processes := [0] * 3, os.getpid())
    if rank == 0:
        pslite.torch._job._DEPARTURE_TIMEOUT = 0.2
        return
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        while " Z " not in Path(f"/proc/{processes[0]}/stat").read_text():
            time.sleep(0.02)
    assert total(group) == 5
    with raises(pslite.Error, "rank 0"):
        total()


def is_interrupted(rank):
    if rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        with raises(KeyboardInterrupt, ""):
            total()
        dist.send(torch.ones(1), 1)
    else:
        dist.recv(torch.ones(1), 0)
        assert total() == 3
