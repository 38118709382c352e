"""Other projects' benchmarks as subjects: ucx_perftest and perftest.

They only move bytes, from and to one buffer that stays in cache, and check nothing. Their latency
is one way, so a round trip counts as twice that.
"""

import re
import shutil
from collections.abc import Callable

from . import processes
from .model import BUILDS, MIB, MeasurementError, Sample, Setup, Subject, Work

# ucx_perftest takes no duration. These guesses only set how long it runs.
UCX_BYTES_PER_SECOND = 4e9
UCX_SECONDS_PER_MESSAGE = {"tcp": 8e-6, "sm": 4e-7}
PERFTEST_ROUND_TRIPS = 1000


def lack_of(program: str) -> Callable[[Setup], str | None]:
    return lambda _: None if shutil.which(program) else f"{program} is not installed"


def ucx_program(name: str) -> str:
    """The program that bench/run installed from conda-forge, or else the host's own."""
    installed = BUILDS / "ucx/bin" / name
    return str(installed) if installed.exists() else name


def ucx_version() -> str:
    try:
        found = re.search(r"\d+\.\d+\.\d+", processes.run([ucx_program("ucx_info"), "-v"], 0))
    except MeasurementError:
        return "not installed"
    return found[0] if found else "unknown"


def last_row(output: str, columns: int) -> list[float]:
    """The last line that is nothing but so many numbers, or more."""
    for line in reversed(output.splitlines()):
        words = line.replace(",", " ").split()
        if len(words) >= columns and all(re.fullmatch(r"\d+(\.\d+)?", word) for word in words):
            return [float(word) for word in words]
    raise MeasurementError(f"found no row of results in: {output[-1500:]}")


def round_trip(work: Work, one_way_median: float, one_way_mean: float) -> Sample:
    return {"p50_us": 2 * one_way_median, **work.at_rate(1e6 / (2 * one_way_mean))}


def ucx(van: str, transport: str) -> Subject:
    program = ucx_program("ucx_perftest")

    def measure(_: Setup, work: Work, seconds: float) -> Sample:
        ping_pong = work.mode == "pushpull"
        each = UCX_SECONDS_PER_MESSAGE[transport] + work.size / UCX_BYTES_PER_SECOND
        count = max(3, round(seconds / each / (2 if ping_pong else 1)))
        command = [program, "-t", "tag_lat" if ping_pong else "tag_bw", "-f", "-v"]
        command += ["-s", str(work.size), "-O", str(work.inflight)]
        command += ["-n", str(count), "-w", str(count // 5 + 1)]
        settings = {"UCX_TLS": transport, "UCX_NET_DEVICES": "lo" if van == "tcp" else "all"}
        # Iterations; median, average and overall latency; two bandwidths; two message rates.
        row = last_row(processes.run_pair(command, seconds, settings), 8)
        return round_trip(work, row[1], row[3]) if ping_pong else work.at_rate(1e6 / row[3])

    return Subject(f"ucx-{van}", measure, (van,), lack=lack_of(program))


def perftest_bandwidth(program: str) -> Subject:
    def measure(setup: Setup, work: Work, seconds: float) -> Sample:
        # It counts in whole seconds, and leaves out one at each end.
        duration = max(1, round(seconds)) + 2
        command = [program, "-d", str(setup.rdma_device), "-F", "-s", str(work.size)]
        command += ["-t", str(work.inflight), "-Q", "1", "-D", str(duration), "-f", "1"]
        # Bytes; iterations; peak and average MiB a second; millions of messages a second.
        row = last_row(processes.run_pair(command, duration), 5)
        if not row[3]:
            raise MeasurementError(f"{program} completed nothing in {duration} s")
        return work.at_rate(row[3] * MIB / work.size)

    return Subject(program, measure, ("rdma",), lack=lack_of(program))


def measure_send_latency(setup: Setup, work: Work, seconds: float) -> Sample:
    command = ["ib_send_lat", "-d", str(setup.rdma_device), "-F", "-s", str(work.size)]
    # Bytes; iterations; least, greatest, median and mean latency; and more.
    row = last_row(processes.run_pair([*command, "-n", str(PERFTEST_ROUND_TRIPS)], seconds), 6)
    return round_trip(work, row[4], row[5])


UCX_TCP = ucx("tcp", "tcp")
UCX_SHM = ucx("shm", "sm")
IB_WRITE_BW = perftest_bandwidth("ib_write_bw")
IB_READ_BW = perftest_bandwidth("ib_read_bw")
IB_SEND_LAT = Subject("ib_send_lat", measure_send_latency, ("rdma",), lack=lack_of("ib_send_lat"))
