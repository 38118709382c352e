"""The cases of replicas, and of servers that come and go: `pslite serve` under summing-load."""

import contextlib
import json
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from . import processes
from .model import (
    BANDWIDTH,
    KIB,
    MIB,
    RATE,
    Bound,
    Case,
    Metric,
    Sample,
    Setup,
    Subject,
    Target,
    Work,
)
from .subjects import read_sample

VANS = ("shm", "tcp")
REPLICAS = {"PSLITE_REPLICAS": "2"}
LONGEST = Metric("longest_ms", "ms for the slowest push", False)


class Job:
    """Its processes end with the `stack`."""

    def __init__(self, stack: contextlib.ExitStack, setup: Setup, work: Work, van: str) -> None:
        self._stack, self._setup = stack, setup
        self._settings = {
            **work.settings,
            "PSLITE_VAN": van,
            "PSLITE_JOB_ID": "bench",
            "DMLC_NUM_SERVER": str(work.servers),
            "DMLC_NUM_WORKER": "1",
            "DMLC_PS_ROOT_URI": processes.LOOPBACK,
            "DMLC_PS_ROOT_PORT": str(processes.free_port()),
        }
        self.start("pslite-scheduler")
        self.servers = [self.serve() for _ in range(work.servers)]

    def start(self, program: str, *arguments: str, **settings: str) -> processes.Process:
        command = [self._setup.program(program), *arguments]
        return self._stack.enter_context(processes.started(command, self._settings | settings))

    def serve(self, *options: str) -> processes.Process:
        return self.start("pslite", "serve", "--type", "int32", *options, DMLC_ROLE="server")

    def ask(self, *arguments: str) -> str:
        return self.start("pslite", *arguments).finish(0)

    def is_settled(self, server_count: int) -> bool:
        status: dict[str, Any] = json.loads(self.ask("status", "--json"))
        owners = sum(node["shards"] > 0 for node in status["nodes"])
        return owners == server_count and not status["moves"] and not status["unreplicated_shards"]


Change = Callable[[Job, processes.Process], None]


def wait_until(condition: Callable[[], bool], worker: processes.Process) -> None:
    deadline = time.monotonic() + processes.PATIENCE
    while not condition():
        if worker.child.poll() is not None or time.monotonic() > deadline:
            raise worker.failure("ended or stalled too early")
        time.sleep(0.1)


def join(job: Job, worker: processes.Process) -> None:
    job.serve("--join")
    wait_until(lambda: job.is_settled(len(job.servers) + 1), worker)


def drain(job: Job, _: processes.Process) -> None:
    job.ask("drain", "0")


def kill(job: Job, worker: processes.Process) -> None:
    job.servers[0].child.kill()
    wait_until(lambda: job.is_settled(len(job.servers) - 1), worker)


def measure(setup: Setup, work: Work, seconds: float, van: str, change: Change | None) -> Sample:
    """With a `change`, the timed part lasts until that is complete."""
    with contextlib.ExitStack() as stack:
        job = Job(stack, setup, work, van)
        options = work.options(3 * processes.PATIENCE if change else seconds)
        worker = job.start(work.program, *work.arguments, *options, DMLC_ROLE="worker")
        if change:
            wait_until(lambda: "timing" in worker.text(worker.output), worker)
            change(job, worker)
            time.sleep(0.1)  # for the old owners to drop their copies
            worker.child.send_signal(signal.SIGUSR1)
        return read_sample(worker.finish(seconds), work, van)


def subjects(change: Change | None = None) -> tuple[Subject, ...]:
    return tuple(
        Subject(van, partial(measure, van=van, change=change), (van,), "heap") for van in VANS
    )


def load(kind: str, size: int, inflight: int, servers: int = 2) -> Work:
    return Work("push", size, inflight, servers, program="summing-load", arguments=(kind,))


def with_and_without_replicas(name: str, work: Work, metric: Metric) -> tuple[Case, Case]:
    plain = Case(f"unreplicated-{name}", "replicas", work, metric, subjects(), seconds=0.5)
    return plain, replace(
        plain,
        name=f"replicated-{name}",
        work=replace(work, settings=REPLICAS),
        targets=tuple(Target(van, (van,), 0.45, plain.name) for van in VANS),
    )


def pause(change: Change, group: str, work: Work, limit: float) -> Case:
    name, bounds = f"{change.__name__}-pause", (Bound(LONGEST, limit),)
    return Case(name, group, work, LONGEST, subjects(change), bounds=bounds)


FULL_LOAD = load("pauses", 64 * KIB, 40)

RESIZING = (
    *with_and_without_replicas("64B", load("dense", 64, 40), RATE),
    *with_and_without_replicas("1MiB", load("dense", MIB, 40), BANDWIDTH),
    *with_and_without_replicas("sparse", load("sparse", 400_000, 4), RATE),
    pause(kill, "replicas", replace(FULL_LOAD, servers=3, settings=REPLICAS), 1000),
    pause(join, "resizing", FULL_LOAD, 100),
    pause(drain, "resizing", replace(FULL_LOAD, servers=3), 100),
)
