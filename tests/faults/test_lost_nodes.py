"""Nodes that die, freeze or are only slow."""

import time

from faults.cases import case
from faults.job import AMPLE_TIMEOUT, BRIEF_SILENCE, LATENESS, MIB, PEER_TIMEOUT, SHORT_TIMEOUT
from faults.process import NEVER_ANSWER, PACE, ROLES, assert_fails, assert_ok
from faults.stalls import Deadline

KILL_NOTICE = 2 * PACE
SILENCE_NOTICE = PEER_TIMEOUT + LATENESS
JOINT = ROLES["server"] | ROLES["worker"]


def lose_server(job, strike, notice):
    job.start_traffic()
    victim, worker, waiter = job.servers[1], job.workers[0], job.servers[0]
    worker.send(victim, size=MIB, command=NEVER_ANSWER)
    victim.await_handled(1)
    waiter.tell("barrier", ROLES["server"])
    deadline = Deadline(strike(victim), notice)
    failed = assert_fails(worker.ask("wait"), "PEER_LOST", "server 1 at ")
    assert failed["unknown"] == 1
    assert failed["time"] <= deadline
    assert_fails(waiter.expect("barrier"), "PEER_LOST", "server 1 at ")
    job.await_loss(victim, deadline)
    assert assert_fails(worker.push(victim), "PEER_LOST", "server 1 at ").get("unknown", 0) == 0
    assert_fails(worker.ask("command", ROLES["server"], 1), "PEER_LOST", "server 1 at ")
    job.await_traffic(but=[victim])
    assert worker.progress(waiter)["lost"] == worker.progress(waiter)["broken"] == 0
    return victim


def lose_worker(job, strike, notice):
    job.start_traffic()
    victim, survivor = job.workers[1], job.workers[0]
    victim.send(job.servers[0], size=4 * MIB, command=1, count=20)
    survivor.tell("barrier", ROLES["worker"])
    deadline = Deadline(strike(victim), notice)
    assert_fails(survivor.expect("barrier"), "PEER_LOST", "worker 1 at ")
    job.await_loss(victim, deadline)
    job.await_traffic(but=[victim])
    job.finish(lost=victim)
    return victim


def lose_scheduler(job, strike, notice):
    job.start_traffic()
    server, worker = job.servers[0], job.workers[0]
    worker.tell("barrier", JOINT)
    deadline = Deadline(strike(job.scheduler), notice)
    assert_fails(worker.expect("barrier"), "PEER_LOST", "scheduler")
    job.await_loss(job.scheduler, deadline)
    assert_fails(worker.ask("command", ROLES["server"], 0), "PEER_LOST", "scheduler")
    server.tell("finish")
    assert_fails(job.workers[1].ask("finish"), "PEER_LOST", "scheduler")
    time.sleep(0.5)
    worker.await_traffic(server)
    assert worker.progress(server)["lost"] == worker.progress(server)["broken"] == 0
    assert not server.reported("finish")
    assert_fails(worker.ask("finish"), "PEER_LOST", "scheduler")
    assert_fails(server.expect("finish"), "PEER_LOST", "scheduler")


def kill(node):
    return node.kill()


def freeze(node):
    return node.freeze()


@case(
    "A server is killed",
    "Every node knows within 2 s. The requests, commands, barriers and calls of `pslite_finish` "
    'that need that server fail with `PEER_LOST`. Their message names the server, as in "server 1 '
    'at ...". Traffic to the other servers continues.',
)
def test_killed_server(job):
    job.start(2, 2)
    job.finish(lost=lose_server(job, kill, KILL_NOTICE))


@case(
    "A worker is killed",
    "Every node knows within 2 s. Barriers that need that worker fail. The servers continue to "
    "serve the other workers.",
)
def test_killed_worker(job):
    job.start(1, 2)
    lose_worker(job, kill, KILL_NOTICE)


