"""Jobs with PSLITE_REPLICAS=2 that lose servers under load. load.py says what the workers check."""

import os
import random

import pytest

from faults import checker
from faults.cases import FULL, case
from faults.job import SHORT_TIMEOUT
from faults.load import PUSHES, REPLICAS, Load
from faults.network import Network
from faults.process import wait_until

MAIN_VANS = ("shm", "tcp")
SEED = int(os.environ.get("PSLITE_TEST_SEED") or random.randrange(1 << 30))
# The sum over both vans. The long freezes get a fiftieth. Without FULL, the other two cases run on
# one van each, and so apply about half of that number.
FAULTS = int(os.environ.get("PSLITE_TEST_FAULTS") or (1000 if FULL else 40))


@case(
    "With replicas, a server is killed, and later another",
    "No request fails, and each push is applied once. The job makes new replicas after the first "
    "loss, and so survives the second. It can finish without an error.",
    once=not FULL,
)
def test_two_kills(job):
    load = Load(job, 3, **REPLICAS).start()
    for server in load.servers[:2]:
        load.kill(server)
        shards = load.settle()
    assert (shards["unreplicated"], shards["lost"]) == (192, 0)
    load.finish()


@pytest.mark.full
@case(
    "With replicas, a server freezes for longer than `PSLITE_PEER_TIMEOUT`",
    "Requests wait until that timeout, and then go to the replicas. If the server wakes up, it "
    "changes no value, and exits with an error.",
    vans=MAIN_VANS,
)
def test_frozen_server(job):
    load = Load(job, 3, **REPLICAS, **SHORT_TIMEOUT).start()
    load.freeze_until_lost(load.servers[1])
    load.finish()


@pytest.mark.full
@case(
    "With replicas, a server's host is cut off from the network",
    "The job goes on as if the server had frozen.",
    vans=("tcp",),
)
def test_server_cut_off(job):
    near, far = Network(job, 2).hosts
    load = Load(job, 3, prefix=near.prefix, **REPLICAS, **SHORT_TIMEOUT)
    victim = load.serve(prefix=far.prefix, PSLITE_RANK=0)
    load.start()
    load.servers.remove(victim)
    far.unplug()
    load.settle()
    far.plug()
    load.expect_to_fail(victim)
    load.finish()


@case(
    "Both servers that hold a shard are killed at once",
    "Requests for the lost shards fail with `PEER_LOST`, and the message says which shards were "
    "lost. `pslite status` counts them.",
    once=True,
)
def test_both_copies_lost(job):
    load = Load(job, 3, 1, **REPLICAS).start(PUSHES)
    for server in load.servers[:2]:
        server.freeze()
    for server in load.servers[:2]:
        server.kill()
    message = load.workers[0].expect("violation")["message"]
    assert "PEER_LOST" in message and "shard" in message, message
    wait_until(lambda: load.status()["lost_shards"], "the status counts the lost shards")
    load.abandon()


@case(
    "With replicas, random servers join, are drained, are killed and freeze briefly, and the "
    "scheduler is restarted, also during moves",
    "No push, round or call on a table fails, is lost or is applied twice.",
    vans=MAIN_VANS if FULL else ("shm",),
)
def test_random_faults(job):
    checker.run(job, "everything", FAULTS * 49 // 200, SEED)


@case(
    "With replicas, the workers' links also break at random",
    "No push or pull fails, is lost or is applied twice.",
    vans=MAIN_VANS if FULL else ("tcp",),
)
def test_random_faults_and_cuts(job):
    checker.run(job, "cuts", FAULTS * 49 // 200, SEED)


@pytest.mark.full
@case(
    "With replicas, random servers freeze until they are lost, also during moves",
    "No push, round or call on a table fails, is lost or is applied twice.",
    vans=MAIN_VANS,
)
def test_random_freezes(job):
    checker.run(job, "freezes", FAULTS // 100, SEED)
