"""The cases that compare each collective of the PyTorch backend with gloo's.

One run measures every collective on both backends. Its figure is the least of their speeds.
"""

from . import namespaces, packages, processes
from .all_reduce import MB, run_on_two_hosts
from .model import ROOT, Bound, Case, Metric, Sample, Setup, Subject, Work
from .subjects import read_records

NAMES = "all_reduce reduce broadcast all_gather reduce_scatter gather scatter all_to_all send"
PROGRAM = "bench/torch/collectives.py"
SLOWEST = Metric("speed", "times gloo's speed, at least", True)
LATENCY = Metric("latency.speed", "times gloo's speed: all_reduce of 4 bytes", True)


def on_one_host(_: Setup, work: Work, seconds: float) -> Sample:
    python, site = packages.install_pslite()
    settings = {"PYTHONPATH": site, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [python, str(ROOT / PROGRAM), f"--size={work.size}", f"--ranks={work.workers}"]
    return read_records(processes.run(command, seconds, settings), 1)[0]


def on_two_hosts(_: Setup, work: Work, seconds: float) -> Sample:
    return run_on_two_hosts(PROGRAM, work, seconds, None)


def case(name: str, subject: Subject, target: float) -> Case:
    speeds = (
        Metric(f"{each}.speed", f"times gloo's speed: {each}", True) for each in NAMES.split()
    )
    bounds = (*(Bound(speed, target) for speed in speeds), Bound(LATENCY, 1))
    work = Work("collectives", 100 * MB, 1, servers=2, workers=2)
    return Case(name, "collectives", work, SLOWEST, (subject,), repeats=1, bounds=bounds)


COLLECTIVES = (
    case("collectives-one-host", Subject("pslite", on_one_host, ("shm",), "heap"), 2),
    case(
        "collectives-two-hosts",
        Subject("pslite", on_two_hosts, ("tcp",), "heap", namespaces.lack),
        1,
    ),
)
