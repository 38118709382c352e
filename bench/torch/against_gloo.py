"""Times all-reduce and a training step on pslite and on gloo, in turn, in the same processes."""

import argparse
import copy
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.spawn import spawn
from torch.nn.parallel import DistributedDataParallel

import pslite.torch

States = dict[str, pslite.torch.State]
LAYERS = 4
BATCH = 32


@dataclass
class Subject:
    prepare: Callable[[], object]
    run: Callable[[], object]


def timed(subject: Subject, device: torch.device) -> float:
    """The slowest worker's seconds."""
    settle: Callable[[], None] = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    subject.prepare()
    settle()
    dist.barrier()
    began = time.perf_counter()
    subject.run()
    settle()
    seconds = torch.tensor(time.perf_counter() - began)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def race(
    subjects: dict[str, Subject], device: torch.device, repeats: int
) -> dict[str, list[float]]:
    """The first two rounds warm up: DistributedDataParallel rebuilds its buckets in the second."""
    rounds = [[timed(one, device) for one in subjects.values()] for _ in range(repeats + 2)][2:]
    return {name: [times[i] for times in rounds] for i, name in enumerate(subjects)}


def all_reduce(
    states: States, device: torch.device, size: int, repeats: int
) -> dict[str, list[float]]:
    pattern = (torch.arange(size // 4, device=device) % 251).float()
    share = pattern + dist.get_rank()
    tensors = {name: torch.empty_like(share) for name in ["gloo", *states]}

    def subject(name: str) -> Subject:
        tensor = tensors[name]
        if name == "gloo":
            return Subject(lambda: tensor.copy_(share), lambda: dist.all_reduce(tensor))
        group = states[name].group
        return Subject(lambda: tensor.copy_(share), lambda: group.all_reduce(tensor).wait())

    times = race({name: subject(name) for name in tensors}, device, repeats)
    workers = dist.get_world_size()
    expected = pattern * workers + sum(range(workers))
    for name, tensor in tensors.items():
        if not torch.equal(tensor, expected):
            raise RuntimeError(f"the sum on {name} is wrong")
    return times


def training(
    states: States, device: torch.device, width: int, repeats: int
) -> dict[str, list[float]]:
    torch.manual_seed(0)
    network = nn.Sequential(*(nn.Linear(width, width) for _ in range(LAYERS))).to(device)
    networks = {name: copy.deepcopy(network) for name in ["gloo", *states]}
    torch.manual_seed(1 + dist.get_rank())
    batch = torch.randn(BATCH, width, device=device)

    def subject(name: str) -> Subject:
        model = DistributedDataParallel(networks[name])
        if name != "gloo":
            pslite.torch.attach(model, states[name])
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1)

        def step() -> None:
            optimiser.zero_grad()
            model(batch).square().mean().backward()
            optimiser.step()

        return Subject(lambda: None, step)

    times = race({name: subject(name) for name in networks}, device, repeats)
    for name in states:
        torch.testing.assert_close(networks[name].state_dict(), networks["gloo"].state_dict())
    return times


def say(*cells: str) -> None:
    if dist.get_rank() == 0:
        print("|", " | ".join(cells), "|", flush=True)


def report(case: str, times: dict[str, list[float]]) -> None:
    def cell(name: str) -> str:
        median = statistics.median(times[name])
        text = f"{median * 1e3:.2f} ({min(times[name]) * 1e3:.2f}-{max(times[name]) * 1e3:.2f})"
        ratio = statistics.median(times["gloo"]) / median
        return text if name == "gloo" else f"{text}, **{ratio:.2f}x**"

    say(case, *map(cell, times))


def work(rank: int, workers: int, meeting: str, options: argparse.Namespace) -> None:
    torch.set_num_threads(1)  # as torchrun does
    dist.init_process_group("gloo", f"file://{meeting}", world_size=workers, rank=rank)
    states = {van: pslite.torch.start(PSLITE_VAN=van) for van in options.vans.split(",")}
    say("median ms (range), speed against gloo", "gloo", *states)
    say(*["---"] * (2 + len(states)))
    for kind in options.devices.split(","):
        device = torch.device(kind, rank % torch.cuda.device_count() if kind == "cuda" else 0)
        for megabytes in map(float, options.sizes.split(",")):
            repeats = options.repeats * (10 if megabytes < 10 else 1)
            times = all_reduce(states, device, int(megabytes * 1e6), repeats)
            report(f"all-reduce, {megabytes:g} MB, {kind}", times)
        if options.width:
            times = training(states, device, options.width, options.repeats)
            report(f"training step, {LAYERS * 4e-6 * options.width**2:.0f} MB, {kind}", times)
    for state in states.values():
        state.node.finish()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    devices, counts = ("cpu,cuda", "2,4") if torch.cuda.is_available() else ("cpu", "2")
    parser.add_argument("--workers", default=counts, help="to measure; each has a server beside it")
    parser.add_argument("--vans", default="shm,tcp", help="to measure")
    parser.add_argument("--devices", default=devices, help="where the tensors lie")
    parser.add_argument("--sizes", default="100,1", help="of the all-reduces, in MB")
    parser.add_argument("--width", type=int, default=2048, help="of the layers; 0: no training")
    parser.add_argument("--repeats", type=int, default=7, help="ten times as many under 10 MB")
    options = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    for workers in map(int, options.workers.split(",")):
        cores = os.cpu_count()
        print(f"\nPyTorch {torch.__version__}, {workers} workers, {cores} cores\n", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            spawn(work, (workers, f"{folder}/meeting", options), workers)


if __name__ == "__main__":
    main()
