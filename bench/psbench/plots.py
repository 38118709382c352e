"""Draws a group of cases against the size of a value, as SVG."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter

from .model import Case, Results, Subject, format_size

# A van and its baselines share a colour.
COLOURS = {"shm": "#0072b2", "tcp": "#009e73", "zmq": "#d55e00", "rdma": "#cc79a7"}


def line_style(subject: Subject) -> str:
    if subject.buffers:
        return "o-" if subject.buffers == "heap" else "s-."
    return "x:" if subject.name.startswith("ucx") else ".--"


def label(subject: Subject) -> str:
    if not subject.buffers:
        return subject.name
    return f"pslite {subject.vans[0]}, {subject.buffers} buffers"


def draw(results: Results, cases: Sequence[Case], title: str, path: Path) -> bool:
    """Returns False, and writes nothing, if none of the cases was measured."""
    metric = cases[0].metric
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    for subject in cases[0].subjects:
        medians = {c.work.size: results.median(c.name, subject.name, metric.key) for c in cases}
        points = {size: median for size, median in medians.items() if median}
        if points:
            axes.loglog(
                list(points),
                list(points.values()),
                line_style(subject),
                color=COLOURS[subject.vans[0]] if subject.vans else "black",
                linewidth=2 if subject.buffers else 1,
                markersize=4,
                label=label(subject),
            )
    if not axes.lines:
        return False
    sizes = [case.work.size for case in cases]
    axes.set_xticks(sizes, [format_size(size) for size in sizes])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    better = "higher" if metric.higher_is_better else "lower"
    axes.set(title=title, xlabel="size of a value", ylabel=f"{metric.unit} ({better} is better)")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False, handlelength=3)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "pslite"}):
        figure.savefig(path, metadata={"Date": None})
    return True
