"""The subjects with the options and JSON of pslite-throughput: pslite, ps-lite, bare limits."""

import contextlib
import json
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

from . import processes
from .model import MeasurementError, Sample, Setup, Subject, Work


def numbers(record: dict[str, Any], prefix: str = "") -> Sample:
    """Flattens a line of JSON: {"servers": {"doorbells": 1}} gives "servers.doorbells"."""
    found: Sample = {}
    for name, value in record.items():
        if isinstance(value, dict):
            found |= numbers(value, f"{prefix}{name}.")
        elif isinstance(value, int | float) and not isinstance(value, bool):
            found[prefix + name] = value
    return found


def read_records(
    output: str, count: int, van: str | None = None, *, checks: bool = True
) -> list[Sample]:
    """The figures in `count` lines of JSON. A program that `checks` must have verified them."""
    try:
        records = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    except json.JSONDecodeError as error:
        raise MeasurementError(f"its output is not JSON ({error}): {output!r}") from None
    if len(records) != count:
        raise MeasurementError(f"expected {count} JSON line(s): {output!r}")
    for record in records:
        if checks and record.get("verified") is not True:
            raise MeasurementError(f"the values were not verified: {record}")
        if van and record["van"] != van:
            raise MeasurementError(f"it ran on {record['van']}, not on {van}")
    return [numbers(record) for record in records]


def read_sample(output: str, work: Work, van: str | None = None) -> Sample:
    """Combines the workers' lines: their rates add up, and of the rest the median counts."""
    workers = read_records(output, work.workers, van)
    if any("ops_per_s" not in worker for worker in workers):
        raise MeasurementError(f"it gave no ops_per_s: {output!r}")
    sample = {key: statistics.median(worker[key] for worker in workers) for key in workers[0]}
    return sample | work.at_rate(sum(worker["ops_per_s"] for worker in workers))


def run_pslite(setup: Setup, work: Work, seconds: float, van: str, buffers: str) -> str:
    job = [setup.program("pslite"), "run", "-s", str(work.servers), "-w", str(work.workers)]
    node = [setup.program(work.program), *work.options(seconds), "--buffers", buffers]
    settings = {**work.settings, "PSLITE_VAN": van}
    return processes.run([*job, "--", *node, *work.arguments], seconds, settings)


def pslite(van: str, buffers: str = "heap") -> Subject:
    def measure(setup: Setup, work: Work, seconds: float) -> Sample:
        return read_sample(run_pslite(setup, work, seconds, van, buffers), work, van)

    name = van if buffers == "heap" else f"{van}/{buffers}"
    return Subject(name, measure, (van,), buffers)


def bare(name: str, *vans: str) -> Subject:
    def measure(setup: Setup, work: Work, seconds: float) -> Sample:
        command = [setup.program(f"bare-{name}"), *work.options(seconds)]
        return read_sample(processes.run(command, seconds), work)

    return Subject(f"bare-{name}", measure, vans)


def run_ps_lite(command: list[str], work: Work, seconds: float, **settings: str) -> str:
    job = settings | {
        "DMLC_NUM_SERVER": str(work.servers),
        "DMLC_NUM_WORKER": str(work.workers),
        "DMLC_PS_ROOT_URI": processes.LOOPBACK,
        "DMLC_PS_ROOT_PORT": str(processes.free_port()),
        "DMLC_NODE_HOST": processes.LOOPBACK,
    }
    roles = ["scheduler", *["server"] * work.servers, *["worker"] * work.workers]
    with contextlib.ExitStack() as stack:
        nodes = [
            stack.enter_context(processes.started(command, {**job, "DMLC_ROLE": role}))
            for role in roles
        ]
        return "\n".join(worker.finish(seconds) for worker in nodes[-work.workers :])


def measure_ps_lite(setup: Setup, work: Work, seconds: float) -> Sample:
    command = [str(setup.ps_lite), *work.options(seconds)]
    return read_sample(run_ps_lite(command, work, seconds), work)


def recompiled(van: str) -> Subject:
    """The program that is measured on ps-lite, built against pslite instead."""

    def measure(setup: Setup, work: Work, seconds: float) -> Sample:
        command = [setup.program("ps-throughput"), *work.options(seconds)]
        return read_sample(run_ps_lite(command, work, seconds, PSLITE_VAN=van), work)

    def lack(setup: Setup) -> str | None:
        return None if Path(setup.program("ps-throughput")).exists() else "no C++ compiler"

    return Subject(f"{van}/recompiled", measure, (van,), "heap", lack)


def with_libfabric(subject: Subject) -> Subject:
    def lack(setup: Setup) -> str | None:
        return None if Path(setup.program("bare-fabric")).exists() else "no libfabric"

    return replace(subject, lack=lack)


BARE_FABRIC = with_libfabric(bare("fabric", "fabric"))
MEMCPY = bare("memcpy", "shm")
SOCKET = bare("socket", "tcp")
ZEROMQ = bare("zmq", "zmq")
PS_LITE = Subject(
    "ps-lite", measure_ps_lite, lack=lambda setup: None if setup.ps_lite else "no --ps-lite BINARY"
)
