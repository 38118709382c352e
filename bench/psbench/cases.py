"""What is measured, and against which targets. To measure something more, add a row to CASES.

A Work can name other counts of nodes, settings, arguments, or another program that takes the
options of pslite-throughput and prints its JSON; any number in that JSON can be a Metric. A Target
can compare with a subject of another case.
"""

from dataclasses import replace
from typing import Any

from .all_reduce import ALL_REDUCE
from .collectives import COLLECTIVES
from .embedding_tables import EMBEDDING_TABLES
from .from_python import FROM_PYTHON
from .model import (
    BANDWIDTH,
    KIB,
    LATENCY,
    MIB,
    RATE,
    Bound,
    Case,
    Metric,
    Target,
    Work,
    format_size,
)
from .paths import PATHS
from .publishing import PUBLISHING
from .rails import RAILS
from .resizing import RESIZING
from .scenarios import PS_LITE_SPARSE, growth, scenario
from .small import SMALL
from .snapshots import SNAPSHOTS
from .subjects import (
    BARE_FABRIC,
    MEMCPY,
    PS_LITE,
    SOCKET,
    ZEROMQ,
    pslite,
    recompiled,
    with_libfabric,
)
from .tools import IB_READ_BW, IB_SEND_LAT, IB_WRITE_BW, UCX_SHM, UCX_TCP

INFLIGHT = 40
HOST_VANS = ("shm", "tcp", "zmq")
HEAP = tuple(pslite(van) for van in HOST_VANS)
LIBRARY = tuple(pslite(van, "library") for van in HOST_VANS)
RECOMPILED = tuple(recompiled(van) for van in HOST_VANS)
PEERS = (SOCKET, ZEROMQ, UCX_SHM, UCX_TCP, PS_LITE)
RDMA_REGISTERED = pslite("rdma", "registered")

SWEEP_SIZES = (64, KIB, 16 * KIB, 256 * KIB, 4 * MIB, 32 * MIB, 256 * MIB)
SWEEP_BYTES_IN_FLIGHT = 256 * MIB


def beat_ps_lite(*, tcp: float, shm: float, zmq: float) -> tuple[Target, ...]:
    ratios = {"shm": shm, "tcp": tcp, "zmq": zmq}
    return tuple(Target(van, (PS_LITE.name,), ratio) for van, ratio in ratios.items())


def recompiled_beats_ps_lite(**ratios: float) -> tuple[Target, ...]:
    return tuple(Target(recompiled(van).name, (PS_LITE.name,), ratios[van]) for van in ratios)


def headline(name: str, work: Work, metric: Metric, *targets: Target) -> Case:
    memcpy = (MEMCPY,) if metric is BANDWIDTH else ()
    subjects = (*HEAP, *RECOMPILED, *LIBRARY, *memcpy, *PEERS)
    return Case(name, "headline", work, metric, subjects, targets, seconds=0.25, repeats=7)


def sweep(group: str, work: Work, metric: Metric) -> Case:
    name = f"{group}-{format_size(work.size).replace(' ', '')}"
    memcpy = (MEMCPY,) if metric is BANDWIDTH else ()
    subjects = (*HEAP, pslite("shm", "library"), *memcpy, *PEERS)
    return Case(name, group, work, metric, subjects, seconds=0.25, repeats=1)


def rdma(name: str, mode: str, size: int, inflight: int, metric: Metric, ratio: float) -> Case:
    work = Work(mode, size, inflight, arguments=("--handler", "discard"))
    tools = (IB_SEND_LAT,) if metric is LATENCY else (IB_WRITE_BW, IB_READ_BW)
    target = Target(RDMA_REGISTERED.name, tuple(tool.name for tool in tools), ratio)
    subjects = (RDMA_REGISTERED, pslite("rdma"), *tools)
    return Case(name, "rdma", work, metric, subjects, (target,), seconds=2, repeats=2)


def fabric(mode: str) -> Case:
    registered, heap = (with_libfabric(pslite("fabric", kind)) for kind in ("registered", "heap"))
    target = Target(registered.name, (BARE_FABRIC.name,), 0.9)
    subjects = (registered, heap, BARE_FABRIC)
    work = Work(mode, MIB, 8)
    return Case(f"fabric-{mode}-1MiB", "fabric", work, BANDWIDTH, subjects, (target,), 0.5, 5)


def bounded(name: str, work: Work, metric: Metric, limit: float, seconds: float = 0.7) -> Case:
    bounds = (Bound(metric, limit),)
    return Case(name, "promises", work, metric, SCENARIOS, seconds=seconds, bounds=bounds)


def gain(name: str, base: Case, ratio: float, **changes: Any) -> Case:
    """The work of `base` with some changes, which should make it `ratio` times as fast."""
    targets = tuple(Target(van, (van,), ratio, base.name) for van in HOST_VANS)
    return replace(base, name=name, work=replace(base.work, **changes), targets=targets)