@case(
    "The scheduler is killed",
    "Pushes and pulls continue. Barriers, commands and `pslite_finish` fail with `PEER_LOST`. A "
    "server that is in `pslite_finish` serves until its workers have gone.",
)
def test_killed_scheduler(job):
    job.start(1, 2)
    lose_scheduler(job, kill, KILL_NOTICE)


@case(
    "A server freezes",
    "Within `PSLITE_PEER_TIMEOUT`, the job reacts as if the server had been killed. If the server "
    "wakes up later, it stays out of the job, and its own calls fail.",
)
def test_frozen_server(job):
    job.start(2, 2, **SHORT_TIMEOUT)
    victim = lose_server(job, freeze, SILENCE_NOTICE)
    victim.thaw()
    assert_fails(victim.ask("finish"), "PEER_LOST")
    assert_fails(job.workers[0].push(victim), "PEER_LOST")
    job.finish(lost=victim)


@case(
    "A worker freezes",
    "Within `PSLITE_PEER_TIMEOUT`, the job reacts as if the worker had been killed.",
)
def test_frozen_worker(job):
    job.start(1, 2, **SHORT_TIMEOUT)
    victim = lose_worker(job, freeze, SILENCE_NOTICE)
    victim.thaw()
    assert_fails(victim.ask("finish"), "PEER_LOST")


@case(
    "The scheduler freezes",
    "Within `PSLITE_PEER_TIMEOUT`, the job reacts as if the scheduler had been killed.",
)
def test_frozen_scheduler(job):
    job.start(1, 2, **SHORT_TIMEOUT)
    lose_scheduler(job, freeze, SILENCE_NOTICE)
    job.scheduler.thaw()
    assert_fails(job.scheduler.ask("finish"), "PEER_LOST")


@case(
    "A node freezes for much less than `PSLITE_PEER_TIMEOUT`",
    "The node's peers wait for it, and nothing fails.",
)
def test_brief_freeze(job):
    job.start(1, 1, **AMPLE_TIMEOUT)
    job.start_traffic()
    for node in job.nodes():
        node.freeze()
        time.sleep(BRIEF_SILENCE)
        node.thaw()
        job.assert_undisturbed()
    job.finish()


@case(
    "After the scheduler is lost, other nodes die or freeze",
    "Their peers detect the loss over the data links, as quickly as with a scheduler. A server "
    "that is in `pslite_finish` does not wait for a dead worker.",
)
def test_losses_after_the_schedulers(job):
    job.start(3, 2, **SHORT_TIMEOUT)
    job.start_traffic()
    job.scheduler.kill()
    job.await_loss(job.scheduler)
    worker = job.workers[0]
    for victim, strike, notice in (
        (job.servers[1], kill, KILL_NOTICE),
        (job.servers[2], freeze, SILENCE_NOTICE),
    ):
        worker.send(victim, command=NEVER_ANSWER)
        deadline = Deadline(strike(victim), notice)
        failed = assert_fails(worker.ask("wait"), None, f"{victim} at ")
        assert strike is freeze or "has sent nothing" not in failed["message"]
        assert worker.hear("lost", victim) <= deadline
        victim.kill()
    job.await_traffic()
    job.servers[0].tell("finish")
    worker.kill()
    job.workers[1].freeze()
    assert_fails(job.servers[0].expect("finish"), "PEER_LOST")
    job.workers[1].kill()


@case(
    "A handler runs for longer than `PSLITE_PEER_TIMEOUT`",
    "Requests wait for the handler. No node counts as lost, whether or not the scheduler is alive.",
)
def test_slow_handler(job):
    job.start(1, 2, **SHORT_TIMEOUT)
    server = job.servers[0]
    for scheduler_lives in (True, False):
        job.workers[0].send(server, command=int(1200 * PEER_TIMEOUT))
        assert_ok(job.workers[1].push(server, size=MIB, count=20))
        assert_ok(job.workers[0].ask("wait"))
        if scheduler_lives:
            job.scheduler.kill()
            job.await_loss(job.scheduler)
    assert all(len(node.reported("lost")) == 1 for node in job.nodes())
    job.finish(lost=job.scheduler)


