"""Measures pslite on each van beside its baselines, interleaved in one run.

Prints tables, and writes results.json, results.md and SVG plots. Exits with 1 if a run failed; a
missed target is only reported.
"""

import argparse
import os
import platform
import re
import sys
from pathlib import Path

from . import plan, rdma, table, tools
from .cases import CASES, PLOTS
from .model import BUILDS, Results, Setup, format_size

EXAMPLE = "a quick look: bench/run --cases '*-1MiB' --vans shm --buffers heap --repeats 1"


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("bench/run", description=__doc__, epilog=EXAMPLE)
    add = parser.add_argument
    for option, meaning in (
        ("--cases", "cases or their groups, as --list shows them"),
        ("--vans", "these vans and their baselines"),
        ("--buffers", "heap, library or registered"),
        ("--subjects", "subjects, as --list shows them"),
    ):
        add(option, type=names, action="extend", default=[], metavar="A,B*", help=f"only {meaning}")
    add("--repeats", type=int, metavar="N", help="runs of each subject (default: the case's own)")
    add("--seconds", type=float, metavar="T", help="length of a run (default: the case's own)")
    add(
        "--ps-lite",
        type=Path,
        metavar="BINARY",
        help="a ps-lite program that takes the --mode, --size, --inflight, --seconds and --json of"
        " pslite-throughput, and prints ops_per_s, p50_us and verified as that does",
    )
    add("--ps-lite-sparse", type=Path, metavar="BINARY", help="bench/ps-lite/sparse.cc, likewise")
    add(
        "--build", type=Path, default=BUILDS / "release", metavar="DIR", help="use this build as is"
    )
    add(
        "--output", type=Path, default=BUILDS / "bench", metavar="DIR", help="(default build/bench)"
    )
    add("--no-vm", action="store_true", help="without an RDMA device, leave RDMA out")
    add("--no-report", action="store_true", help="write only results.json")
    add("--report", type=Path, metavar="JSON", help="measure nothing: report on earlier results")
    add("--list", action="store_true", help="measure nothing: list the chosen cases")
    return parser


def check(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    subjects = [subject for case in CASES for subject in case.subjects]
    for option, known in (
        ("cases", [name for case in CASES for name in (case.group, case.name)]),
        ("vans", [van for subject in subjects for van in subject.vans]),
        ("buffers", [subject.buffers for subject in subjects if subject.buffers]),
        ("subjects", [subject.name for subject in subjects]),
    ):
        for pattern in getattr(arguments, option):
            if not plan.matches([pattern], *known):
                parser.error(f"--{option} {pattern} is none of: {', '.join(dict.fromkeys(known))}")
    if any(value is not None and not value > 0 for value in (arguments.repeats, arguments.seconds)):
        parser.error("--repeats and --seconds must be above 0")
    for program in (arguments.ps_lite, arguments.ps_lite_sparse):
        if program and not os.access(program, os.X_OK):
            parser.error(f"{program} is not a program")
    if arguments.report and not arguments.report.is_file():
        parser.error(f"--report {arguments.report} is not a file")


def describe_host() -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    tuning = [f"{name}={value}" for name, value in os.environ.items() if rdma.is_tuning(name)]
    return {
        "processor": f"{model[1] if model else platform.machine()}",
        "cores": str(len(os.sched_getaffinity(0))),
        "kernel": platform.release(),
        "UCX": tools.ucx_version(),
        "load at the start": f"{os.getloadavg()[0]:.1f}",
        "settings": " ".join(tuning) or "the defaults",
    }


def list_cases(chosen: plan.Plan) -> None:
    for case, subjects in chosen:
        work = case.work
        what = f"{work.mode} of {format_size(work.size)}, {work.inflight} in flight"
        print(f"{case.name} ({case.group}): {what}\n    {' '.join(s.name for s in subjects)}")


def measure(chosen: plan.Plan, selection: plan.Selection, arguments: argparse.Namespace) -> Results:
    dense, sparse = (p and p.absolute() for p in (arguments.ps_lite, arguments.ps_lite_sparse))
    setup = Setup(arguments.build.absolute(), dense, rdma.active_device(), sparse)
    results = Results(describe_host())
    path = arguments.output / "results.json"
    on_rdma = [row for row in chosen if any("rdma" in subject.vans for subject in row[1])]
    away = [] if setup.rdma_device else on_rdma
    here = [row for row in chosen if row not in away]
    if on_rdma and (setup.rdma_device or not arguments.no_vm):
        results.host["RDMA"] = setup.rdma_device or "Soft-RoCE in an emulated VM"
    plan.execute(here, setup, selection, results, lambda: results.save(path))
    if away and arguments.no_vm:
        results.series += plan.skip(away, "no RDMA device")
    elif away:
        results.series += rdma.run_in_vm(away, setup, selection)
    results.save(path)
    return results


def report(results: Results, output: Path) -> None:
    from . import plots  # matplotlib takes very long to load in the VM, which draws nothing

    text = table.render(results, CASES)
    print(f"\n{text}", end="")
    (output / "results.md").write_text(text)
    for group, title in PLOTS.items():
        path = output / f"{group}.svg"
        if plots.draw(results, [case for case in CASES if case.group == group], title, path):
            print(f"Plot: {path}")
    print(f"Results: {output}")


def main() -> int:
    parser = make_parser()
    arguments = parser.parse_args()
    check(parser, arguments)
    selection = plan.Selection(
        arguments.cases,
        arguments.vans,
        arguments.buffers,
        arguments.subjects,
        arguments.repeats,
        arguments.seconds,
    )
    chosen = plan.choose(CASES, selection)
    if not chosen:
        parser.error("together, these filters leave nothing to run; see --list")
    if arguments.list:
        list_cases(chosen)
        return 0
    arguments.output.mkdir(parents=True, exist_ok=True)
    if arguments.report:
        results = Results.load(arguments.report)
    else:
        results = measure(chosen, selection, arguments)
    if not arguments.no_report:
        report(results, arguments.output)
    return 1 if any(series.failures for series in results.series) else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        print(
            "\nInterrupted. bench/run --report results.json shows the runs so far.", file=sys.stderr
        )
        sys.exit(130)
