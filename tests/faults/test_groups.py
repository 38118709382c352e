"""All-reduces, broadcasts and rounds among nodes that fail."""

from faults.cases import OVER_IP, case
from faults.job import SHORT_TIMEOUT
from faults.network import Network
from faults.process import ALL_REDUCE, BROADCAST, ROUND, assert_fails, assert_ok, wait_until

KINDS = (ALL_REDUCE, BROADCAST, ROUND)


def restart_server_under(job, worker, kind):
    """The worker's call fails with the server, and no other worker has come to that call."""
    worker.begin(kind)
    victim = job.servers[0]
    victim.kill()
    assert_fails(worker.ask("end"), "PEER_LOST", "server 0")
    job.await_loss(victim)
    job.replace(victim)


@case(
    "A server is restarted while only some of the workers have begun a call on their group",
    "That call fails for every worker, including a worker that begins the call later. The calls "
    "after it work.",
)
def test_server_restarts_between_calls(job):
    job.start(1, 2)
    job.open_groups()
    early, late = job.workers
    for kind in KINDS:
        restart_server_under(job, early, kind)
        late.begin(kind)
        assert_fails(late.ask("end"), "PEER_LOST", "server 0")
        job.assert_groups_work()
    job.finish()


@case(
    "A worker finishes while a server is being replaced",
    "The new server learns that the worker has finished, and fails the calls that would wait for "
    "that worker.",
    once=True,
)
def test_worker_finishes_before_a_replacement(job):
    job.start(1, 2, PSLITE_REJOIN_TIMEOUT=600)
    job.open_groups()
    victim, (done, other) = job.servers[0], job.workers
    victim.kill()
    job.await_loss(victim)
    done.tell("finish")
    job.workers.remove(done)
    job.replace(victim)
    other.begin(ALL_REDUCE)
    assert_fails(other.ask("end"), "REJECTED", "worker 0 has called pslite_finish")
    job.finish()
    assert_ok(done.expect("finish"))


@case(
    "A worker is killed while the other workers are in a call on their group",
    "The call fails for all of those workers. After a replacement has joined, newly opened groups "
    "work.",
)
def test_worker_dies_during_a_call(job):
    job.start(2, 3)
    for kind in (ALL_REDUCE, ROUND):
        job.open_groups()
        *survivors, victim = job.workers
        for worker in survivors:
            worker.begin(kind, 500_000)
        victim.kill()
        for worker in survivors:
            assert_fails(worker.ask("end"), "PEER_LOST", "worker 2")
        job.await_loss(victim)
        job.replace(victim)
        job.meet_workers()
    job.open_groups()
    job.assert_groups_work()
    job.finish()


@case(
    "One worker permanently loses its link to a server, but both still reach the scheduler",
    "The worker informs the server through the scheduler. The group calls of every worker fail "
    "within `PSLITE_PEER_TIMEOUT` plus a few seconds. Their messages name the worker that lost its "
    "link.",
    vans=OVER_IP,
)
def test_one_worker_loses_the_server(job):
    network = Network(job, 4)
    network.start(network.hosts[1:2], network.hosts[2:], **SHORT_TIMEOUT)
    job.open_groups()
    job.assert_groups_work()
    cut_off, other = job.workers
    cut_off.freeze()  # so that the server sees the link end, and no new one can be made
    job.servers[0].ask("cut", job.port)
    network.hosts[2].ip(f"route add unreachable {network.hosts[1].address}")
    cut_off.thaw()
    wait_until(lambda: other.push(job.servers[0])["status"] == "OK", "the other link is back")
    for kind in KINDS:
        for worker in job.workers:
            worker.begin(kind)
        assert_fails(cut_off.ask("end"), None, "server 0")
        assert_fails(other.ask("end"), "PEER_LOST", "worker 0")
    assert_ok(other.push(job.servers[0]))


@case(
    "A worker departs with `pslite_finish_within`, and its last messages to a server are lost",
    "The scheduler tells the server that the worker has departed. The server fails the calls that "
    "wait for that worker.",
    vans=("tcp",),
)
def test_worker_departs_unheard(job):
    network = Network(job, 3)
    network.start(network.hosts[1:2], network.hosts[1:])
    job.open_groups()
    other, done = job.workers
    other.begin(ALL_REDUCE)
    network.hosts[2].cut_from(network.hosts[1])
    assert_ok(done.ask("depart"))
    assert_fails(other.ask("end"), "REJECTED", "worker 1 has called pslite_finish")
    job.finish(but=[done])
