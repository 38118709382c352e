"""Guests, whose fate is no failure of the job."""

from faults.cases import WITH_SOCKETS, case
from faults.job import MIB, SHORT_TIMEOUT
from faults.process import PACE, assert_fails, assert_ok, wait_until
from faults.stalls import Deadline


def assert_forgotten(job, guest):
    for server in job.servers:
        assert server.expect("guest gone", rank=guest.rank)["lost"]
        assert server.ask("guests")["count"] == 0


@case(
    "A guest is killed while it pushes",
    "The servers' handlers are told that the guest is lost. No node counts as lost, and no node "
    "logs a warning.",
)
def test_killed_guest(job):
    job.start(2, 1)
    job.start_traffic()
    guest = job.connect()
    assert_ok(guest.push(job.servers[1]))
    guest.send(job.servers[0], size=MIB, command=5, count=100)
    guest.kill()
    assert_forgotten(job, guest)
    job.assert_undisturbed()
    assert not any("guest" in node.log for node in job.nodes())
    job.finish()


@case(
    "A guest freezes",
    "Within `PSLITE_PEER_TIMEOUT`, the job reacts as if the guest had been killed. If the guest "
    "wakes up later, its requests fail.",
    once=True,
)
def test_frozen_guest(job):
    job.start(**SHORT_TIMEOUT)
    job.start_traffic()
    guest = job.connect()
    guest.send(job.servers[0], size=MIB, command=5, count=20)
    guest.freeze()
    assert_forgotten(job, guest)
    job.assert_undisturbed()
    guest.thaw()
    guest.ask("wait")
    assert_fails(guest.push(job.servers[0]), None)
    job.finish()


@case(
    "A guest is frozen when the job finishes",
    "The job does not wait for the guest. When the guest wakes up, its requests fail.",
    once=True,
)
def test_frozen_guest_at_the_end(job):
    job.start()
    guest = job.connect()
    assert_ok(guest.push(job.servers[0], size=MIB))
    deadline = Deadline(guest.freeze(), 4 * PACE)  # the scheduler would wait 5 s for a goodbye
    job.finish()
    assert job.scheduler.reported("finish")[0]["time"] <= deadline
    guest.thaw()
    assert_fails(guest.push(job.servers[0]), None)
    assert_ok(guest.ask("finish"))


@case(
    "A guest's data link breaks",
    "The guest makes a new link, and keeps its rank.",
    WITH_SOCKETS,
    once=True,
)
def test_broken_link_of_guest(job):
    job.start()
    (server,), guest = job.servers, job.connect()
    assert_ok(guest.push(server))
    assert guest.ask("cut", job.port)["count"]
    wait_until(lambda: guest.push(server)["status"] == "OK", "the guest has a link again")
    assert_ok(guest.ask("finish"))
    assert not server.expect("guest gone", rank=guest.rank)["lost"]
    job.finish()


@case(
    "The scheduler is killed while a job has guests",
    "The guests continue to push and pull. A server learns from its links that a guest has died. "
    "A guest's requests fail when their server ends.",
    once=True,
)
def test_guests_without_scheduler(job):
    job.start()
    (server,), guest, victim = job.servers, job.connect(), job.connect()
    job.scheduler.kill()
    guest.hear("lost", job.scheduler)
    assert_ok(guest.push(server))
    victim.kill()
    assert server.expect("guest gone", rank=victim.rank)["lost"]
    job.finish(lost=job.scheduler)
    guest.hear("lost", server)
    assert_fails(guest.push(server), "PEER_LOST", "server 0")