SCENARIOS = tuple(scenario(van) for van in HOST_VANS)
HANDLER_BOUND = Work("push", 64, INFLIGHT, program="scenario-handlers")
ONE_THREAD = Case("one-thread", "promises", HANDLER_BOUND, RATE, SCENARIOS)
# Ten processes need longer than two to touch all their pages.
ONE_PAIR = Case("one-pair", "promises", Work("push", MIB, INFLIGHT), BANDWIDTH, HEAP, seconds=1.5)
JOB_TIME = Metric("job_seconds", "s for the whole job", False)
PEER_MEMORY = Metric("kib_per_peer", "KiB resident per peer", False)

PROMISES = (
    Case(
        "sparse",
        "promises",
        Work("push", 4 * 10_000_000, 1, servers=4, program="scenario-sparse"),
        Metric("seconds", "s for 10 million ids", False),
        (*SCENARIOS, PS_LITE_SPARSE),
        beat_ps_lite(tcp=1, shm=1, zmq=1),
    ),
    bounded(
        "priority",
        Work("push", 64 * MIB, 3, program="scenario-priority"),
        Metric("urgent_percent", "% of a large push's time", False),
        10,
    ),
    bounded(
        "overlap",
        Work("push", 16 * MIB, 1, program="scenario-overlap"),
        Metric("finished_percent", "% finished meanwhile", True),
        100,
    ),
    ONE_THREAD,
    gain("two-threads", ONE_THREAD, 1.7, settings={"PSLITE_THREADS": "2"}),
    ONE_PAIR,
    gain("shared-cores", ONE_PAIR, 0.7, servers=2, workers=8),
    bounded(
        "idle",
        Work("push", KIB, 1, program="scenario-footprint"),
        Metric("cpu_percent", "% of a core", False),
        1,
        seconds=1,
    ),
    Case(
        "scale",
        "promises",
        Work("push", KIB, 1, servers=16, workers=128, program="scenario-footprint"),
        JOB_TIME,
        tuple(growth(van) for van in HOST_VANS),
        seconds=0.1,
        bounds=(Bound(JOB_TIME, 10), Bound(PEER_MEMORY, 128)),
    ),
)

CASES = (
    headline(
        "round-trip",
        Work("pushpull", 64, 1),
        LATENCY,
        *beat_ps_lite(tcp=8, shm=50, zmq=1.5),
        *recompiled_beats_ps_lite(tcp=8, shm=30),
        Target("tcp", (SOCKET.name,), 1 / 1.4),
    ),
    headline(
        "push-64B",
        Work("push", 64, INFLIGHT),
        RATE,
        *beat_ps_lite(tcp=6, shm=20, zmq=2),
        *recompiled_beats_ps_lite(tcp=6, shm=6),
    ),
    *(
        headline(
            f"{mode}-64KiB",
            Work(mode, 64 * KIB, INFLIGHT),
            BANDWIDTH,
            *beat_ps_lite(tcp=2, shm=4, zmq=1.2),
        )
        for mode in ("push", "pull")
    ),
    *(
        headline(
            f"{mode}-1MiB",
            Work(mode, MIB, INFLIGHT),
            BANDWIDTH,
            *beat_ps_lite(tcp=1.3, shm=2.2, zmq=1.05),
            *(recompiled_beats_ps_lite(zmq=1) if mode == "push" else ()),
            Target("tcp", (SOCKET.name,), 0.9),
            Target("shm", (MEMCPY.name,), 0.9),
        )
        for mode in ("push", "pull")
    ),
    *PROMISES,
    *ALL_REDUCE,
    *COLLECTIVES,
    *PATHS,
    *RAILS,
    *FROM_PYTHON,
    *EMBEDDING_TABLES,
    *SNAPSHOTS,
    *PUBLISHING,
    *RESIZING,
    *SMALL,
    rdma("rdma-round-trip", "pushpull", 64, 1, LATENCY, 1 / 1.5),
    rdma("rdma-push-1MiB", "push", MIB, 8, BANDWIDTH, 0.9),
    rdma("rdma-pull-1MiB", "pull", MIB, 8, BANDWIDTH, 0.9),
    fabric("push"),
    fabric("pull"),
    *(
        sweep(
            "bandwidth", Work("push", size, min(INFLIGHT, SWEEP_BYTES_IN_FLIGHT // size)), BANDWIDTH
        )
        for size in SWEEP_SIZES
    ),
    *(sweep("latency", Work("pushpull", size, 1), LATENCY) for size in SWEEP_SIZES),
)

# The groups that are drawn against size, with their titles.
PLOTS = {
    "bandwidth": f"Pushes, up to {INFLIGHT} in flight",
    "latency": "Median push-pull, one at a time",
}
