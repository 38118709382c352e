"""The subjects that run the programs in bench/scenarios, and ps-lite's side of the sparse one."""

import time
from dataclasses import replace
from functools import partial

from .model import Sample, Setup, Subject, Work
from .subjects import PS_LITE, read_records, run_ps_lite, run_pslite


def run_scenario(setup: Setup, work: Work, seconds: float, van: str) -> Sample:
    began = time.monotonic()
    (sample,) = read_records(run_pslite(setup, work, seconds, van, "heap"), 1, van)
    return sample | {"job_seconds": time.monotonic() - began}


def scenario(van: str) -> Subject:
    return Subject(van, partial(run_scenario, van=van), (van,), "heap")


def growth(van: str) -> Subject:
    """Runs the job and one a tenth its size. Their difference is what a peer costs."""

    def measure(setup: Setup, work: Work, seconds: float) -> Sample:
        tenth = replace(work, servers=round(work.servers / 10), workers=round(work.workers / 10))
        small, large = (run_scenario(setup, size, seconds, van) for size in (tenth, work))
        peers = {"server": work.workers - tenth.workers, "worker": work.servers - tenth.servers}
        each = {
            f"{role}_{what}_per_peer": (large[f"{role}_{what}"] - small[f"{role}_{what}"]) / count
            for role, count in peers.items()
            for what in ("kib", "descriptors")
        }
        most = max(each[f"{role}_kib_per_peer"] for role in peers)
        return large | each | {"kib_per_peer": most}

    return Subject(van, measure, (van,), "heap")


def measure_sorted_ids(setup: Setup, work: Work, seconds: float) -> Sample:
    command = [str(setup.ps_lite_sparse), "--keys", str(work.size // 4), "--repeats", "5"]
    (sample,) = read_records(run_ps_lite(command, work, seconds), 1, checks=False)
    return sample


PS_LITE_SPARSE = Subject(
    PS_LITE.name,
    measure_sorted_ids,
    lack=lambda setup: None if setup.ps_lite_sparse else "no --ps-lite-sparse BINARY",
)
