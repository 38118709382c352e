"""The cases of embedding tables, which run the programs in bench/torch/tables.

A Work's `arguments` give the rows of the table. pslite's `program` is the kind of measurement.
"""

import os

from . import packages, processes
from .model import ROOT, Bound, Case, Metric, Sample, Setup, Subject, Target, Work
from .subjects import read_records

PROGRAMS = ROOT / "bench/torch/tables"
BATCH_BYTES = 16_384 * 64 * 4
GROWN_BYTES = 6 << 30  # of ten million rows with their optimiser state

STEP = Metric("ms", "ms for a pull and a push", False)
EXTRA_BYTES = Metric("extra_bytes", "extra bytes for each row", False)
WORST_EXTRA_BYTES = Metric("worst_extra_bytes", "the same, at the worst size", False)
STALL = Metric("longest_ms", "ms for the slowest request", False)


def work(kind: str, rows: int) -> Work:
    return Work("pull and push", BATCH_BYTES, 1, program=kind, arguments=(f"--rows={rows}",))


def pslite(van: str, needed_bytes: int = 0) -> Subject:
    def measure(_: Setup, work: Work, seconds: float) -> Sample:
        python, site = packages.install_pslite()
        job = [f"{site}/pslite/bin/pslite", "run", "-s", "1", "-w", "1", "--", python]
        program = [str(PROGRAMS / "with_pslite.py"), work.program, *work.arguments]
        settings = {"PYTHONPATH": site, "PSLITE_VAN": van}
        output = processes.run([*job, *program, f"--seconds={seconds}"], seconds, settings)
        return read_records(output, 1, van)[0]

    def lack(_: Setup) -> str | None:
        has_enough = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >= needed_bytes
        return None if has_enough else f"the largest table needs {needed_bytes >> 30} GiB of memory"

    return Subject(van, measure, (van,), "heap", lack)


def torch(kind: str, *vans: str) -> Subject:
    def measure(_: Setup, work: Work, seconds: float) -> Sample:
        python = packages.install_pslite()[0]
        command = [python, str(PROGRAMS / "with_torch.py"), kind, *work.arguments]
        return read_records(processes.run([*command, f"--seconds={seconds}"], seconds), 1)[0]

    return Subject(f"torch-{kind}", measure, vans)


SHM, TCP = pslite("shm"), pslite("tcp")
LOCAL, RPC_SHM, RPC_TCP = torch("local"), torch("rpc-shm", "shm"), torch("rpc-tcp", "tcp")

EMBEDDING_TABLES = (
    Case(
        "table-step",
        "tables",
        work("steps", 1_000_000),
        STEP,
        (SHM, TCP, LOCAL, RPC_SHM, RPC_TCP),
        (
            Target(SHM.name, (LOCAL.name,), 2),
            Target(TCP.name, (LOCAL.name,), 1),
            Target(SHM.name, (RPC_SHM.name, RPC_TCP.name), 1),
            Target(TCP.name, (RPC_TCP.name,), 1),
        ),
    ),
    Case(
        "table-memory",
        "tables",
        work("memory", 1_000_000),
        EXTRA_BYTES,
        (SHM,),
        repeats=1,
        bounds=(Bound(EXTRA_BYTES, 32), Bound(WORST_EXTRA_BYTES, 32)),
    ),
    Case(
        "table-growth",
        "tables",
        work("stall", 10_000_000),
        STALL,
        (pslite("shm", GROWN_BYTES),),
        bounds=(Bound(STALL, 50),),
    ),
)
