"""Nodes that take the rank of a lost one."""

import time

from faults.cases import case
from faults.job import KIB, LATENESS, MIB, SHORT_TIMEOUT
from faults.process import PACE, ROLES, assert_fails, assert_ok

PATIENT = {"PSLITE_REJOIN_TIMEOUT": 600}


@case(
    "A new server starts in place of a lost one",
    "The new server takes the rank of the lost one, at the same address or at another. "
    "`pslite_get_peer` reports an `incarnation` above 0 for it. The other nodes are told, traffic "
    "resumes, and the job can finish without an error.",
)
def test_replaced_server(job):
    job.configure(2, 2)
    address = {"PSLITE_PORT": job.free_port()}
    nodes = [job.launch(role) for role in ("scheduler", "server", "worker", "worker")]
    job.gather([*nodes, job.launch("server", PSLITE_RANK=1, **address)])
    job.start_traffic()
    for settings in (address, {"DMLC_NODE_HOST": "127.0.0.9"}):
        victim = job.servers[1]
        victim.kill()
        job.await_loss(victim)
        replacement = job.replace(victim, **settings)
        job.await_traffic()
        job.assert_van(job.van)
    assert job.workers[0].peer(replacement)["host"] == "127.0.0.9"
    assert job.workers[0].peer(replacement)["incarnation"] == 2
    job.finish()


@case(
    "A new worker starts in place of a lost one",
    "The new worker takes the rank of the lost one, in the same way as a new server does. A "
    "barrier waits for the new worker for up to `PSLITE_REJOIN_TIMEOUT`.",
)
def test_replaced_worker(job):
    job.start(1, 2, **PATIENT)
    job.start_traffic()
    victim, waiter = job.workers[1], job.workers[0]
    waiter.tell("barrier", ROLES["worker"])
    victim.kill()
    waiter.hear("lost", victim)
    replacement = job.replace(victim)
    assert not waiter.reported("barrier")
    assert_ok(replacement.ask("barrier", ROLES["worker"]))
    assert_ok(waiter.expect("barrier"))
    replacement.ask("traffic", *job.traffic)
    job.await_traffic()
    job.finish()


@case(
    "No replacement joins within `PSLITE_REJOIN_TIMEOUT`",
    "A barrier that was waiting for the replacement fails with `PEER_LOST`.",
    once=True,
)
def test_no_replacement(job):
    job.start(1, 2, PSLITE_REJOIN_TIMEOUT=2 * PACE)
    killed = job.workers[1].kill()
    failed = assert_fails(job.workers[0].ask("barrier", ROLES["worker"]), "PEER_LOST", "worker 1")
    assert 1.9 * PACE < failed["time"] - killed < 4 * PACE + LATENESS
    job.finish(lost=job.workers[1])


@case(
    "A server is replaced while requests to it are in flight",
    "Those requests fail, and each one has a fate. None of them reaches the replacement, even if "
    "the replacement has the same address.",
)
def test_nothing_reaches_the_replacement(job):
    job.start(PSLITE_PORT=job.free_port(), **PATIENT)
    victim, worker = job.servers[0], job.workers[0]
    assert_ok(worker.push(victim))  # until it knows of a handler, a worker sends nothing
    victim.freeze()
    worker.send(victim, size=256 * KIB, count=100)
    # The worker sleeps through the change, and wakes with requests still queued for that address.
    worker.freeze()
    victim.kill()
    job.scheduler.hear("lost", victim)
    replacement = job.launch("server")
    job.scheduler.hear("replaced", victim)
    worker.thaw()
    replacement.await_start()
    job.servers[0] = replacement
    failed = assert_fails(worker.ask("wait"), None, "server 0 at ")
    assert failed["handled"] == 0
    assert failed["unknown"] > 0
    assert failed["not_handled"] > 50
    worker.hear("replaced", victim)
    assert_ok(worker.push(replacement))
    assert replacement.handled() == 1
    job.finish()


@case(
    "A frozen worker wakes up after it has been replaced",
    "The old worker's requests fail, and no server handles them.",
)
def test_predecessor_wakes(job):
    job.start(**PATIENT, **SHORT_TIMEOUT)
    server, victim = job.servers[0], job.workers[0]
    victim.freeze()
    job.await_loss(victim)
    replacement = job.replace(victim)
    victim.tell("send", 0, MIB, 0, 4, 0)
    victim.thaw()
    victim.expect("send")
    victim.ask("wait")
    assert_fails(victim.push(server), None)
    assert_fails(victim.ask("finish"), "PEER_LOST")
    time.sleep(0.2)
    assert_ok(replacement.push(server))
    assert server.handled() == 1
    job.finish()
