"""A scheduler that dies, and is started again at the same address."""

from faults.cases import case
from faults.job import KIB, SHORT_TIMEOUT
from faults.process import PACE, ROLES, assert_fails, assert_ok

PATIENT = {"PSLITE_REJOIN_TIMEOUT": 600}


def kill_scheduler(job):
    job.scheduler.kill()
    for node in job.nodes():
        node.await_log("has gone")


def restart_scheduler(job, incarnation=1):
    job.scheduler = job.launch("scheduler")
    assert job.scheduler.await_start()["incarnation"] == incarnation


@case(
    "The scheduler is killed and restarted",
    "Pushes, pulls and group calls continue, for guests too. Barriers, new commands and "
    "`pslite_finish` wait, and then succeed. No node counts as lost.",
)
def test_restarted_scheduler(job):
    job.start(2, 2, **PATIENT)
    job.start_traffic(largest=64 * KIB)
    job.open_groups()
    guest = job.connect()
    first, second = job.workers
    job.servers[1].tell("finish")
    kill_scheduler(job)
    job.assert_groups_work()
    assert_ok(guest.push(job.servers[0]))
    first.tell("barrier", ROLES["worker"])
    second.tell("command", ROLES["server"], 0)
    second.tell("barrier", ROLES["worker"])
    restart_scheduler(job)
    assert_ok(second.expect("command"))
    for worker in job.workers:
        assert_ok(worker.expect("barrier"))

    first.tell("barrier", ROLES["worker"])
    job.scheduler.kill()
    restart_scheduler(job, incarnation=2)
    assert not first.reported("barrier")[1:]
    assert_ok(second.ask("barrier", ROLES["worker"]))
    assert_ok(first.expect("barrier"))
    job.assert_groups_work()
    assert_ok(guest.push(job.servers[0]))
    assert job.connect().rank > guest.rank
    assert not job.servers[0].reported("guest gone")
    job.await_traffic()
    assert not any(node.reported("lost") for node in [*job.nodes(), guest])
    job.finish(but=[job.servers[1]])
    assert_ok(job.servers[1].expect("finish"))


@case(
    "A worker dies while the scheduler is down",
    "Its servers learn of the loss from their links. The new scheduler reports the loss to every "
    "node, and admits a replacement, even one that was started first.",
    once=True,
)
def test_loss_while_the_scheduler_is_down(job):
    job.start(1, 2, **PATIENT)
    waiter, victim = job.workers
    guest = job.connect()
    waiter.tell("barrier", ROLES["worker"])
    kill_scheduler(job)
    victim.kill()
    guest.kill()
    job.servers[0].hear("lost", victim)
    job.servers[0].expect("guest gone", rank=guest.rank)
    replacement = job.workers[1] = job.launch("worker")
    restart_scheduler(job)
    assert replacement.await_start()["incarnation"] == 1
    waiter.hear("lost", victim)
    assert_ok(replacement.ask("barrier", ROLES["worker"]))
    assert_ok(waiter.expect("barrier"))
    job.exchange_and_finish()


@case(
    "A server is replaced after the scheduler has been restarted",
    "The new server gets the job's secret, so the workers and the guests reach it.",
    once=True,
)
def test_replacement_after_restart(job):
    job.start(**PATIENT)
    guest = job.connect()
    job.scheduler.kill()
    restart_scheduler(job)
    victim = job.servers[0]
    victim.kill()
    job.await_loss(victim)
    replacement = job.replace(victim)
    guest.hear("replaced", victim)
    assert_ok(guest.push(replacement))
    job.exchange_and_finish()


@case(
    "The scheduler is not restarted within `PSLITE_REJOIN_TIMEOUT`",
    "The scheduler counts as lost, and the calls that were waiting fail with `PEER_LOST`.",
    once=True,
)
def test_no_restart(job):
    job.start(1, 2, PSLITE_REJOIN_TIMEOUT=PACE)
    job.workers[0].tell("barrier", ROLES["worker"])
    killed = job.scheduler.kill()
    failed = assert_fails(job.workers[0].expect("barrier"), "PEER_LOST", "not restarted within")
    assert failed["time"] - killed > PACE
    job.await_loss(job.scheduler)
    job.finish(lost=job.scheduler)


@case(
    "The scheduler freezes for longer than `PSLITE_PEER_TIMEOUT`, and is then restarted",
    "The nodes wait for it as if it had been killed.",
    once=True,
)
def test_silent_scheduler(job):
    job.start(1, 2, **PATIENT, **SHORT_TIMEOUT)
    job.scheduler.freeze()
    for worker in job.workers:
        worker.tell("barrier", ROLES["worker"])
    for node in job.nodes(but=[job.scheduler]):
        node.await_log("is silent")
    job.scheduler.kill()
    restart_scheduler(job)
    for worker in job.workers:
        assert_ok(worker.expect("barrier"))
    job.exchange_and_finish()


@case(
    "The scheduler of another job starts at the address",
    "The waiting nodes count their scheduler as lost at once. The new job starts, and takes none "
    "of them.",
    once=True,
)
def test_scheduler_of_another_job(job):
    job.start(**PATIENT)
    kill_scheduler(job)
    old = job.nodes()
    job.configure(PSLITE_JOB_ID="the-next-job")
    scheduler = job.launch("scheduler")
    for node in old:
        node.hear("lost", job.scheduler)
    assert_fails(job.workers[0].ask("barrier", ROLES["worker"]), "PEER_LOST", "the-next-job")
    job.gather([scheduler, job.launch("server"), job.launch("worker")])
    job.exchange_and_finish()


@case(
    "A scheduler that runs inside worker 0 is killed",
    "It cannot return, so the other nodes count it as lost at once.",
    once=True,
)
def test_embedded_scheduler_is_not_awaited(job):
    job.configure(2, 2, PSLITE_EMBED_SCHEDULER=1, **PATIENT)
    first, second = (job.launch("joint", PSLITE_RANK=rank) for rank in range(2))
    for node in (first, second):
        node.await_start()
    first.kill()
    assert_fails(second.ask("barrier", ROLES["worker"]), "PEER_LOST", "the scheduler at ")
