"""The cases that compare requests of 64 bytes with UCX's tagged messages.

ucx_perftest does nothing with the bytes that arrive, so pslite's server discards them too. pslite
still answers each push, while tag_bw sends in one direction only.
"""

from .model import LATENCY, RATE, Case, Metric, Target, Work
from .subjects import pslite
from .tools import UCX_SHM, UCX_TCP

UCX = {"shm": UCX_SHM, "tcp": UCX_TCP}


def case(name: str, mode: str, inflight: int, metric: Metric, **ratios: float) -> Case:
    work = Work(mode, 64, inflight, arguments=("--handler", "discard"))
    ours = {van: pslite(van, "library") for van in UCX}
    targets = tuple(Target(ours[van].name, (UCX[van].name,), ratios[van]) for van in ratios)
    return Case(name, "ucx", work, metric, (*ours.values(), *UCX.values()), targets, repeats=5)


SMALL = (
    case("ucx-round-trip", "pushpull", 1, LATENCY, shm=0.8),
    case("ucx-push-64B", "push", 40, RATE, shm=0.6, tcp=7),
)
