"""Measures the summing server beside its baselines, and prints a table for each part."""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from psbench import processes, subjects
from psbench.model import MeasurementError, Sample, Setup, Work

ALLOWED_SECONDS = 600.0
Row = tuple[str, ...]


def read(output: str) -> Sample:
    return subjects.read_records(output, 1, checks=False)[0]


def run_job(setup: Setup, nodes: list[str], command: list[str], van: str) -> Sample:
    job = [setup.program("pslite"), "run", *nodes, "--", setup.program(command[0]), *command[1:]]
    return read(processes.run(job, ALLOWED_SECONDS, {"PSLITE_VAN": van}))


def loops(setup: Setup, options: argparse.Namespace) -> Iterator[Row]:
    command = [setup.program("bench-loops"), str(options.bytes), str(options.repeats)]
    rates = read(processes.run(command, ALLOWED_SECONDS))
    yield f"adding to {options.bytes:,} bytes", "GB/s moved", "of the bare loop", "target"
    chosen = list(rates)[1].split()[0]
    for name, rate in rates.items():
        target = "0.9" if name.startswith(chosen) else ""
        yield name, f"{rate / 1e9:.1f}", f"{rate / rates['bare float32']:.2f}", target


def keys(setup: Setup, options: argparse.Namespace) -> Iterator[Row]:
    arguments = [str(options.keys), str(options.repeats)]
    runs: dict[str, list[Sample]] = {}
    for _ in range(options.jobs):
        for van in options.vans:
            sample = run_job(setup, ["-s", "1", "-w", "1"], ["bench-keys", *arguments], van)
            runs.setdefault(van, []).append(sample)
        if setup.ps_lite:
            command = [str(setup.ps_lite), *arguments]
            output = subjects.run_ps_lite(command, Work("push", 4, 1), ALLOWED_SECONDS)
            runs.setdefault("ps-lite", []).append(read(output))
    yield f"{options.keys:,} scalar keys", "subject", "ms", "times as fast as ps-lite", "target"
    for step in runs[options.vans[0]][0]:
        times = {name: statistics.median(run[step] for run in runs[name]) for name in runs}
        for name, time in times.items():
            ratio = f"{times['ps-lite'] / time:.1f}" if setup.ps_lite else ""
            yield step, name, f"{1e3 * time:.1f}", ratio, "" if name == "ps-lite" else "3"


def sparse(setup: Setup, options: argparse.Namespace) -> Iterator[Row]:
    title = f"all-reduce of {options.bytes:,} bytes, 2 joint nodes"
    yield title, "van", "dense ms", "sparse ms", "times as fast", "of the bytes", "target"
    command = ["bench-reduce", str(options.bytes), str(options.repeats)]
    for van in options.vans:
        sample = run_job(setup, ["-j", "2"], command, van)
        for data, target in (("1% set", "4, under 3%"), ("all set", "0.91")):
            dense, packed = sample[f"dense, {data}"], sample[f"sparse, {data}"]
            share = sample[f"bytes sparse, {data}"] / sample[f"bytes dense, {data}"]
            figures = f"{1e3 * dense:.1f}", f"{1e3 * packed:.1f}", f"{dense / packed:.2f}"
            yield data, van, *figures, f"{share:.1%}", target if van == "tcp" else ""


PARTS: dict[str, Callable[[Setup, argparse.Namespace], Iterator[Row]]] = {
    "loops": loops,
    "keys": keys,
    "sparse": sparse,
}


def words(text: str) -> list[str]:
    return text.split(",")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/aggregate/run", description=__doc__)
    add = parser.add_argument
    add("--parts", type=words, default=list(PARTS), help="some of loops,keys,sparse")
    add("--vans", type=words, default=["shm", "tcp"], help="by default shm,tcp")
    add("--ps-lite", type=Path, metavar="BINARY", help="ps_keys.cc, built against ps-lite")
    add("--build", type=Path, metavar="FOLDER", required=True, help="a build to use as it is")
    add("--bytes", type=int, default=100_000_000, help="of a tensor")
    add("--keys", type=int, default=10_000_000)
    add("--repeats", type=int, default=7, help="of each step within a job")
    add("--jobs", type=int, default=3, help="of each subject of `keys`, in turn")
    options = parser.parse_args()
    if not set(options.parts) <= set(PARTS):
        parser.error(f"the parts are {','.join(PARTS)}")
    if options.bytes < 1024 or min(options.keys, options.repeats, options.jobs) < 1:
        parser.error("--bytes must be at least 1024, and the counts at least 1")
    return options


def main() -> None:
    options = parse_options()
    setup = Setup(options.build, options.ps_lite and options.ps_lite.resolve())
    for part in options.parts:
        try:
            header, *rows = PARTS[part](setup, options)
        except MeasurementError as error:
            sys.exit(f"{part}: {error}")
        for row in (header, ("---",) * len(header), *rows):
            print(f"| {' | '.join(row)} |")
        print(flush=True)


if __name__ == "__main__":
    main()
