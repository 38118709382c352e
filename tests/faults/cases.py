"""Declares the cases: each is a test for each van, and a row of the table "what happens when"."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import pytest

from faults.job import Job

VANS = (os.environ.get("PSLITE_TEST_VANS") or "shm,tcp,zmq").split(",")
FULL = os.environ.get("PSLITE_TEST_FULL") == "1"

# Between network namespaces there is no shared memory, and Soft-RoCE doesn't know of them.
# The fabric van is left out because its mock cannot cross namespaces, and because a real provider
# has a listener of its own, on one address only.
OVER_IP = ("tcp", "zmq")
WITH_SOCKETS = ("shm", "tcp", "zmq")


@dataclass(frozen=True)
class Case:
    when: str
    then: str
    body: Callable[[Job], None]

    def run(self, van):
        with Job(van) as job:
            self.body(job)

    def row(self):
        return f"| {self.when} | {self.then} |"


def case(when, then, vans=None, once=False):
    """The test runs on those of `vans` that were asked for, or with `once` on the first of them."""

    def declare(body):
        chosen = [van for van in VANS if vans is None or van in vans]

        @pytest.mark.parametrize("van", chosen[:1] if once else chosen)
        def test(request, runs, van):
            runs[request.node].result()

        test.case = Case(when, then, body)
        return test

    return declare