@case(
    "A server is slower than its workers",
    "The workers are slowed down to the server's pace. Memory use stays bounded on both sides. No "
    "node counts as lost because its link is full.",
)
def test_slow_server(job):
    # ZeroMQ allocates each body, and the sanitizer would keep 256 MiB of freed ones.
    job.start(1, 1, ASAN_OPTIONS="quarantine_size_mb=4", **SHORT_TIMEOUT)
    server, worker = job.servers[0], job.workers[0]
    assert_ok(worker.push(server, size=4 * MIB, count=4))
    before = {node: node.resident_bytes() for node in (server, worker)}
    assert_ok(worker.send(server, size=4 * MIB, command=50, count=2000))
    time.sleep(1.2 * PEER_TIMEOUT)
    for node, resident in before.items():
        assert node.resident_bytes() - resident < 48 * MIB
        assert not node.reported("lost")
    assert 5 < server.handled() < 2000
    assert_ok(worker.ask("leave"))
    job.finish(lost=worker)


@case(
    "A request's deadline passes while its server is frozen",
    "The request fails with `TIMED_OUT`, and the caller may use its buffers again. The worker "
    "resets the link. The link works again when the server wakes up.",
)
def test_deadline_at_frozen_server(job):
    job.start()
    job.start_traffic()
    server, worker = job.servers[0], job.workers[0]
    server.freeze()
    sent = worker.send(server, size=MIB, count=8, deadline=0.2)
    failed = assert_fails(worker.ask("wait"), "TIMED_OUT", "server 0")
    assert failed["time"] - sent["time"] < 5 * PACE + LATENESS
    server.thaw()
    job.await_traffic()
    job.assert_van(job.van)
    assert server.handled() <= failed["unknown"]
    job.finish()


@case(
    "Workers run for a long time after a server has called `pslite_finish`",
    "The server continues to serve them. No timeout applies.",
)
def test_finishing_server_has_no_deadline(job):
    job.start(1, 1, PSLITE_START_TIMEOUT=PEER_TIMEOUT + LATENESS, **SHORT_TIMEOUT)
    waiting = [job.scheduler, job.servers[0]]
    for node in waiting:
        node.tell("finish")
    time.sleep(PEER_TIMEOUT + LATENESS + 0.5)
    assert_ok(job.workers[0].push(job.servers[0]))
    job.finish(but=waiting)
    for node in waiting:
        assert_ok(node.expect("finish"))


@case(
    "Worker 0 departs, which ends the embedded scheduler, and another worker is then killed",
    "The servers report the loss of the killed worker, and their `pslite_finish` fails. A worker "
    "that departs does not count as lost.",
)
def test_death_after_the_scheduler_has_departed(job):
    job.configure(1, 4, PSLITE_EMBED_SCHEDULER=1)
    server = job.launch("server")
    workers = [job.launch("worker", PSLITE_RANK=rank) for rank in range(4)]
    for node in (server, *workers):
        node.await_start()
    *healthy, victim = workers
    for worker in healthy:
        assert_ok(worker.push(server))
        assert_ok(worker.ask("depart"))
        worker.await_exit()
    assert_ok(victim.push(server))
    victim.kill()
    assert_fails(server.ask("finish"), "PEER_LOST", "worker 3")
    assert [event["rank"] for event in server.reported("lost")] == [3]


@case(
    "Joint nodes depart one after another, starting with worker 0",
    "No node counts as lost.",
)
def test_joint_nodes_depart(job):
    job.configure(3, 3, PSLITE_EMBED_SCHEDULER=1)
    nodes = [job.launch("joint", PSLITE_RANK=rank) for rank in range(3)]
    for node in nodes:
        node.await_start()
    for node in nodes[:2]:
        assert_ok(node.ask("depart"))
    time.sleep(4)
    assert_ok(nodes[2].ask("depart"))
    assert not any(node.reported("lost") or "lost" in node.log for node in nodes)
