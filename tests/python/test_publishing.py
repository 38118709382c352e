"""Publishing and fetching. publishing_checks.py does so with PyTorch's tensors."""

import gc
import os
import queue
import re
import signal
import time

import numpy as np
import pytest
from processes import PATIENCE, ROOT, run


@pytest.fixture
def node(start_job):
    (started,) = start_job()
    started.aggregate()
    return started


def make_arrays(seed):
    random = np.random.default_rng(seed)
    weight = random.standard_normal((300, 200), np.float32)
    return {
        "weight": weight,
        "tied": weight,
        "strided": random.integers(99, size=(40, 30), dtype=np.int16)[::2].T,
        "scalar": np.array(seed),
        "empty": np.empty((0, 3), np.float16),
        "mask é": random.random(7) > 0.5,
    }


def assert_equal(found, expected):
    assert list(found) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


def test_a_state_dict_is_published_and_fetched(installed):
    checks, path = ROOT / "tests/python/publishing_checks.py", f"{ROOT}/tests:{ROOT}/bench"
    assert "all checks passed" in run(installed / "python", checks, PYTHONPATH=path)


def test_arrays_of_any_layout_arrive_in_out_or_in_new_memory(node):
    assert node.publish("policy", make_arrays(1)).wait() == 1
    assert node.publish("policy", make_arrays(2) | {"scalar": 2}).wait() == 2
    out = make_arrays(3)
    assert node.fetch("policy", out=dict(reversed(out.items()))).wait() == 2
    assert_equal(out, make_arrays(2))
    ticket = node.fetch("policy", newer_than=1)
    fetched = ticket.wait()
    assert ticket.wait() is fetched
    assert node.publish("policy", {}).wait() == 3
    assert node.fetch("policy").wait() == {}
    node.finish()
    del ticket
    gc.collect()
    assert fetched.version == 2
    assert_equal(fetched, make_arrays(2))


def test_out_is_whole_when_done_or_a_callback_says_so(node):
    polled, called, results = make_arrays(2), make_arrays(3), queue.Queue()
    ticket = node.fetch("policy", out=polled)
    node.fetch("policy", out=called, callback=lambda _: results.put(called["strided"].copy()))
    assert not ticket.done()
    node.publish("policy", make_arrays(1), callback=lambda done: done.wait())
    np.testing.assert_array_equal(results.get(timeout=PATIENCE), make_arrays(1)["strided"])
    while not ticket.done():
        time.sleep(0.001)
    assert_equal(polled, make_arrays(1))


def test_wrong_tensors_are_named(pslite, node):
    node.publish("policy", make_arrays(1)).wait()
    out = make_arrays(2) | {"scalar": np.zeros(1, np.int32)}
    words = '"scalar": the version has int64[], but `out` has int32[1]'
    with pytest.raises(pslite.Error, match=re.escape(words)):
        node.fetch("policy", out=out).wait()
    assert_equal(out | {"scalar": np.array(2)}, make_arrays(2))
    for wrong in "text", np.array(["text"]), np.ones(1, ">f4"), np.zeros(1, "f4,f4"), None:
        with pytest.raises(TypeError, match=r"tensors\['a'\]"):
            node.publish("policy", {"a": wrong})
    with pytest.raises(TypeError, match=r"out\['a'\]` is a float32"):
        node.fetch("policy", out={"a": np.float32(1)})
    with pytest.raises(ValueError, match="read-only"):
        node.fetch("policy", out={"a": np.frombuffer(b"1234", np.uint8)})
    with pytest.raises(TypeError, match="must be a dict"):
        node.publish("policy", [np.ones(1)])
    with pytest.raises(ValueError, match="`newer_than`"):
        node.fetch("policy", newer_than=-1)


def test_a_wait_ends_with_its_deadline_a_cancel_or_the_node(pslite, node):
    with pytest.raises(pslite.Error, match="deadline passed"):
        node.fetch("policy", deadline=0.05).wait()
    ticket = node.fetch("policy")
    ticket.cancel()
    with pytest.raises(pslite.Error, match="cancelled"):
        ticket.wait()
    statuses = []

    def note(done):
        with pytest.raises(pslite.Error) as failure:
            done.wait()
        statuses.append(failure.value.status)

    node.fetch("policy", callback=note)
    node.fetch("policy")
    node.finish(timeout=PATIENCE)
    assert statuses == ["FINISHED"]


# It signals itself once the fetch has written a part of `out`, and tries again if it was too late.
STOPPING_READER = """
    guest = pslite.connect()
    out = np.empty(SIZE, np.uint8)
    while True:
        out[:] = 0
        ticket = guest.fetch("policy", out={"weights": out})
        while not out[0]:
            pass
        if not out[-1]:
            os.kill(os.getpid(), SIGNAL)
        ticket.wait()
"""


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_guest_that_stops_during_its_fetch_keeps_no_version(pslite, job, script, how):
    size, timeout = 24 << 20, 4 if how == signal.SIGSTOP else PATIENCE
    node = job.start(1, PSLITE_TABLE_MEMORY=2 * size, PSLITE_PEER_TIMEOUT=timeout)
    tensors = {"weights": np.ones(size, np.uint8)}
    node.publish("policy", tensors).wait()
    code = STOPPING_READER.replace("SIZE", str(size)).replace("SIGNAL", str(int(how)))
    reader = script(code, **job.settings)
    os.waitid(os.P_PID, reader.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
    assert node.publish("policy", tensors).wait() == 2
    deadline = time.monotonic() + PATIENCE
    while not has_room(pslite, node, tensors):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    reader.kill()
    assert reader.wait() == -signal.SIGKILL


def has_room(pslite, node, tensors):
    try:
        node.publish("policy", tensors).wait()
    except pslite.Error as error:
        if error.status != "LIMIT":
            raise
        return False
    return True


def test_the_example_serves_readers_that_start_late_and_are_killed(installed):
    job = [installed / "pslite", "run", "-s", 2, "-w", 1, "--", installed / "python"]
    output = run(*job, ROOT / "examples/publishing.py")
    reports = re.findall(r"reader (\d): version (\d+) has the loss (\S+)", output)
    versions = [int(version) for _, version, _ in reports]
    assert [number for number, _, _ in reports].count("1") >= 3
    assert versions == sorted(versions)
    assert float(reports[-1][2]) < 58  # an untrained model has 65
    assert re.findall(r"killed reader (\d)", output) == ["0", "1"]
    assert "reader 2: the job has finished" in output
