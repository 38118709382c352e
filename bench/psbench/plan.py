"""Chooses the runs, and makes them in an order that lets a noisy host favour no subject."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch

from .model import Case, MeasurementError, Results, Series, Setup, Subject
from .table import format_number


@dataclass(frozen=True)
class Selection:
    """Each list narrows the runs, unless it is empty."""

    cases: Sequence[str] = ()
    vans: Sequence[str] = ()
    buffers: Sequence[str] = ()
    subjects: Sequence[str] = ()
    repeats: int | None = None
    seconds: float | None = None

    def has(self, case: Case, subject: Subject) -> bool:
        return (
            matches(self.cases, case.name, case.group)
            and matches(self.subjects, subject.name)
            and (not subject.vans or matches(self.vans, *subject.vans))
            and (not subject.buffers or matches(self.buffers, subject.buffers))
        )


Plan = list[tuple[Case, list[Subject]]]


def matches(patterns: Sequence[str], *names: str) -> bool:
    return not patterns or any(
        fnmatch(name.lower(), pattern.lower()) for name in names for pattern in patterns
    )


def choose(cases: Sequence[Case], selection: Selection) -> Plan:
    plan = [(case, [s for s in case.subjects if selection.has(case, s)]) for case in cases]
    return [(case, subjects) for case, subjects in plan if any(s.vans for s in subjects)]


def skip(plan: Plan, reason: str) -> list[Series]:
    return [Series(case.name, s.name, skipped=reason) for case, subjects in plan for s in subjects]


def interleave(plan: Plan, repeats: int | None) -> Iterator[tuple[Case, Subject]]:
    """Every subject runs once before any runs again, and each round starts with another."""
    counts = [repeats or case.repeats for case, _ in plan]
    for turn in range(max(counts, default=0)):
        for (case, subjects), count in zip(plan, counts, strict=True):
            if turn < count:
                first = turn * len(subjects) // count
                yield from ((case, subject) for subject in subjects[first:] + subjects[:first])


def run_once(setup: Setup, case: Case, subject: Subject, seconds: float, series: Series) -> str:
    try:
        sample = subject.measure(setup, case.work, seconds)
        if case.metric.key not in sample:
            raise MeasurementError(f"it gave no {case.metric.key}: {sample}")
    except MeasurementError as error:
        series.failures.append(str(error))
        return f"FAILED: {error}"
    series.samples.append(sample)
    return f"{format_number(sample[case.metric.key])} {case.metric.unit}"


def execute(
    plan: Plan, setup: Setup, selection: Selection, results: Results, save: Callable[[], None]
) -> None:
    series = {
        (case.name, subject.name): Series(case.name, subject.name, skipped=subject.lack(setup))
        for case, subjects in plan
        for subject in subjects
    }
    results.series += series.values()
    runs = [
        (case, subject)
        for case, subject in interleave(plan, selection.repeats)
        if not series[case.name, subject.name].skipped
    ]
    began = time.monotonic()
    for number, (case, subject) in enumerate(runs, 1):
        place = f"[{number:3}/{len(runs)} {time.monotonic() - began:3.0f} s]"
        print(f"{place} {case.name:23} {subject.name:16}", end=" ", file=sys.stderr, flush=True)
        seconds = selection.seconds or case.seconds
        outcome = run_once(setup, case, subject, seconds, series[case.name, subject.name])
        print(outcome, file=sys.stderr)
        save()
