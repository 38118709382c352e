"""The cases of several rails: two hosts as network namespaces, joined by cables of limited rate."""

import contextlib
from collections.abc import Iterator, Sequence

from . import namespaces, processes
from .model import BANDWIDTH, MIB, Case, Sample, Setup, Subject, Target, Work
from .subjects import read_sample

# In Mbit/s. Four such rails leave time to spare on two cores.
FAST = 1000


@contextlib.contextmanager
def two_hosts(rates: Sequence[int]) -> Iterator[tuple[str, str]]:
    """On rail N, the first host has the address 10.78.N.1 and the second has 10.78.N.2."""
    with namespaces.namespace("server") as first, namespaces.namespace("worker") as second:
        for number, rate in enumerate(rates):
            rail = f"rail{number}"
            namespaces.run(f"ip -n {first} link add {rail} type veth peer {rail} netns {second}")
            # A smaller burst would make the kernel cut each 64 KiB segment up, and fill the cores.
            limit = f"tbf rate {rate}mbit burst 128kb limit 8mb"
            for end, host in enumerate((first, second), 1):
                namespaces.run(f"ip -n {host} address add 10.78.{number}.{end}/24 dev {rail}")
                namespaces.run(f"ip -n {host} link set {rail} up")
                namespaces.run(f"tc -n {host} qdisc add dev {rail} root {limit}")
        yield first, second


def over(name: str, *rates: int) -> Subject:
    def measure(setup: Setup, work: Work, seconds: float) -> Sample:
        job = {
            **work.settings,
            "DMLC_NUM_SERVER": "1",
            "DMLC_NUM_WORKER": "1",
            "DMLC_PS_ROOT_URI": "10.78.0.1",
            "DMLC_PS_ROOT_PORT": "9000",
            "DMLC_INTERFACE": ",".join(f"rail{number}" for number in range(len(rates))),
            "PSLITE_VAN": "tcp",
        }
        command = [setup.program(work.program), *work.options(seconds)]
        with two_hosts(rates) as (first, second), contextlib.ExitStack() as stack:
            nodes = [
                stack.enter_context(
                    processes.started(namespaces.inside(host, command), job | {"DMLC_ROLE": role})
                )
                for role, host in (("scheduler", first), ("server", first), ("worker", second))
            ]
            return read_sample(nodes[-1].finish(seconds), work, "tcp")

    return Subject(name, measure, ("tcp",), "heap", namespaces.lack)


# The slow rail is listed first, so that it also begins with the heads.
SUBJECTS = (
    over("1-rail", FAST),
    over("2-rails", FAST, FAST),
    over("4-rails", FAST, FAST, FAST, FAST),
    over("rails-1:4", FAST // 4, FAST),
    over("rails-1:20", FAST // 20, FAST),
)
TARGETS = tuple(
    Target(subject.name, ("1-rail",), ratio)
    for subject, ratio in zip(SUBJECTS[1:], (1.8, 3.4, 1, 1), strict=True)
)

RAILS = tuple(
    Case(f"rails-{mode}", "rails", Work(mode, 8 * MIB, 1), BANDWIDTH, SUBJECTS, TARGETS)
    for mode in ("push", "pull")
)
