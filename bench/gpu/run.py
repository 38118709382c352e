#!/usr/bin/env python3
"""Measures pslite with GPU buffers beside its baselines, and prints a table in Markdown."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Case:
    name: str
    van: str
    work: str  # options of both the subject and the baseline
    baseline: str  # "copy": bare-gpu; "host": the same job with host buffers
    target: float | None


HOST_SERVER = "--size 64MiB --inflight 4 --handler discard"
GPU_SERVER = "--size 1GiB --inflight 2 --handler discard --server-memory cuda"
CASES = [
    Case("host server, shm", "shm", f"{HOST_SERVER} --buffers library", "copy", 0.7),
    Case("host server with a heap store, shm", "shm", HOST_SERVER, "copy", 0.6),
    Case("GPU server, shm", "shm", GPU_SERVER, "copy", 0.5),
    Case("host server, tcp", "tcp", HOST_SERVER, "host", 0.9),
    Case("host server, zmq", "zmq", HOST_SERVER, "host", None),
]


def gigabytes_per_second(command: list[str], van: str) -> float:
    environment = {**os.environ, "PSLITE_VAN": van}
    ran = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=300, check=False
    )
    if ran.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{ran.stderr}")
    for line in ran.stderr.splitlines():
        if "requests/s" not in line:
            print(line, file=sys.stderr)
    return float(json.loads(ran.stdout[ran.stdout.index("{") :])["gbps"]) / 8


def measure(programs: Path, case: Case, mode: str, options: argparse.Namespace) -> str:
    work = [*case.work.split(), "--mode", mode, "--seconds", str(options.seconds), "--json"]
    launch = [str(programs / "pslite"), "run", "-s", "1", "-w", "1", "--"]
    job = [*launch, str(programs / "pslite-throughput"), *work]
    baseline = job if case.baseline == "host" else [str(programs / "bare-gpu"), *work]
    ours, theirs = [], []
    for _ in range(options.repeats):
        theirs.append(gigabytes_per_second(baseline, case.van))
        ours.append(gigabytes_per_second([*job, "--memory", "cuda"], case.van))
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    cells = [
        case.name,
        mode,
        f"{statistics.median(ours):.1f}",
        f"{statistics.median(theirs):.1f}",
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        str(case.target or ""),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="an optimised build, such as build/release")
    parser.add_argument("--cases", default="", help="only those with this in their names")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1)
    options = parser.parse_args()
    print("| GPU worker and | mode | GB/s | baseline, GB/s | ratio (range) | target |")
    print("|---|---|---|---|---|---|")
    for case in CASES:
        for mode in ("push", "pull") if options.cases in case.name else ():
            print(measure(options.build.resolve() / "bin", case, mode, options), flush=True)


if __name__ == "__main__":
    main()
