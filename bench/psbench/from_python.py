"""The cases that compare pushes from Python with the writes of NIXL and Mooncake.

Each run has a network namespace of its own, with only loopback. The peers therefore use shared
memory or TCP, and not the RDMA paths for which they are tuned.
"""

from collections.abc import Mapping

from . import namespaces, packages, processes
from .model import BANDWIDTH, KIB, MIB, RATE, ROOT, Case, Sample, Setup, Subject, Target, Work
from .subjects import read_sample


def run(
    command: list[str], library: str, work: Work, seconds: float, settings: Mapping[str, str]
) -> Sample:
    program = [str(ROOT / f"bench/python/with_{library}.py"), f"--size={work.size}"]
    program += [f"--values={work.inflight}", f"--seconds={seconds}"]
    with namespaces.namespace(library) as name:
        output = processes.run(namespaces.inside(name, command + program), seconds, settings)
    return read_sample(output, work)


def pslite(van: str) -> Subject:
    def measure(_: Setup, work: Work, seconds: float) -> Sample:
        python, site = packages.install_pslite()
        job = [f"{site}/pslite/bin/pslite", "run", "-s", "1", "-w", "1", "--", python]
        return run(job, "pslite", work, seconds, {"PYTHONPATH": site, "PSLITE_VAN": van})

    return Subject(f"{van}/library", measure, (van,), "library", namespaces.lack)


def peer(library: str, van: str, **settings: str) -> Subject:
    def measure(_: Setup, work: Work, seconds: float) -> Sample:
        python, site = packages.install_peers()
        return run([python], library, work, seconds, {"PYTHONPATH": site, **settings})

    return Subject(f"{library}-{van}", measure, (van,), lack=namespaces.lack)


SHM, TCP = pslite("shm"), pslite("tcp")
NIXL = peer("nixl", "shm")
MOONCAKE = peer("mooncake", "tcp")

FROM_PYTHON = (
    Case(
        "python-4KiB",
        "python",
        Work("push", 4 * KIB, 1),
        RATE,
        (SHM, NIXL),
        (Target(SHM.name, (NIXL.name,), 1.5),),
    ),
    Case(
        "python-32x4MiB",
        "python",
        Work("push", 4 * MIB, 32),
        BANDWIDTH,
        (TCP, MOONCAKE),
        (Target(TCP.name, (MOONCAKE.name,), 2),),
    ),
)
