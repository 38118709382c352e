"""Communicators with NumPy arrays. The nodes all live in this process."""

import numpy as np
import pytest


@pytest.fixture
def members(start_job):
    """Workers 2 and 0, in that order."""
    nodes = start_job(3)
    return [nodes[worker].communicator([2, 0], name="pair", timeout=60) for worker in (2, 0)]


def on_all(members, start):
    tickets = [start(member, np.int64([1, 2]) + 10 * member.rank) for member in members]
    return [np.asarray(ticket.wait()).tolist() for ticket in tickets]


def test_every_collective(members):
    def blank(*shape):
        return np.zeros(shape, np.int64)

    assert [(member.rank, member.size) for member in members] == [(0, 2), (1, 2)]
    both = [[1, 2], [11, 12]]
    for start, expected in [
        (lambda m, own: m.barrier(), [None, None]),
        (lambda m, own: m.all_reduce(own), [[12, 14]] * 2),
        (lambda m, own: m.all_reduce(own, blank(2), op="product"), [[11, 24]] * 2),
        (lambda m, own: m.reduce(own, root=1, op="min"), [[1, 2]] * 2),
        (lambda m, own: m.broadcast(own, root=1), [[11, 12]] * 2),
        (lambda m, own: m.all_gather(own, blank(2, 2)), [both] * 2),
        (lambda m, own: m.reduce_scatter(own, blank(1), op="xor"), [[10], [14]]),
        (lambda m, own: m.gather(own, None if m.rank else [blank(2), blank(2)]), [both, None]),
        (lambda m, own: m.scatter(own if m.rank else None, blank(1), root=1), [[11], [12]]),
        (lambda m, own: m.all_to_all(own, blank(2)), [[1, 11], [2, 12]]),
    ]:
        assert on_all(members, start) == expected


def test_a_message_tells_its_sender(members):
    ticket = members[0].receive(np.zeros(1), tag=5)
    members[1].send(np.ones(1), 0, tag=5).wait()
    assert (ticket.wait().sender, ticket.wait().values) == (1, [1])


def test_closing_cancels_and_refuses(members, pslite):
    with members[0] as member:
        ticket = member.barrier()
    with pytest.raises(pslite.Error) as caught:
        ticket.wait()
    assert caught.value.status == "CANCELLED"
    with pytest.raises(pslite.Error, match="closed"):
        member.barrier()
    member.close()


def test_wrong_arguments_are_refused(members, pslite):
    member, values = members[0], np.zeros(2)
    for start, kind, text in [
        (lambda: member.all_reduce(values, np.zeros(2, np.int64)), TypeError, "float64 and int64"),
        (lambda: member.all_reduce(values.astype(">f8")), TypeError, "byte order"),
        (lambda: member.all_reduce(values, op="mean"), ValueError, "average"),
        (lambda: member.all_reduce(values, dedline=1), TypeError, "dedline"),
        (lambda: member.gather(values), TypeError, "parts"),
        (lambda: member.all_gather(values, np.zeros((3, 2))), pslite.Error, "3"),
        (lambda: member.send(values, 2), pslite.Error, "2"),
    ]:
        with pytest.raises(kind, match=text):
            start()
