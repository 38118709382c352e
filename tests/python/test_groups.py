"""The summing server, all-reduce, broadcast and rounds."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from processes import PATIENCE


@pytest.fixture
def groups(start_job):
    def start(dtype="float32", **options):
        nodes = start_job(2)
        for node in nodes:
            node.aggregate(dtype=dtype, **options)
        return [node.group(dtype=dtype) for node in nodes]

    return start


def wait(tickets):
    return [ticket.wait() for ticket in list(tickets)]


def test_all_reduce_sums_and_averages_each_dtype(groups):
    both = groups()
    for dtype in "float32", "float64", "float16", "int32":
        pattern = (np.arange(1_000_003) % 100).astype(dtype)
        given = [pattern * 1, pattern * 3]
        outs = wait(g.all_reduce(x, np.empty_like(x)) for g, x in zip(both, given, strict=True))
        wait(g.all_reduce(x, average=True) for g, x in zip(both, given, strict=True))
        assert all(np.array_equal(out, pattern * 4) for out in outs)
        assert all(np.array_equal(mean, pattern * 2) for mean in given)


def test_blocks_of_zeros_do_not_travel(start_job):
    nodes = start_job(2, PSLITE_VAN="tcp")
    given = np.zeros((2, 1 << 20), np.float32)
    given[0, 5], given[1, -1] = 1, 2
    expected = given.sum(axis=0)
    for node in nodes:
        node.aggregate()
    sums = wait(node.group().all_reduce(given[node.rank()], block_size=1024) for node in nodes)
    assert all(np.array_equal(found, expected) for found in sums)
    assert nodes[0].stats()["sent_bytes"] < expected.nbytes / 10


def test_broadcast_takes_any_dtype(groups):
    texts = [bytearray(b"first"), bytearray(b"other")]
    wait(group.broadcast(text, root=1) for group, text in zip(groups(), texts, strict=True))
    assert texts == [b"other", b"other"]


@pytest.mark.parametrize("dtype", ["m8[100ns]", "i4,f4"])
def test_broadcast_takes_a_dtype_that_is_no_number(groups, dtype):
    arrays = [np.ones(2, dtype), np.zeros(2, dtype)]
    wait(group.broadcast(array) for group, array in zip(groups(), arrays, strict=True))
    assert (arrays[1] == np.ones(2, dtype)).all()


def test_a_broadcast_between_dtypes_names_both(pslite, groups):
    arrays = [np.float32([1.5, 3]), np.zeros(2, np.int32)]
    for ticket in [group.broadcast(array) for group, array in zip(groups(), arrays, strict=True)]:
        with pytest.raises(pslite.Error, match=r"float32.*int32|int32.*float32"):
            ticket.wait(PATIENCE)
    assert not arrays[1].any()


def test_a_mistake_in_a_collective_is_named(pslite, groups):
    group, _ = groups()
    values = np.zeros(4, np.float32)
    for kind, text, call in [
        (TypeError, "int64, but the server sums only", lambda: group.all_reduce(np.zeros(4, int))),
        (TypeError, "`out` has int32", lambda: group.all_reduce(values, values.view(np.int32))),
        (ValueError, "`out` has 8", lambda: group.all_reduce(values, values[:2])),
        (TypeError, "byte order", lambda: group.broadcast(values.view(">f4"))),
        (ValueError, "root", lambda: group.broadcast(values, -1)),
        (pslite.Error, "root", lambda: group.broadcast(values, 2)),
        (pslite.Error, "block_size", lambda: group.all_reduce(values, block_size=100)),
    ]:
        with pytest.raises(kind, match=text):
            call()


def test_plain_pushes_are_added_at_once(start_job):
    (node,) = start_job()
    node.aggregate(dtype=np.int32)
    worker = node.worker(dtype=np.int32)
    worker.push([1, 2], np.int32([1, 2]))
    assert worker.push_pull([2], np.int32([5])).wait().tolist() == [7]


def in_place(round):
    round.values -= round.sums / 2


def by_assignment(round):
    round.values = round.values - round.sums / 2


@pytest.mark.parametrize(("dtype", "update"), [("float16", in_place), ("float64", by_assignment)])
def test_an_optimiser_in_python_ends_each_round(groups, dtype, update):
    first, second = groups(dtype, update=update)
    for step in 1, 2:
        out = np.empty(12, dtype)
        wait(
            [
                first.push_round(range(4), np.ones(12, dtype), out, lengths=[1, 2, 4, 5]),
                second.push_round([1], np.array([1, 3], dtype)),
            ]
        )
        assert (out / step).tolist() == [-0.5, -1, -2] + [-0.5] * 9


def test_an_optimisers_exception_fails_the_round(pslite, groups, caplog):
    tickets = [g.push_round(1, np.float32([1])) for g in groups(update=lambda round: 1 / 0)]
    for ticket in tickets:
        with pytest.raises(pslite.Error):
            ticket.wait()
    assert "ZeroDivisionError" in caplog.text


def test_a_worker_that_finishes_early_fails_the_others_all_reduce(pslite, start_job):
    nodes = start_job(2)
    for node in nodes:
        node.aggregate()
    with ThreadPoolExecutor(1) as thread:
        early = thread.submit(nodes[1].finish)
        try:
            with pytest.raises(pslite.Error, match="worker 1"):
                nodes[0].group().all_reduce(np.zeros(4)).wait(PATIENCE)
        finally:
            nodes[0].finish()
        early.result()
