"""The cases that compare publishing and fetching a model with plain requests of as many bytes."""

from .model import MIB, Bound, Case, Metric, Work
from .scenarios import scenario

OF_PLAIN = Metric("of_plain", "of a plain request's speed", True)


def case(name: str, mode: str) -> Case:
    work = Work(mode, 256 * MIB, 64, program="scenario-publish")
    subjects = (scenario("shm"), scenario("tcp"))
    return Case(name, "publishing", work, OF_PLAIN, subjects, bounds=(Bound(OF_PLAIN, 0.8),))


PUBLISHING = (case("publish", "push"), case("fetch", "pull"))
