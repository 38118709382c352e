"""The cases of snapshots, which run bench/python/snapshots.py on the disk of the build folder."""

from . import packages, processes
from .model import BUILDS, MIB, ROOT, Bound, Case, Metric, Sample, Setup, Subject, Work
from .subjects import read_records

SAVE = Metric("save_ratio", "of dd's speed, saving", True)
LOAD = Metric("load_ratio", "of dd's speed, loading", True)
MEMORY = Metric("extra_percent", "% more memory", False)


def measure(_: Setup, work: Work, seconds: float) -> Sample:
    python, site = packages.install_pslite()
    job = [f"{site}/pslite/bin/pslite", "run", "-s", "1", "-w", "1", "--", python]
    program = [str(ROOT / "bench/python/snapshots.py"), work.program, str(BUILDS)]
    settings = {"PYTHONPATH": site, "PSLITE_VAN": "shm"}
    output = processes.run([*job, *program, f"--mib={work.size // MIB}"], seconds, settings)
    return read_records(output, 1, "shm")[0]


SNAPSHOTS = tuple(
    Case(
        f"snapshot-{kind}",
        "snapshots",
        Work("save and load", 512 * MIB, 1, program=kind),
        SAVE,
        (Subject("shm", measure, ("shm",), "heap"),),
        seconds=5,
        repeats=1,
        bounds=(Bound(SAVE, 0.7), Bound(LOAD, 0.7), Bound(MEMORY, 10)),
    )
    for kind in ("summing", "table")
)
