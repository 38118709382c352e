"""Servers that come and go, and replicas."""

import signal
import time
from pathlib import Path

import numpy as np
import pytest
from processes import PATIENCE

SERVER = f"""
import signal, sys, pslite
sys.path.insert(0, {str(Path(__file__).parent)!r})
from shard_handler import LatestValues

with pslite.start(PSLITE_JOIN=sys.argv[1] == "join") as node:
    signal.signal(signal.SIGTERM, lambda *_: node.drain())
    LatestValues().serve(node)
"""
KEYS = np.arange(500)


@pytest.fixture
def start(job, installed):
    """Starts a job of servers with a handler in Python. It returns a function that adds one."""

    def start_job(count, **settings):
        command = [installed / "python", "-c", SERVER]
        job.start(count, command=[*command, "start"], **settings)
        return lambda rank: job.serve(rank, command=[*command, "join"])

    return start_job


def await_owners(pslite, job, ranks):
    deadline = time.monotonic() + PATIENCE
    while True:
        status = pslite.status(**job.settings)
        owners = [server.rank for server in status.servers if server.shards]
        if owners == ranks and not status.moves and not status.unreplicated_shards:
            return status
        assert time.monotonic() < deadline, status
        time.sleep(0.02)


def assert_holds(worker, values):
    assert worker.pull(KEYS, np.empty_like(values)).wait().tolist() == values.tolist()


def test_the_state_of_a_handler_moves(pslite, job, start):
    join = start(1)
    worker, values = job.node.worker(), KEYS.astype(np.float32)
    worker.push(KEYS, values).wait()
    with pytest.raises(pslite.Error) as refusal:
        job.node.drain(0)
    assert refusal.value.status == "REFUSED"
    for rank in (1, 2):
        join(rank)
        await_owners(pslite, job, list(range(rank + 1)))
    assert_holds(worker, values)
    assert job.node.count(pslite.Role.SERVER) == 3
    with pytest.raises(pslite.Error) as rejection:
        worker.pull([1000]).wait()
    assert len(rejection.value.fates) == 3

    job.node.drain(0)
    job.servers[1].send_signal(signal.SIGTERM)
    assert [job.servers[rank].wait(PATIENCE) for rank in (0, 1)] == [0, 0]
    status = await_owners(pslite, job, [2])
    assert [server.state for server in status.servers] == ["vacant", "vacant", "serving"]
    assert status.epoch >= 4 and status.servers[2].shards == status.shards == 64
    assert_holds(worker, values)
    job.node.finish()


def test_the_state_of_a_handler_survives_two_kills(pslite, job, start):
    start(3, PSLITE_REPLICAS=2)
    worker, values = job.node.worker(), KEYS.astype(np.float32)
    worker.push(KEYS, values).wait()
    job.servers[0].kill()
    assert await_owners(pslite, job, [1, 2]).replicas == 2
    job.servers[1].kill()
    assert_holds(worker, values)
    job.node.finish()
