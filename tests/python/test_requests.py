"""Pushes, pulls and handlers."""

import array
import ctypes
import gc
import queue
import re
import threading
import weakref

import numpy as np
import pytest
from processes import PATIENCE, ROOT


def floats(*numbers):
    return np.array(numbers, np.float32)


def store(table):
    """A handler that keeps views of the pushed values."""

    def handle(request):
        if request.is_push:
            lengths = request.lengths
            cuts = request.keys.size if lengths is None else np.cumsum(lengths[:-1], dtype=int)
            table.update(zip(request.keys.tolist(), np.split(request.values, cuts), strict=True))
        if request.is_pull:
            parts = [table[key] for key in request.keys.tolist()]
            request.reply(np.concatenate(parts), lengths=map(len, parts))
        else:
            request.reply()

    return handle


class OnlyDLPack:
    def __init__(self, given):
        self.__dlpack__, self.__dlpack_device__ = given.__dlpack__, given.__dlpack_device__


@pytest.fixture
def worker(start_job):
    (node,) = start_job()
    node.serve(store({}))
    return node.worker()


@pytest.fixture
def held(start_job):
    """A node, its worker, and a queue of the requests that its handler leaves unanswered."""
    (node,) = start_job()
    requests = queue.Queue()
    node.serve(requests.put)
    return node, node.worker(), lambda: requests.get(timeout=PATIENCE)


@pytest.mark.parametrize("van", ["shm", "tcp", "zmq"])
def test_values_reach_their_servers_and_come_back(pslite, start_job, van):
    nodes, tables = start_job(2, PSLITE_VAN=van), [{}, {}]
    for node, table in zip(nodes, tables, strict=True):
        node.serve(store(table))
    assert [node.rank() for node in nodes] == [0, 1]
    assert nodes[0].peer(pslite.Role.SERVER, 1).van == van
    keys = [2**64 - 1, *range(20, 0, -1)]
    lengths = [3_000_000, *range(20)]
    values = np.random.default_rng(0).random(sum(lengths), np.float32)
    nodes[0].worker().push(keys, values, lengths=lengths).wait()
    assert all(tables) and sorted(tables[0] | tables[1]) == sorted(keys)

    worker, out = nodes[1].worker(), np.empty_like(values)
    assert worker.pull(keys, out, lengths=lengths).wait() is out
    assert np.array_equal(out, values)
    sized = worker.pull(np.array(keys, np.uint64))
    assert np.array_equal(sized.wait(), values)
    assert sized.lengths.tolist() == lengths
    assert sized.wait() is sized.wait()


@pytest.mark.parametrize("wrap", [memoryview, OnlyDLPack, lambda given: given.reshape(2, 1, 2)])
def test_answers_land_in_the_callers_own_memory(worker, wrap):
    out = np.zeros(4, np.float32)
    worker.push_pull([7, 8], wrap(floats(1, 2, 3, 4)), wrap(out)).wait()
    assert out.tolist() == [1, 2, 3, 4]


