"""Guests, from connect()."""

import queue

import numpy as np
import pytest
from processes import PATIENCE, job_settings

ONES = np.ones(4, np.float32)


@pytest.fixture
def node_and_guest(pslite):
    settings = job_settings(1)
    node = pslite.start(PSLITE_RANK=0, **settings)
    address = {name: settings[name] for name in ("DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT")}
    guest = pslite.connect(**address)
    yield node, guest
    guest.leave()
    node.leave()


def test_a_guest_uses_sums_and_tables_until_the_job_ends(pslite, node_and_guest):
    node, guest = node_and_guest
    node.aggregate()
    assert guest.is_guest and not guest.is_worker and not node.is_guest
    assert (guest.rank(pslite.Role.GUEST), guest.count(pslite.Role.SERVER)) == (1, 1)
    worker = guest.worker()
    worker.push([0], ONES).wait()
    assert node.worker().pull([0], np.empty_like(ONES)).wait().tolist() == ONES.tolist()
    rows = [n.table("items", dim=4).pull([5]).wait().tolist() for n in (guest, node)]
    assert rows[0] == rows[1]
    for call, words in (guest.barrier, "barriers"), (guest.group, "groups"):
        with pytest.raises(pslite.Error, match=f"a guest takes no part in {words}"):
            call()
    node.finish()
    with pytest.raises(pslite.Error):
        worker.push([0], ONES).wait()
    guest.finish()


def test_a_handler_chooses_to_serve_guests(pslite, node_and_guest):
    node, guest = node_and_guest
    seen, ranks_without_guests = queue.Queue(), []

    def handle(request):
        seen.put(request.worker)
        request.reply()

    node.serve(handle, 1, guests=False)
    node.serve(handle, 3, worker_changed=lambda rank, _: ranks_without_guests.append(rank))
    node.serve(handle, 2, guests=True, worker_changed=lambda *change: seen.put(change))
    with pytest.raises(pslite.Error, match="guests=False"):
        guest.worker(1).push([0], ONES).wait()
    for app in (2, 3):
        guest.worker(app).push([0], ONES).wait()
    assert node.count(pslite.Role.GUEST) == 1
    guest.finish()
    assert [seen.get(timeout=PATIENCE) for _ in range(3)] == [1, 1, (1, "finished")]
    assert node.count(pslite.Role.GUEST) == 0
    node.finish()
    assert 1 not in ranks_without_guests
