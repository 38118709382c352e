"""Times each collective on the backends pslite and gloo, in turn, in the same processes.

It forks the ranks of one host. Rank 0 prints a table, and then a line of JSON.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.spawn import start_processes

import pslite.torch  # noqa: F401 (registers the backend)

LATENCY = "latency"
LATENCY_CALLS = 200
ROOT = 0


class Collective(NamedTuple):
    """`out` is filled from `before`, or else with -1. After `run`, it must equal `expected`."""

    run: Callable[[dist.ProcessGroup], object]
    out: Tensor
    expected: Tensor
    before: Tensor | None = None
    calls: int = 1


def collectives(size: int) -> dict[str, Callable[[], Collective]]:
    """The largest tensor of a collective has `size` bytes. Rank r contributes `pattern + r`."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    is_root = rank == ROOT
    pattern = (torch.arange(size // 4 // ranks * ranks, dtype=torch.int32) % 251).float()
    pattern = pattern.view(ranks, -1)
    own, whole, part = pattern + rank, torch.empty_like(pattern), torch.empty_like(pattern[0])
    offsets = torch.arange(ranks).view(ranks, 1)
    total = pattern * ranks + offsets.sum()
    tiny, nothing = torch.empty(1), torch.empty(0)

    def pass_on(group: dist.ProcessGroup) -> None:
        if is_root:
            dist.send(own, ranks - 1, group)
        elif rank == ranks - 1:
            dist.recv(whole, ROOT, group)

    return {
        "all_reduce": lambda: Collective(
            lambda group: dist.all_reduce(whole, group=group), whole, total, own
        ),
        "reduce": lambda: Collective(
            lambda group: dist.reduce(whole, ROOT, group=group),
            whole,
            total if is_root else nothing,
            own,
        ),
        "broadcast": lambda: Collective(
            lambda group: dist.broadcast(whole, ROOT, group), whole, pattern, own
        ),
        "all_gather": lambda: Collective(
            lambda group: dist.all_gather_into_tensor(whole.view(-1), own[rank], group),
            whole,
            pattern + offsets,
        ),
        "reduce_scatter": lambda: Collective(
            lambda group: dist.reduce_scatter_tensor(part, own.view(-1), group=group),
            part,
            total[rank],
        ),
        "gather": lambda: Collective(
            lambda group: dist.gather(own[rank], list(whole) if is_root else None, ROOT, group),
            whole,
            pattern + offsets if is_root else nothing,
        ),
        "scatter": lambda: Collective(
            lambda group: dist.scatter(part, list(own) if is_root else None, ROOT, group),
            part,
            pattern[rank],
        ),
        "all_to_all": lambda: Collective(
            lambda group: dist.all_to_all_single(whole, own, group=group),
            whole,
            pattern[rank] + offsets,
        ),
        "send": lambda: Collective(pass_on, whole, pattern if rank == ranks - 1 else nothing),
        LATENCY: lambda: Collective(
            lambda group: dist.all_reduce(tiny, dist.ReduceOp.MAX, group),
            tiny,
            torch.tensor([ranks - 1.0]),
            torch.tensor([float(rank)]),
            LATENCY_CALLS,
        ),
    }


def measure(collective: Collective, group: dist.ProcessGroup) -> float:
    """Returns the milliseconds of one call on the slowest rank."""
    if collective.before is None:
        collective.out.fill_(-1)
    else:
        collective.out.copy_(collective.before)
    dist.barrier(group)
    began = time.perf_counter()
    for _ in range(collective.calls):
        collective.run(group)
    seconds = torch.tensor((time.perf_counter() - began) / collective.calls)
    dist.all_reduce(seconds, dist.ReduceOp.MAX, group)
    if collective.expected.numel() and not torch.equal(collective.out, collective.expected):
        raise RuntimeError(f"the result on {dist.get_backend(group)} is wrong")
    return 1e3 * seconds.item()


def work(local_rank: int, options: argparse.Namespace, method: str) -> None:
    torch.set_num_threads(1)  # as torchrun does
    rank, ranks = options.host * options.ranks + local_rank, options.hosts * options.ranks
    dist.init_process_group("pslite", method, world_size=ranks, rank=rank)
    groups = {backend: dist.new_group(backend=backend) for backend in ("gloo", "pslite")}
    report: dict[str, object] = {}
    speeds = []
    for name, make in collectives(options.size).items():
        if options.only and name not in options.only.split(","):
            continue
        collective = make()
        # The first round warms up.
        rounds = [
            [measure(collective, group) for group in groups.values()]
            for _ in range(1 + options.rounds)
        ][1:]
        theirs, ours = map(statistics.median, zip(*rounds, strict=True))
        speed = statistics.median(gloo / own for gloo, own in rounds)
        report[name] = {"gloo_ms": theirs, "pslite_ms": ours, "speed": speed}
        speeds += [speed] * (name != LATENCY)
        if rank == 0:
            print(
                f"{name:15} gloo {theirs:8.3f} ms  pslite {ours:8.3f} ms  {speed:5.2f}x", flush=True
            )
    if rank == 0:
        print(json.dumps({**report, "speed": min(speeds, default=0), "verified": True}), flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--ranks", type=int, default=2, help="on each host")
    add("--size", type=int, default=100_000_000, help="of the largest tensor, in bytes")
    add("--rounds", type=int, default=5, help="of each collective on each backend")
    add("--only", metavar="A,B", help="collectives, as the table names them")
    add("--master", metavar="ADDRESS:PORT", help="of host 0, if there are two hosts")
    add("--host", type=int, choices=(0, 1), default=0)
    options = parser.parse_args()
    options.hosts = 2 if options.master else 1
    with tempfile.TemporaryDirectory() as folder:
        method = f"tcp://{options.master}" if options.master else f"file://{folder}/store"
        start_processes(work, (options, method), options.ranks, start_method="fork")


if __name__ == "__main__":
    main()
