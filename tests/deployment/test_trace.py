"""PSLITE_TRACE, as the trace-event format has it."""

import json
from collections import Counter

from faults.process import NEVER_ANSWER, assert_fails, assert_ok, wait_until
from output import without_waiting


def read_spans(path):
    """Each request as its opening event, with its node's name and its end."""
    events = json.loads(path.read_text())
    nodes = {event["pid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    ends = {(e["pid"], e["id2"]["local"]): e for e in events if e["ph"] == "e"}
    spans = [event for event in events if event["ph"] == "b"]
    assert len(spans) == len(ends) == sum(event["ph"] == "e" for event in events)
    for span in spans:
        end = ends[span["pid"], span["id2"]["local"]]
        assert (end["name"], end["cat"]) == (span["name"], span["cat"])
        assert end["ts"] >= span["ts"]
        span |= {"node": nodes[span["pid"]], "end": end["ts"]}
    return spans


def test_one_file_has_each_request_at_both_ends(build, run, tmp_path):
    path = tmp_path / "trace.json"
    path.write_text("from an earlier job " * 10000)
    command = (build / "bin/pslite", "run", "-s", 1, "-w", 2, "-j", 1, "--", build / "bin/first")
    result = run(*command, PSLITE_TRACE=path)
    assert (result.returncode, without_waiting(result.stderr)) == (0, "")
    spans = read_spans(path)
    sent = Counter(
        (s["node"], f"server {s['args']['server']}", s["name"])
        for s in spans
        if "server" in s["args"]
    )
    served = Counter(
        (f"worker {s['args']['worker']}", s["node"], s["name"])
        for s in spans
        if "worker" in s["args"]
    )
    assert sent == served
    assert len(sent) == sent.total() == 3 * 2 * 2
    for span in spans:
        moved = span["args"]["pushed" if span["name"] == "push" else "pulled"]
        assert (moved, span["args"]["status"]) == (4 * span["args"]["keys"], "OK")


def test_a_running_jobs_trace_shows_times_and_failures(job, tmp_path):
    path = tmp_path / "trace.json"
    job.start(PSLITE_TRACE=path)
    (server,), (worker,) = job.servers, job.workers
    assert_ok(worker.push(server, command=50))
    assert_fails(worker.push(server, command=NEVER_ANSWER, deadline=0.05), "TIMED_OUT")
    wait_until(lambda: path.read_text().count('"ph":"e"') >= 3, "the requests are written")
    for node in job.launched:
        node.await_exit()
    slow, timed_out = (span for span in read_spans(path) if span["node"] == "worker 0")
    handled = next(span for span in read_spans(path) if span["node"] == "server 0")
    assert slow["end"] - slow["ts"] >= 50_000 <= handled["end"] - handled["ts"]
    assert abs(handled["ts"] - slow["ts"]) < 60e6
    assert timed_out["args"]["status"] == "TIMED_OUT"


def test_many_requests_from_several_nodes_leave_it_whole(job, tmp_path):
    path = tmp_path / "trace.json"
    job.start(1, 2, PSLITE_TRACE=path)
    for worker in job.workers:
        worker.send(job.servers[0], count=4000)
    for worker in job.workers:
        assert_ok(worker.ask("wait"))
    job.finish()
    counts = Counter(span["node"] for span in read_spans(path))
    assert counts == {"worker 0": 4000, "worker 1": 4000, "server 0": 8000}


def test_a_file_that_cannot_be_written_does_not_stop_the_job(build, run, tmp_path):
    for path, cause in ((tmp_path / "absent/trace", "ENOENT"), ("/dev/null", "not a plain file")):
        result = run(build / "bin/pslite", "run", "--", build / "bin/first", PSLITE_TRACE=path)
        assert result.returncode == 0
        assert "pulled 1 2 3 4" in result.stdout
        assert cause in result.stderr
