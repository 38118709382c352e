"""Collectives among joint nodes, of which one is killed or frozen."""

import time

from faults.cases import case
from faults.job import LATENESS
from faults.process import ALL_REDUCE, BROADCAST, PACE, ROLES, assert_fails, assert_ok

TIMEOUT = 4 * PACE


def start_members(job):
    job.configure(3, 3)
    job.scheduler = job.launch("scheduler")
    members = [job.launch("joint") for _ in range(3)]
    for node in (job.scheduler, *members):
        node.await_start()
    return sorted(members, key=lambda node: node.rank)


def open_and_meet(members, name, timeout=0):
    for member in members:
        assert_ok(member.ask("communicator", name, timeout * 1000))
        member.tell("meet")
    for member in members:
        assert_ok(member.expect("meet"))


def repeat(members, kind):
    for member in members:
        member.tell("repeat", kind)
    for member in members:
        assert_ok(member.expect("repeating"))


@case(
    "A member of a communicator is killed during a large collective",
    "The collective fails for the other members without a timeout, and the message names that "
    "member. A replacement can't join the old communicator. One with a new name works.",
    vans=("shm", "tcp"),
)
def test_member_dies_during_a_collective(job):
    members = start_members(job)
    open_and_meet(members, 0)
    for name, kind in enumerate((ALL_REDUCE, BROADCAST)):
        repeat(members, kind)
        *survivors, victim = members
        victim.kill()
        for member in survivors:
            assert_fails(member.expect("repeat"), None, "rank 2")
            member.expect("lost", role=ROLES["worker"], rank=2)
        members[2] = replacement = job.launch("joint")
        replacement.await_start()
        for member in survivors:
            for role in ("server", "worker"):
                member.expect("replaced", role=ROLES[role], rank=2)
        assert_ok(replacement.ask("communicator", name, 0))
        assert_fails(replacement.ask("meet"), "REJECTED", "new name")
        assert_fails(survivors[0].ask("message", 2), "PEER_LOST", "rank 2 is gone")
        open_and_meet(members, name + 1)


@case(
    "A member of a communicator is frozen during a large collective",
    "The collective times out for the other members, and the message names that member. If it "
    "wakes up, its own collective fails too.",
    vans=("shm", "tcp"),
)
def test_member_freezes_during_a_collective(job):
    members = start_members(job)
    open_and_meet(members, 0, TIMEOUT)
    repeat(members, ALL_REDUCE)
    *survivors, victim = members
    frozen = victim.freeze()
    for member in survivors:
        failure = assert_fails(member.expect("repeat"), "TIMED_OUT", "because rank 2 (worker 2 at")
        assert failure["time"] <= frozen + TIMEOUT + LATENESS
    time.sleep(max(0, frozen + TIMEOUT + 0.1 - time.monotonic()))  # past its own deadline
    victim.thaw()
    failure = assert_fails(victim.expect("repeat"), None)
    assert failure["status"] != "TIMED_OUT" or "because rank 2 (" in failure["message"]
    open_and_meet(members, 1)
