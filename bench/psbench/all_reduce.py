"""The cases that compare all-reduce with gloo between two hosts.

The hosts are network namespaces, joined by a veth pair. One run measures both libraries in turn.
"""

import contextlib
from collections.abc import Iterator

from . import namespaces, packages, processes
from .model import ROOT, Bound, Case, Metric, Sample, Setup, Subject, Work
from .subjects import read_records

INTERFACE = "eth0"
ADDRESSES = ("198.18.0.1", "198.18.0.2")  # from the range that is reserved for benchmarks
MB = 1_000_000

SPEED = Metric("speed", "times gloo's speed", True)
TENSORS_SENT = Metric("pslite.tensors_sent", "tensors that a host sends", False)


@contextlib.contextmanager
def two_hosts(rate: str | None) -> Iterator[list[str]]:
    """Yields the names of the namespaces. Each may send at `rate`, in the form that tc takes."""
    run = namespaces.run
    with namespaces.namespace("a") as first, namespaces.namespace("b") as second:
        names = [first, second]
        run(f"ip -n {names[0]} link add {INTERFACE} type veth peer {INTERFACE} netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            run(f"ip -n {name} address add {address}/24 dev {INTERFACE}")
            run(f"ip -n {name} link set {INTERFACE} up")
            if rate:
                limit = f"tbf rate {rate} burst 256kb latency 50ms"
                run(f"tc -n {name} qdisc add dev {INTERFACE} root {limit}")
        yield names


def run_on_two_hosts(
    script: str, work: Work, seconds: float, rate: str | None, *arguments: str
) -> Sample:
    """Starts a script that uses PyTorch once on each host, with half of the work's ranks."""
    python, site = packages.install_pslite()
    settings = {"PYTHONPATH": site, "GLOO_SOCKET_IFNAME": INTERFACE, "OMP_NUM_THREADS": "1"}
    program = [python, str(ROOT / script), f"--size={work.size}", *arguments]
    program += [f"--master={ADDRESSES[0]}:29500", f"--ranks={work.workers // 2}"]
    with two_hosts(rate) as names, contextlib.ExitStack() as stack:
        commands = [
            namespaces.inside(name, [*program, f"--host={host}"]) for host, name in enumerate(names)
        ]
        hosts = [stack.enter_context(processes.started(each, settings)) for each in commands]
        return read_records("".join(host.finish(seconds) for host in hosts), 1)[0]


def between_hosts(rate: str | None) -> Subject:
    def measure(_: Setup, work: Work, seconds: float) -> Sample:
        arguments = f"--interface={INTERFACE}", f"--seconds={seconds}"
        return run_on_two_hosts("bench/torch/between_hosts.py", work, seconds, rate, *arguments)

    return Subject("pslite", measure, ("tcp",), "heap", namespaces.lack)


def case(ranks: int, megabytes: int, rate: str | None, *bounds: Bound) -> Case:
    name = f"{ranks}x2-{megabytes}MB" + (f"-{rate}" if rate else "")
    work = Work("all-reduce", megabytes * MB, 1, servers=2 * ranks, workers=2 * ranks)
    return Case(name, "all-reduce", work, SPEED, (between_hosts(rate),), bounds=bounds)


ALL_REDUCE = (
    case(4, 25, "2gbit", Bound(SPEED, 1.5), Bound(TENSORS_SENT, 1.1)),
    case(1, 25, "2gbit", Bound(Metric("pslite.ms", "ms; the link needs 105", False), 110)),
    case(1, 100, None, Bound(SPEED, 1.5)),
    case(1, 1, None, Bound(SPEED, 2)),
)
