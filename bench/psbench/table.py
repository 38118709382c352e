"""The results as Markdown tables, which read as well in a terminal."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from .model import Case, Metric, Results, Series, Subject, Target

COSTS = ("work_requests", "doorbells", "completions", "copied_bytes", "registrations")


@dataclass(frozen=True)
class Verdict:
    case: Case
    target: Target
    ratio: float | None  # None: one side was not measured

    @property
    def word(self) -> str:
        if self.ratio is None:
            return "not measured"
        return "met" if self.ratio >= self.target.ratio else "MISSED"


def speed(own: Series | None, other: Series | None, metric: Metric) -> float | None:
    """The median of each round's ratio: a noisy host changes less within a round than between."""
    ours, theirs = (series.values(metric.key) if series else [] for series in (own, other))
    if not ours or not theirs:
        return None
    if len(ours) != len(theirs):
        ours, theirs = [statistics.median(ours)], [statistics.median(theirs)]
    pairs = zip(ours, theirs, strict=True)
    return statistics.median(a / b if metric.higher_is_better else b / a for a, b in pairs)


def judge(results: Results, case: Case, target: Target) -> Verdict:
    own = results.find(case.name, target.subject)
    others = (results.find(target.reference_case or case.name, name) for name in target.references)
    speeds = (speed(own, other, case.metric) for other in others)
    return Verdict(case, target, min(filter(None, speeds), default=None))


def format_number(value: float | None) -> str:
    """At least three significant digits, and no exponent."""
    if not value:
        return "" if value is None else "0"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def layout(title: str, rows: Sequence[Sequence[str]]) -> str:
    if len(rows) < 2:
        return ""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in ruled]
    return "\n".join([f"## {title}", "", *lines, "", ""])


def cell(series: Series | None, key: str) -> str:
    if series is None:
        return ""
    spread = series.spread(key)
    words = [
        format_number(series.median(key)),
        "" if spread is None else f"({spread:.0%})",
        "FAILED" if series.failures else "",
    ]
    return " ".join(filter(None, words))


def attempted(results: Results, case: Case, subject: Subject) -> bool:
    series = results.find(case.name, subject.name)
    return bool(series and (series.samples or series.failures))


def figures(results: Results, cases: Sequence[Case], buffers: str | None, title: str) -> str:
    """One row for each case, and one column for each subject with these buffers."""
    pairs = [
        (case, subject.name)
        for case in cases
        for subject in case.subjects
        if subject.buffers == buffers and attempted(results, case, subject)
    ]
    names = list(dict.fromkeys(name for _, name in pairs))
    rows = [
        [case.name, case.metric.unit]
        + [cell(results.find(case.name, name), case.metric.key) for name in names]
        for case in {case.name: case for case, _ in pairs}.values()
    ]
    return layout(title, [["case", "unit", *names], *rows])


def costs(results: Results) -> str:
    rows = [
        [series.case, series.subject]
        + [
            " + ".join(format_number(series.median(side + key)) for side in ("", "servers."))
            for key in COSTS
        ]
        for series in results.series
        if series.median("work_requests")
    ]
    header = ["case", "subject", *(key.replace("_", " ") for key in COSTS)]
    return layout("RDMA's cost per request, worker + server", [header, *rows])


def targets(results: Results, cases: Sequence[Case]) -> str:
    verdicts = [
        judge(results, case, target)
        for case in cases
        for target in case.targets
        if results.find(case.name, target.subject)
    ]
    rows = [
        [
            verdict.case.name,
            verdict.target.subject,
            " or ".join(verdict.target.references)
            + (f" in {verdict.target.reference_case}" if verdict.target.reference_case else ""),
            "" if verdict.ratio is None else f"{verdict.ratio:.2f}x",
            f"{verdict.target.ratio:.2f}x",
            verdict.word,
        ]
        for verdict in verdicts
    ]
    return layout("Targets", [["case", "subject", "against", "speed", "target", ""], *rows])


def bounds(results: Results, cases: Sequence[Case]) -> str:
    rows = [["case", "subject", "figure", "unit", "target", ""]]
    for case in cases:
        for bound, subject in itertools.product(case.bounds, case.subjects):
            metric = bound.metric
            figure = results.median(case.name, subject.name, metric.key)
            if figure is not None:
                met = figure >= bound.limit if metric.higher_is_better else figure <= bound.limit
                limit = f"{'at least' if metric.higher_is_better else 'at most'} {bound.limit:g}"
                word = "met" if met else "MISSED"
                rows.append(
                    [case.name, subject.name, format_number(figure), metric.unit, limit, word]
                )
    return layout("Bounds", rows)


def render(results: Results, cases: Sequence[Case]) -> str:
    notes = [f"- {name}: {value}" for name, value in results.host.items()]
    notes += dict.fromkeys(
        f"- {s.subject} left out: {s.skipped}" for s in results.series if s.skipped
    )
    notes += ["- A figure is the median of its runs; in brackets, their range over that median."]
    parts = ["\n".join([*notes, "", ""])]
    for group in dict.fromkeys(case.group for case in cases):
        members = [case for case in cases if case.group == group]
        for buffers in ("heap", "library", "registered"):
            parts.append(figures(results, members, buffers, f"{group}: pslite, {buffers} buffers"))
        parts.append(figures(results, members, None, f"{group}: baselines"))
    return "".join([*parts, costs(results), targets(results, cases), bounds(results, cases)])
