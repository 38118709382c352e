"""The nouns of the benchmark: a case is work that several subjects do, each giving samples."""

import json
import math
import os
import statistics
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILDS = Path(os.environ.get("BUILD_ROOT") or ROOT / "build")
KIB = 1 << 10
MIB = 1 << 20

# One run's figures by name, as in the JSON of pslite-throughput.
Sample = dict[str, float]


class MeasurementError(Exception):
    """A run failed, or gave no verified figure."""


@dataclass(frozen=True)
class Metric:
    key: str
    unit: str
    higher_is_better: bool


BANDWIDTH = Metric("gbps", "Gbps", True)
RATE = Metric("ops_per_s", "requests/s", True)
LATENCY = Metric("p50_us", "us", False)


@dataclass(frozen=True)
class Work:
    mode: str
    size: int
    inflight: int
    servers: int = 1
    workers: int = 1
    # For pslite's subjects only.
    program: str = "pslite-throughput"
    arguments: tuple[str, ...] = ()
    settings: Mapping[str, str] = field(default_factory=dict)

    def options(self, seconds: float) -> list[str]:
        values = {"mode": self.mode, "size": self.size, "inflight": self.inflight}
        words = [word for name, value in values.items() for word in (f"--{name}", str(value))]
        return [*words, "--seconds", f"{seconds:g}", "--json"]

    def at_rate(self, requests_per_second: float) -> Sample:
        """The figures that follow from a rate. A push-pull moves its value both ways."""
        bits = 8 * self.size * (2 if self.mode == "pushpull" else 1)
        return {"ops_per_s": requests_per_second, "gbps": requests_per_second * bits / 1e9}


@dataclass(frozen=True)
class Setup:
    """Where the programs are."""

    build: Path
    ps_lite: Path | None = None
    rdma_device: str | None = None
    ps_lite_sparse: Path | None = None

    def program(self, name: str) -> str:
        return str(self.build / "bin" / name)


@dataclass(frozen=True)
class Subject:
    """Something that can do a case's work: pslite on one van, or a baseline."""

    name: str
    measure: Callable[[Setup, Work, float], Sample]
    vans: tuple[str, ...] = ()  # the vans that it is, or is a baseline for; none: all
    buffers: str | None = None  # None for a baseline
    lack: Callable[[Setup], str | None] = lambda _: None  # why it can't run here


@dataclass(frozen=True)
class Target:
    """`subject` should be `ratio` times as fast as the best of `references`."""

    subject: str
    references: tuple[str, ...]
    ratio: float
    reference_case: str | None = None  # where the references are measured, if not in this case


@dataclass(frozen=True)
class Bound:
    """Every subject's `metric` should be at least as good as `limit`."""

    metric: Metric
    limit: float


@dataclass(frozen=True)
class Case:
    name: str
    group: str
    work: Work
    metric: Metric
    subjects: tuple[Subject, ...]
    targets: tuple[Target, ...] = ()
    seconds: float = 0.7
    repeats: int = 3
    bounds: tuple[Bound, ...] = ()


@dataclass
class Series:
    """What one subject gave in one case."""

    case: str
    subject: str
    samples: list[Sample] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    skipped: str | None = None

    def values(self, key: str) -> list[float]:
        return [sample[key] for sample in self.samples if key in sample]

    def median(self, key: str) -> float | None:
        values = self.values(key)
        return statistics.median(values) if values else None

    def spread(self, key: str) -> float | None:
        """The range of the samples, as a fraction of their median."""
        values, median = self.values(key), self.median(key)
        return (max(values) - min(values)) / median if median and len(values) > 1 else None


@dataclass
class Results:
    host: dict[str, str]
    series: list[Series] = field(default_factory=list)

    def find(self, case: str, subject: str) -> Series | None:
        return next((s for s in self.series if (s.case, s.subject) == (case, subject)), None)

    def median(self, case: str, subject: str, key: str) -> float | None:
        series = self.find(case, subject)
        return series.median(key) if series else None

    def save(self, path: Path) -> None:
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(self), indent=1) + "\n")
        os.replace(partial, path)

    @staticmethod
    def load(path: Path) -> "Results":
        document = json.loads(path.read_text())
        return Results(document["host"], [Series(**series) for series in document["series"]])


def format_size(size: float) -> str:
    power = min(int(math.log2(size)) // 10, 3)
    return f"{size / 1024**power:g} {('B', 'KiB', 'MiB', 'GiB')[power]}"
