"""The cases that compare all-reduce with gloo between two hosts.

The hosts are network namespaces, joined by a veth pair. One run measures both libraries in turn.
"""

import contextlib
import functools
import os
import shutil
from collections.abc import Iterator

from . import processes
from .model import ROOT, Bound, Case, Metric, Sample, Setup, Subject, Work
from .subjects import read_records

INTERFACE = "eth0"
ADDRESSES = ("198.18.0.1", "198.18.0.2")  # from the range that is reserved for benchmarks
INSTALL_SECONDS = 3600
MB = 1_000_000

SPEED = Metric("speed", "times gloo's speed", True)
TENSORS_SENT = Metric("pslite.tensors_sent", "tensors that a host sends", False)


@functools.cache
def install_package() -> list[str]:
    """Returns the Python that has PyTorch, and the folder with pslite's package."""
    return processes.run([str(ROOT / "bench/torch/install")], INSTALL_SECONDS).splitlines()


@contextlib.contextmanager
def two_hosts(rate: str | None) -> Iterator[list[str]]:
    """Yields the names of the namespaces. Each may send at `rate`, in the form that tc takes."""

    def run(command: str) -> None:
        processes.run(command.split(), 0)

    names = [f"pslite-bench-{os.getpid()}-{host}" for host in "ab"]
    with contextlib.ExitStack() as stack:
        for name in names:
            run(f"ip netns add {name}")
            stack.callback(run, f"ip netns delete {name}")
        run(f"ip -n {names[0]} link add {INTERFACE} type veth peer {INTERFACE} netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            run(f"ip -n {name} address add {address}/24 dev {INTERFACE}")
            for interface in ("lo", INTERFACE):
                run(f"ip -n {name} link set {interface} up")
            if rate:
                limit = f"tbf rate {rate} burst 256kb latency 50ms"
                run(f"tc -n {name} qdisc add dev {INTERFACE} root {limit}")
        yield names


def between_hosts(rate: str | None) -> Subject:
    def measure(_: Setup, work: Work, seconds: float) -> Sample:
        python, site = install_package()
        settings = {"PYTHONPATH": site, "GLOO_SOCKET_IFNAME": INTERFACE, "OMP_NUM_THREADS": "1"}
        program = [python, str(ROOT / "bench/torch/between_hosts.py"), f"--size={work.size}"]
        program += [f"--master={ADDRESSES[0]}:29500", f"--interface={INTERFACE}"]
        program += [f"--ranks={work.workers // 2}", f"--seconds={seconds}"]
        with two_hosts(rate) as names, contextlib.ExitStack() as stack:
            commands = [
                ["ip", "netns", "exec", name, *program, f"--host={host}"]
                for host, name in enumerate(names)
            ]
            hosts = [stack.enter_context(processes.started(each, settings)) for each in commands]
            return read_records("".join(host.finish(seconds) for host in hosts), 1)[0]

    def lack(_: Setup) -> str | None:
        can_make_hosts = os.geteuid() == 0 and shutil.which("ip") and shutil.which("tc")
        return None if can_make_hosts else "network namespaces need root and iproute2"

    return Subject("pslite", measure, ("tcp",), "heap", lack)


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
