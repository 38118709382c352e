"""Where a job could give a wrong number, it gives an error. The servers are processes."""

import contextlib
import signal
from pathlib import Path

import numpy as np
import pytest
from processes import PATIENCE, job_settings

KEYS = range(32)
ONES = np.ones(len(KEYS), np.float32)


def resident_pages(process):
    return int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])


@pytest.mark.parametrize("stop", ["before", "amid"])
def test_a_push_that_was_given_up_never_brings_later_bytes(pslite, job, stop):
    node = job.start(1, PSLITE_VAN="shm")
    worker, values, server = node.worker(), node.empty(1 << 25), job.servers[0]
    worker.push(0, ONES).wait()
    values[:] = 1
    if stop == "before":
        server.send_signal(signal.SIGSTOP)
    pages = resident_pages(server)
    ticket = worker.push(1, values, deadline=1)
    while stop == "amid" and resident_pages(server) < pages + 1000 and not ticket.done():
        pass
    server.send_signal(signal.SIGSTOP)
    with contextlib.suppress(pslite.Error):  # on a busy machine the server may have won the race
        ticket.wait(PATIENCE)
    values[:] = 1000
    server.send_signal(signal.SIGCONT)
    stored = worker.pull(1, np.empty_like(values)).wait()
    assert stored.min() == stored.max() <= 1
    assert (values == 1000).all()


@pytest.fixture
def restarted(job):
    """A worker whose keys were all 1, and whose second server has been killed and started again."""
    worker = job.start(2).worker()
    worker.push(KEYS, ONES).wait()
    job.restart(1)
    return worker


def test_values_that_a_restarted_server_has_lost_fail_until_restored(pslite, job, restarted):
    for request in restarted.pull(KEYS, np.empty_like(ONES)), restarted.push(KEYS, ONES):
        with pytest.raises(pslite.Error, match="server 1") as failure:
            request.wait()
        assert failure.value.status == "VALUES_LOST"
    group = job.node.group()
    assert all(group.all_reduce(np.float32([3])).wait() == 3 for _ in range(2))
    restarted.restore(KEYS, ONES * 5).wait()
    assert (restarted.push_pull(KEYS, ONES).wait() == 6).all()


@pytest.mark.parametrize("server", [None, 1])
def test_an_accepted_loss_reads_as_zeros(pslite, restarted, server):
    out = np.empty_like(ONES)
    restarted.accept_loss(0)
    with pytest.raises(pslite.Error, match="server 1"):
        restarted.pull(KEYS, out).wait()
    with pytest.raises(ValueError, match="2 servers"):
        restarted.accept_loss(2)
    restarted.accept_loss(server)
    assert set(restarted.pull(KEYS, out).wait()) == {0, 1}


def test_a_server_may_accept_the_loss_itself(job, installed):
    worker = job.start(2).worker()
    worker.push(KEYS, ONES).wait()
    code = "import pslite; pslite.start().aggregate(accept_loss=True)"
    job.restart(1, command=[installed / "python", "-c", code])
    assert set(worker.pull(KEYS, np.empty_like(ONES)).wait()) == {0, 1}


def test_a_worker_and_a_server_with_different_dtypes_are_refused(pslite, job):
    node, values = job.start(1), np.float64([1.5, 3])
    worker, group = node.worker(dtype="float64"), node.group(dtype="float64")
    for call in worker.push, worker.pull, group.push_round:
        with pytest.raises(pslite.Error, match=r"(?s)(?=.*float64)(?=.*float32)"):
            call([1, 2], values).wait()
    assert node.worker().push_pull([1, 2], np.float32(values)).wait().tolist() == [1.5, 3]


def test_one_application_with_two_placements_is_refused(pslite, job):
    node = job.start(2)
    node.worker(placement="range").push(KEYS, ONES).wait()
    with pytest.raises(pslite.Error, match=r"(?s)(?=.*range)(?=.*hash)"):
        node.worker(placement="hash").pull(KEYS, np.empty_like(ONES)).wait()


def test_a_failed_round_leaves_no_length_on_its_key(pslite, script):
    settings = job_settings(2, DMLC_NUM_SERVER=1)
    other = script(
        """
        with pslite.start() as node:
            node.aggregate()
            group = node.group()
            try:
                group.push_round(1, np.ones(3, "f")).wait()
            except pslite.Error:
                print("refused")
            group.push_round(1, np.ones(4, "f")).wait()
        """,
        **settings,
        PSLITE_RANK=0,
    )
    with pslite.start(**settings | {"DMLC_ROLE": "worker", "PSLITE_RANK": 1}) as node:
        group, out = node.group(), np.empty(4, np.float32)
        with pytest.raises(pslite.Error):
            group.push_round(1, np.ones(2, np.float32)).wait()
        assert group.push_round(1, np.ones(4, np.float32), out).wait().tolist() == [2] * 4
    assert other.end() == "refused\n"