class OnDevice:
    """A host array whose DLPack capsule names another type of device."""

    def __init__(self, given, device_type):
        self.given, self.device_type, self.streams = given, device_type, []

    def __dlpack_device__(self):
        return self.device_type, 0

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        capsule = self.given.__dlpack__()
        open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = open_capsule(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_int32.from_address(tensor + 8).value = self.device_type
        return capsule


@pytest.mark.parametrize(
    ("device_type", "default_stream"),
    [(2, 1), (10, 0), (11, None)],
    ids=["kDLCUDA", "kDLROCM", "kDLROCMHost"],
)
def test_dlpack_gets_the_default_stream_of_its_platform(worker, device_type, default_stream):
    values = OnDevice(floats(1, 2), device_type)
    assert worker.push_pull([7, 8], values, floats(0, 0)).wait().tolist() == [1, 2]
    assert values.streams == [default_stream]


@pytest.mark.parametrize(
    "keys",
    [
        *(5, [5], range(5, 6), np.int8(5), [np.int8(5)]),
        *(np.array([5, 6], np.int64)[::2], np.array([[5]], ">u8"), np.array(5, np.uint64)),
    ],
    ids=repr,
)
@pytest.mark.parametrize("values", [array.array("f", [2.5]), floats(2.5)], ids=["buffer", "array"])
def test_keys_are_any_whole_numbers(worker, keys, values):
    worker.push(keys, values)
    assert worker.pull(5).wait().tolist() == [2.5]


def test_a_request_may_have_no_keys_or_empty_values(worker):
    assert worker.push_pull([], floats()).wait().size == 0
    assert worker.push_pull([1], floats(), floats()).wait().size == 0


READ_ONLY = np.frombuffer(bytes(8), np.float32)
MISTAKES = [
    (TypeError, "dtype float64.*float32", {"values": np.zeros(2)}),
    (TypeError, "dtype int32", {"values": OnlyDLPack(np.zeros(2, np.int32))}),
    (TypeError, "byte-swapped", {"values": np.zeros(2, ">f4")}),
    (TypeError, "dtype uint8", {"values": bytes(8)}),
    (TypeError, "is a list", {"values": [1.0, 2.0]}),
    (TypeError, "Python objects", {"values": np.zeros(2, object)}),
    (TypeError, "masked", {"values": np.ma.zeros(2, np.float32)}),
    (TypeError, "`out` has dtype float16", {"out": np.zeros(4, np.float16)}),
    (ValueError, "not contiguous", {"values": floats(1, 2, 3, 4)[::2]}),
    (ValueError, "not contiguous", {"values": memoryview(floats(1, 2))[::-1]}),
    (ValueError, r"\(2, 2\), is not contiguous", {"out": np.zeros((2, 2), np.float32).T}),
    (ValueError, "not contiguous", {"out": OnlyDLPack(np.zeros((2, 2), np.float32).T)}),
    (ValueError, "not aligned", {"values": np.frombuffer(bytes(9), np.float32, offset=1)}),
    (ValueError, "read-only", {"out": READ_ONLY}),
    (ValueError, "read-only", {"out": OnlyDLPack(READ_ONLY)}),
    (ValueError, "3 elements can't be shared", {"values": floats(1, 2, 3)}),
    (ValueError, "1 `lengths` for 2 keys", {"lengths": [2]}),
    (ValueError, "add up to", {"lengths": [2**64 - 1, 3]}),
    (TypeError, "whole numbers", {"keys": [1.5, 2]}),
    (TypeError, "float64", {"keys": np.array([1.0, 2.0])}),
    (ValueError, "whole numbers", {"keys": [-1, 2]}),
    (ValueError, "whole numbers", {"keys": [2**64, 2]}),
    (ValueError, "has -1", {"keys": np.array([-1, 2])}),
    (ValueError, "among 0 keys", {"keys": []}),
    (ValueError, "deadline", {"deadline": 0}),
    (TypeError, "callback", {"callback": 1}),
]


@pytest.mark.parametrize("out", [None, floats(0, 0)], ids=["without out", "with out"])
def test_a_mistake_is_named_and_nothing_is_sent(held, out):
    node, worker, _ = held
    for kind, text, mistake in MISTAKES:
        with pytest.raises(kind, match=text):
            worker.push_pull(**{"keys": [1, 2], "values": floats(1, 2), "out": out, **mistake})
    worker.wait_all(0)
    assert node.stats()["requests"] == 0


def test_a_handler_never_sees_values_of_another_dtype(pslite, start_job):
    (node,) = start_job()
    seen = []
    node.serve(seen.append)
    with pytest.raises(pslite.Error, match=r"(?s)(?=.*int32)(?=.*float32)"):
        node.worker(dtype="int32").push(1, np.int32([1])).wait(10)
    with pytest.raises(pslite.Error, match=r"(?s)(?=.*float64)(?=.*float32)"):
        node.worker(dtype=float).pull(1).wait(10)
    assert not seen


def test_values_of_no_declared_dtype_must_be_whole_elements(pslite, start_job):
    def undeclared(dtype):
        """As a program in C may open one."""
        worker = node.worker(dtype=dtype)
        worker._handle = pslite._core.open(node._handle, False, 0, 0, None, None)
        return worker

    (node,) = start_job()
    node.serve(lambda request: request.reply(floats(1) if request.is_pull else None))
    with pytest.raises(pslite.Error, match="not whole float32"):
        undeclared("uint8").push(1, b"abc").wait()
    with pytest.raises(pslite.Error, match="not made of whole float64"):
        undeclared(float).pull(1).wait()


def test_a_handler_sees_the_request_as_it_was_made(held):
    _, worker, next_request = held
    worker.push_pull(
        [4, 2], floats(1, 2, 3), floats(0, 0, 0), lengths=[1, 2], command=-9, priority=3
    )
    request = next_request()
    assert (request.is_push, request.is_pull, request.worker) == (True, True, 0)
    assert (request.command, request.priority, request.pull_length) == (-9, 3, 3)
    assert (request.keys.tolist(), request.lengths.tolist()) == ([4, 2], [1, 2])


@pytest.mark.parametrize("wrap", [OnlyDLPack, np.asarray])
def test_buffers_live_as_long_as_a_dropped_ticket_needs_them(held, wrap):
    _, worker, next_request = held
    values, out = np.ones(1 << 20, np.float32), np.empty(1 << 20, np.float32)
    keys = np.ones(1, np.uint64)
    alive = [weakref.ref(keys), weakref.ref(values), weakref.ref(out)]
    worker.push_pull(keys, wrap(values), out)
    del keys, values, out
    request = next_request()
    gc.collect()
    assert all(reference() is not None for reference in alive)
    request.reply(request.values)
    worker.wait_all()
    assert all(reference() is None for reference in alive)


def test_a_call_that_fails_keeps_nothing(worker):
    values = floats(1)
    alive = weakref.ref(values)
    with pytest.raises(OverflowError):
        worker.push(1, values, command=2**31, callback=print)
    del values
    gc.collect()
    assert alive() is None


def test_a_lent_answer_is_kept_alive_and_then_let_go(held):
    node, worker, next_request = held
    ticket, answer = worker.pull(1), np.arange(1 << 22, dtype=np.float32)
    alive = weakref.ref(answer)
    next_request().reply(answer, copy=False)
    del answer
    assert np.array_equal(ticket.wait(), np.arange(1 << 22))
    node.finish()
    assert alive() is None


def test_the_librarys_memory_outlives_the_node(held):
    node, worker, next_request = held
    values = node.empty((1024, 1024))
    values[:] = 3
    ticket = worker.push_pull(1, values)
    request = next_request()
    request.reply(floats(5))
    node.finish()
    assert (values == 3).all() and (request.values == 3).all()
    assert ticket.wait().tolist() == [5]


def test_a_registration_keeps_its_memory_until_it_is_closed(held):
    values = floats(1, 2)
    alive = weakref.ref(values)
    with held[0].register(values):
        del values
        assert alive() is not None
    assert alive() is None


def fails(request):
    raise KeyError("no such\0row \udcff")


@pytest.mark.parametrize(
    ("handler", "message"),
    [
        (fails, "KeyError: 'no such"),
        (lambda request: request.reject("not\0today"), r"not\\+0today"),
        (lambda request: None, "dropped the request"),
        (lambda request: request.reply(), "needs `values`"),
        (lambda request: request.reply(np.zeros(1)), "dtype float64"),
        (lambda request: exit(), "SystemExit"),
    ],
)
def test_a_handlers_failure_is_the_workers_exception(pslite, start_job, handler, message):
    (node,) = start_job()
    node.serve(handler)
    for _ in range(2):
        with pytest.raises(pslite.Error, match=message) as failure:
            node.worker().pull(1).wait()
        assert failure.value.status == "REJECTED"
    node.finish()


def test_a_request_is_answered_once(pslite, held):
    _, worker, next_request = held
    worker.push(1, floats(1))
    request = next_request()
    request.reply()
    for again in request.reply, lambda: request.reject("no"):
        with pytest.raises(pslite.Error, match="answered already"):
            again()


def test_a_late_second_answer_never_reaches_another_request(pslite, held):
    """The library reuses the memory of a request that has ended."""
    _, worker, next_request = held
    ended = []
    for number in range(100):
        ticket, request = worker.pull(1), next_request()
        for earlier in ended:
            with pytest.raises(pslite.Error, match="answered already"):
                earlier.reply(floats(-1))
        request.reply(floats(number))
        assert ticket.wait().tolist() == [number]
        ended.append(request)


def test_a_failure_that_nobody_saw_is_raised_once(pslite, start_job):
    (node,) = start_job()
    node.serve(lambda request: request.reject(f"key {request.keys[0]}"))
    worker = node.worker()
    worker.pull(1)
    with pytest.raises(pslite.Error, match="key 1"):
        worker.wait_all()
    worker.wait_all()
    worker.pull(2)
    with pytest.raises(pslite.Error, match="key 2"):
        node.finish()
    node.finish()
    with pytest.raises(pslite.Error, match="has finished"):
        worker.pull(3)


def test_a_timeout_changes_nothing(held):
    _, worker, next_request = held
    ticket = worker.pull(1)
    for wait in ticket.wait, worker.wait_all:
        with pytest.raises(TimeoutError):
            wait(0.01)
    assert not ticket.done()
    next_request().reply(floats(4))
    assert ticket.wait().tolist() == [4] and ticket.done()


def test_a_deadline_and_a_cancel_end_a_request(pslite, held):
    _, worker, _ = held
    late, cancelled = worker.pull(1, deadline=0.01), worker.pull(2)
    cancelled.cancel()
    for ticket, status in (late, "TIMED_OUT"), (cancelled, "CANCELLED"):
        with pytest.raises(pslite.Error) as failure:
            ticket.wait()
        assert failure.value.status == status


def test_finish_waits_for_a_chain_of_callbacks_that_wait(start_job):
    (node,) = start_job()
    node.serve(store({}))
    worker, seen = node.worker(), []

    def next_step(ticket):
        seen.append((ticket.wait()[0], worker.pull(1).wait()[0]))
        if len(seen) < 20:
            worker.push_pull(1, ticket.wait() + 1, callback=next_step)

    worker.push_pull(1, floats(0), callback=next_step)
    node.finish()
    assert seen == [(step, step) for step in range(20)]


def test_a_handler_or_a_callback_is_told_that_it_cannot_finish(pslite, start_job):
    (node,) = start_job()
    node.serve(lambda request: node.finish())
    refusals = queue.Queue()

    def finish(ticket):
        with pytest.raises(pslite.Error) as refusal:
            node.finish()
        refusals.put(refusal.value.status)

    with pytest.raises(pslite.Error, match="a handler can't end"):
        node.worker().pull(1, callback=finish).wait()
    assert refusals.get(timeout=PATIENCE) == "DEADLOCK"


def test_leaving_ends_the_waits_of_other_threads(pslite, start_job):
    node, _ = start_job(2)
    worker, failures, called = node.worker(), [], []
    ticket = worker.pull(1, callback=called.append)

    def fail(wait):
        with pytest.raises(pslite.Error) as failure:
            wait()
        failures.append(failure)

    waits = ticket.wait, worker.wait_all, node.barrier
    threads = [threading.Thread(target=fail, args=[wait]) for wait in waits]
    for thread in threads:
        thread.start()
    threads[0].join(0.1)
    node.leave()
    for thread in threads:
        thread.join()
    assert len(failures) == 3 and called == [ticket]


def test_threads_share_a_worker(worker):
    wrong = []

    def work(key):
        for step in range(200):
            if worker.push_pull(key, floats(key, step)).wait().tolist() != [key, step]:
                return
        wrong.remove(key)

    wrong.extend(range(4))
    threads = [threading.Thread(target=work, args=[key]) for key in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


def test_stats_has_every_counter_of_the_c_struct(held):
    node, worker, next_request = held
    worker.pull(1)
    request = next_request()
    struct = (ROOT / "include/pslite/node.h").read_text().split("struct pslite_stats")[1]
    assert list(node.stats()) == re.findall(r"uint64_t (\w+);", struct.split("}")[0])
    assert node.stats()["requests_in_flight"] == 1
    request.reject("done")


def test_a_bad_setting_is_an_exception_with_the_librarys_message(pslite, start_job):
    with pytest.raises(pslite.Error, match=r"PSLITE_WINDOW.*lots") as failure:
        start_job(PSLITE_WINDOW="lots")
    assert failure.value.status == "BAD_SETTING"
