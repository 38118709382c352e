"""Lost and replaced peers, the fates of failed requests, and the server of a key."""

import gc
import os
import pickle
import queue
import signal
import threading
import weakref

import numpy as np
import pytest
from processes import PATIENCE, job_settings

KEYS = range(32)
ONES = np.ones(len(KEYS), np.float32)


class Changes(queue.Queue):
    """A callback that records its arguments."""

    def __call__(self, *change):
        self.put(change)

    def next(self):
        return self.get(timeout=PATIENCE)


# Changes of peers


def test_every_callback_hears_of_a_loss_and_of_the_replacement(pslite, job):
    node, first, second, of_worker = job.start(2), Changes(), Changes(), Changes()
    node.watch_peers(first)
    node.watch_peers(second)
    node.worker(server_changed=of_worker)
    job.restart(1)
    for state in "lost", "alive":
        role, *rest = first.next()
        assert role is pslite.Role.SERVER and rest == [1, state]
        assert second.next() == (role, 1, state)
        assert of_worker.next() == (1, state)


def test_a_callback_restores_the_keys_of_a_replaced_server(job):
    restored = threading.Event()

    def restore(rank, state):
        if state == "alive":
            keys = np.flatnonzero(worker.server_of(KEYS) == rank)
            worker.restore(keys, ONES[keys] * 5).wait()
            restored.set()

    worker = job.start(2).worker(server_changed=restore)
    worker.push(KEYS, ONES).wait()
    job.restart(1)
    assert restored.wait(PATIENCE)
    assert worker.pull(KEYS).wait().tolist() == np.where(worker.server_of(KEYS), 5, 1).tolist()


def test_a_callbacks_exception_is_logged_and_later_changes_still_come(job, caplog):
    node, changes = job.start(1), Changes()

    def finish(role, rank, state):
        node.finish()

    node.watch_peers(finish)
    node.watch_peers(changes)
    job.restart(0)
    assert [changes.next()[2] for _ in range(2)] == ["lost", "alive"]
    assert caplog.messages == ["the `peer_changed` callback failed"] * 2
    assert caplog.records[0].exc_info[1].status == "DEADLOCK"


def test_a_callback_may_leave_and_is_freed_with_the_node(pslite, job):
    node, has_left = job.start(1), threading.Event()

    def leave(*change):
        node.leave()
        has_left.set()

    alive = weakref.ref(leave)
    node.watch_peers(leave)
    node.worker(server_changed=leave)
    del leave
    gc.collect()
    job.servers[0].kill()
    assert has_left.wait(PATIENCE)
    node.finish()
    gc.collect()
    assert alive() is None
    with pytest.raises(pslite.Error, match="has finished"):
        node.watch_peers(print)


def test_a_callback_must_be_a_function(start_job):
    (node,) = start_job()
    with pytest.raises(TypeError, match="`peer_changed`"):
        node.watch_peers(None)
    with pytest.raises(TypeError, match="`server_changed`"):
        node.worker(server_changed=1)
    with pytest.raises(TypeError, match="`worker_changed`"):
        node.serve(print, worker_changed=1)


@pytest.fixture
def server_and_worker(script):
    """Starts a server and a worker from code. Returns them, and a way to start another worker."""

    def start(server_code, worker_code):
        settings = job_settings(
            1, PSLITE_RANK=0, PSLITE_JOB_ID="test", PSLITE_REJOIN_TIMEOUT=PATIENCE
        )
        settings["PSLITE_EMBED_SCHEDULER"] = 0
        script("pslite.start()", **settings | {"DMLC_ROLE": "scheduler"})
        server = script(server_code, **settings | {"DMLC_ROLE": "server"})

        def start_worker(code):
            return script(code, **settings | {"DMLC_ROLE": "worker"})

        return server, start_worker(worker_code), start_worker

    return start


