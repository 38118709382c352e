"""Servers that join and leave a job under load. load.py says what the workers check."""

import signal

import pytest

from faults.cases import FULL, case
from faults.load import EVERYTHING, PUSHES, REPLICAS, Load
from faults.process import wait_until

MAIN_VANS = ("shm", "tcp")


def assert_even(shards):
    counts = [server["shards"] for server in shards["servers"]]
    assert max(counts) - min(counts) <= 1, shards


def assert_ended_by_sigterm(server):
    wait_until(server.has_exited, f"{server} has exited")
    server.destroy()
    assert server.process.returncode == -signal.SIGTERM
    server.killed = True


@case(
    "A server joins, one is drained, and one gets SIGTERM",
    "The shards are spread evenly after each step. No request fails or is applied twice, and "
    "rounds and all-reduces go on. The servers that leave exit with status 0.",
    once=not FULL,
)
def test_join_and_drain(job):
    load = Load(job, 2).start(EVERYTHING)
    first, second = load.servers
    joiner = load.join()
    assert_even(load.settle())
    assert joiner.rank == 2
    assert "Server 0 has" in load.drain(first).stdout
    assert_even(load.settle())
    load.terminate(second)
    assert load.settle()["epoch"] >= 3
    load.finish()


@pytest.mark.full
@case(
    "Every server is restarted in turn, with SIGTERM",
    "Each new server takes the vacant rank. Nothing is lost, even without replicas.",
    vans=MAIN_VANS,
)
def test_rolling_restart(job):
    load = Load(job, 3, 3, PSLITE_THREADS=2).start(EVERYTHING)
    for old in list(load.servers):
        load.terminate(old)
        old.await_exit()
        new = load.serve()
        assert_even(load.settle())
        assert new.rank == old.rank
    load.finish()


@case(
    "The last server is asked to drain",
    "`pslite drain` fails and says why, and the server goes on. After SIGTERM, `pslite serve` says "
    "why, and ends at once.",
    once=True,
)
def test_last_server(job):
    load = Load(job, 1, 1).start(PUSHES)
    for rank in (0, 7):
        result = load.command("drain", rank)
        assert result.returncode == 1 and f"server {rank}" in result.stderr
    load.await_progress()
    (server,) = load.servers
    server.signal(signal.SIGTERM)
    assert_ended_by_sigterm(server)
    assert "ending without a drain" in server.log
    load.abandon()


def begin_stuck_drain(load):
    """Drains server 0 while server 1 is frozen, so that the move stays under way."""
    giver, receiver = load.servers[:2]
    receiver.freeze()
    load.terminate(giver)
    load.await_move()
    return giver, receiver


@case(
    "A server freezes briefly during a move",
    "The move waits for the server, and `pslite status` shows it. Nothing fails.",
    once=True,
)
def test_status_of_a_move(job):
    load = Load(job, 2, 1).start(PUSHES)
    _, receiver = begin_stuck_drain(load)
    status, table = load.status(), load.command("status").stdout
    assert [(m["from"], m["to"], m["makes_replicas"]) for m in status["moves"]] == [(0, 1, False)]
    assert (status["epoch"], status["shards"], status["replicas"]) == (0, 128, 1)
    assert "shards from server 0 to server 1" in table and "draining" in table
    assert load.command("drain", "--timeout", 0.1, 0).returncode == 3
    receiver.thaw()
    load.settle()
    servers = [(n["state"], n["shards"]) for n in load.status()["nodes"] if n["role"] == "server"]
    assert servers == [("vacant", 0), ("serving", 128)]
    load.finish()


@pytest.mark.full
@case(
    "A joining server dies before it has its shards",
    "The old owners keep the shards. Nothing fails, even without replicas.",
    vans=MAIN_VANS,
)
def test_receiver_dies(job):
    load = Load(job, 1).start()
    (giver,) = load.servers
    giver.freeze()
    joiner = load.join()
    load.await_move()
    load.kill(joiner)
    load.await_vacancy(joiner)
    giver.thaw()
    assert load.settle()["epoch"] == 0
    load.join()
    load.finish()


@pytest.mark.full
@case(
    "With replicas, a draining server or the server that takes its shards is killed",
    "The replicas take over. Nothing is lost, and a drain whose server lives completes.",
    vans=MAIN_VANS,
)
def test_either_end_dies(job):
    load = Load(job, 4, **REPLICAS).start()
    giver, receiver = begin_stuck_drain(load)
    giver.await_log("draining")
    giver.signal(signal.SIGTERM)
    assert_ended_by_sigterm(giver)
    receiver.thaw()
    load.join()
    load.settle()
    load.kill(begin_stuck_drain(load)[1])
    load.finish()


@pytest.mark.full
@case(
    "The scheduler is killed during a move, and restarted",
    "The drain completes under the new scheduler. Nothing is lost, even without replicas.",
    vans=MAIN_VANS,
)
def test_scheduler_dies_during_a_move(job):
    load = Load(job, 3).start(EVERYTHING)
    _, receiver = begin_stuck_drain(load)
    load.restart_scheduler()
    receiver.thaw()
    assert_even(load.settle())
    load.finish()
