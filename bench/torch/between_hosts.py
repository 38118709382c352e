"""Times an all-reduce between two hosts on pslite and on gloo, in turn, in the same processes.

bench/run starts this once on each host, and it forks the ranks there. Rank 0 prints a line of JSON.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

import pslite.torch

WARM_UP_ROUNDS = 2
MIN_ROUNDS = 5


def sent_bytes(interface: str) -> int:
    return int(Path(f"/sys/class/net/{interface}/statistics/tx_bytes").read_text())


def measure(run: Callable[[], object], interface: str) -> list[float]:
    """The slowest rank's seconds, and the most bytes that a host has sent."""
    before = sent_bytes(interface)
    dist.barrier()
    began = time.perf_counter()
    run()
    seconds = time.perf_counter() - began
    dist.barrier()
    figures = torch.tensor([seconds, sent_bytes(interface) - before], dtype=torch.float64)
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    return figures.tolist()


def work(local_rank: int, options: argparse.Namespace) -> None:
    torch.set_num_threads(1)  # as torchrun does
    rank, workers = options.host * options.ranks + local_rank, 2 * options.ranks
    dist.init_process_group("gloo", f"tcp://{options.master}", world_size=workers, rank=rank)
    state = pslite.torch.start()
    pattern = (torch.arange(options.size // 4) % 251).float()
    share, expected = pattern + rank, pattern * workers + sum(range(workers))
    tensor = torch.empty_like(share)
    runs: dict[str, Callable[[], object]] = {
        "gloo": lambda: dist.all_reduce(tensor),
        "pslite": lambda: state.group.all_reduce(tensor).wait(),
    }
    rounds: dict[str, list[list[float]]] = {name: [] for name in runs}
    while (
        len(rounds["gloo"]) < WARM_UP_ROUNDS + MIN_ROUNDS
        or sum(seconds for seconds, _ in rounds["gloo"][WARM_UP_ROUNDS:]) < options.seconds
    ):
        for name, run in runs.items():
            tensor.copy_(share)
            rounds[name].append(measure(run, options.interface))
            if not torch.equal(tensor, expected):
                raise RuntimeError(f"the sum on {name} is wrong")
    figures = {
        name: {
            "ms": 1e3 * statistics.median(seconds for seconds, _ in results[WARM_UP_ROUNDS:]),
            "tensors_sent": statistics.median(sent for _, sent in results) / options.size,
        }
        for name, results in rounds.items()
    }
    if rank == 0:
        speed = figures["gloo"]["ms"] / figures["pslite"]["ms"]
        print(json.dumps({**figures, "speed": speed, "verified": True}), flush=True)
    state.node.finish()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", type=int, choices=(0, 1), required=True)
    parser.add_argument("--master", required=True, help="ADDRESS:PORT on host 0")
    parser.add_argument("--interface", required=True, help="that leads to the other host")
    parser.add_argument("--ranks", type=int, required=True, help="on each host")
    parser.add_argument("--size", type=int, required=True, help="of the tensor, in bytes")
    parser.add_argument("--seconds", type=float, required=True, help="that gloo gets, at least")
    options = parser.parse_args()
    start_processes(work, (options,), options.ranks, start_method="fork")


if __name__ == "__main__":
    main()