def test_a_server_hears_of_its_workers_while_it_finishes_at_exit(server_and_worker):
    push = "pslite.start().worker().push(1, np.ones(1, 'f')).wait(); print('pushed')"
    server, worker, start_worker = server_and_worker(
        """
        def report(rank, state):
            time.sleep(0.2)
            print("worker", rank, "is", state)

        pslite.start().serve(lambda request: request.reply(), worker_changed=report)
        """,
        f"{push}; sys.stdin.read()",
    )
    worker.expect("pushed")
    worker.kill()
    server.expect("worker 0 is lost")
    start_worker(push).end()
    assert server.end().endswith("worker 0 is alive\nworker 0 is finished\n")


def test_a_blocked_handler_can_wait_for_the_news_of_a_lost_worker(server_and_worker):
    server, worker, _ = server_and_worker(
        """
        node, has_changed, has_returned = pslite.start(), threading.Event(), threading.Event()

        def handle(request):
            print("blocking")
            has_changed.wait()
            has_returned.set()

        node.serve(handle, worker_changed=lambda rank, state: has_changed.set())
        has_returned.wait()
        node.leave()
        print("released")
        """,
        "pslite.start().worker().pull(1).wait()",
    )
    server.expect("blocking")
    worker.kill()
    server.expect("released")


# Fates


def fates_of(pslite, wait):
    with pytest.raises(pslite.Error) as failure:
        wait()
    return failure.value.fates


def test_a_failed_push_tells_its_fate_at_each_server(pslite, job):
    node = job.start(3, PSLITE_VAN="tcp")
    worker = node.worker()
    worker.push(KEYS, ONES).wait()
    keys = np.flatnonzero(worker.server_of(KEYS) != 0)
    job.servers[2].send_signal(signal.SIGSTOP)
    os.waitpid(job.servers[2].pid, os.WUNTRACED)  # returns once all of its threads have stopped
    ticket = worker.push(keys, ONES[keys])
    worker.pull(np.flatnonzero(worker.server_of(KEYS) == 1)).wait()  # so server 1 has answered
    job.servers[2].kill()
    assert fates_of(pslite, ticket.wait) == ("not_handled", "handled", "unknown")

    worker.push(np.flatnonzero(worker.server_of(KEYS) == 2)[0], ONES[:1])
    assert fates_of(pslite, worker.wait_all) == ("not_handled",) * 3
    node.leave()
    assert fates_of(pslite, ticket.wait) == ("not_handled", "handled", "unknown")


def test_a_rejected_request_was_handled_and_other_errors_have_no_fates(pslite, start_job):
    (node,) = start_job()
    node.serve(lambda request: request.reject("no"))
    assert fates_of(pslite, node.group(1).push_round(1, ONES, deadline=0.01).wait) is None
    node.worker().pull(1)
    with pytest.raises(pslite.Error) as failure:
        node.finish()
    assert pickle.loads(pickle.dumps(failure.value)).fates == ("handled",)
    assert fates_of(pslite, node.worker) is None


# The server of a key


@pytest.mark.parametrize(
    ("placement", "servers_of_edges"),
    [("hash", None), ("range", [0, 0, 0, 1, 2]), ("range32", [0, 1, 2, 2, 2])],
)
def test_server_of_names_the_server_that_receives_the_key(start_job, placement, servers_of_edges):
    nodes, received = start_job(3), {}
    for rank, node in enumerate(nodes):

        def handle(request, rank=rank):
            received.update(dict.fromkeys(request.keys.tolist(), rank))
            request.reply()

        node.serve(handle)
    edges = [0, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
    keys = [*edges, *range(1, 50)]
    worker = nodes[0].worker(placement=placement)
    worker.push(keys, np.ones(len(keys), np.float32)).wait()
    expected = [received[key] for key in keys]
    assert set(expected) == {0, 1, 2}
    assert servers_of_edges in (None, expected[:5])
    assert worker.server_of(keys).tolist() == expected
    assert nodes[0].group(placement=placement).server_of(keys).tolist() == expected
    for key in 2**64 - 1, np.int8(7):
        assert type(worker.server_of(key)) is int and worker.server_of(key) == received[int(key)]
    assert worker.server_of([]).size == 0
    with pytest.raises(ValueError, match="whole numbers"):
        worker.server_of(-1)
