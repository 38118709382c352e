"""The cases of large values: over a long path, ahead of a small request, and in memory."""

import os
import shutil

from . import processes
from .model import MIB, Bound, Case, Metric, Sample, Setup, Subject, Work
from .scenarios import scenario
from .subjects import read_records

ROUND_TRIP_MILLISECONDS = 40

ROUND_TRIPS = Metric("round_trips", f"round trips of {ROUND_TRIP_MILLISECONDS} ms", False)
SMALL_WAIT = Metric("small_percent", "% of the large request's time", False)
SERVER_PEAK = Metric("server_peak_gib", "GiB at the server's peak", False)


def lack_for_long_path(_: Setup) -> str | None:
    usable = os.geteuid() == 0 and os.path.exists("/dev/net/tun") and shutil.which("ip")
    return None if usable else "a long path needs root, /dev/net/tun and iproute2"


def over_long_path(van: str) -> Subject:
    def measure(setup: Setup, work: Work, seconds: float) -> Sample:
        relay = [setup.program("long-path"), str(ROUND_TRIP_MILLISECONDS)]
        command = [*relay, setup.program(work.program), *work.options(seconds)]
        output = processes.run(command, seconds, {**work.settings, "PSLITE_VAN": van})
        (sample,) = read_records(output, 1, van)
        return sample

    return Subject(van, measure, (van,), "heap", lack_for_long_path)


ON_ONE_HOST = tuple(scenario(van) for van in ("shm", "tcp", "zmq"))


def long_path(mode: str) -> Case:
    work = Work(mode, 32 * MIB, 1, program="scenario-transfer")
    subjects = (over_long_path("tcp"), over_long_path("zmq"))
    bounds = (Bound(ROUND_TRIPS, 3),)
    return Case(f"long-path-{mode}", "paths", work, ROUND_TRIPS, subjects, seconds=3, bounds=bounds)


def passing(name: str, mode: str, handler: str) -> Case:
    work = Work(mode, 256 * MIB, 1, program="scenario-passing", arguments=("--handler", handler))
    return Case(name, "paths", work, SMALL_WAIT, ON_ONE_HOST, bounds=(Bound(SMALL_WAIT, 10),))


def peak_memory(mode: str) -> Case:
    work = Work(mode, 1024 * MIB, 1, program="scenario-transfer")
    bounds = (Bound(SERVER_PEAK, 2.1),)
    return Case(f"peak-{mode}", "paths", work, SERVER_PEAK, ON_ONE_HOST, repeats=1, bounds=bounds)


PATHS = (
    long_path("push"),
    long_path("pull"),
    passing("passing-push", "push", "sum"),
    passing("passing-pull", "pull", "sum"),
    passing("passing-pull-in-place", "pull", "discard"),
    *(peak_memory(mode) for mode in ("push", "pull", "pushpull")),
)
