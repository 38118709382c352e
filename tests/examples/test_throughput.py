"""pslite-throughput does the work that it reports, and notices wrong values."""

import json
import shlex
import subprocess

import pytest

VANS = ["shm", "tcp", "zmq"]
MODES = ["push", "pull", "pushpull"]


@pytest.fixture
def program(build):
    return build / "bin/pslite-throughput"


@pytest.fixture
def measure(pslite, program):
    def run(options, job="", seconds=0.05, **settings):
        command = [program, "--json", "--seconds", seconds, *options.split()]
        result = pslite("run", *job.split(), "--", *command, **settings)
        assert result.returncode == 0, result.stderr
        records = [json.loads(line) for line in result.stdout.splitlines()]
        assert all(record["verified"] is True and record["requests"] > 0 for record in records)
        return records

    return run


@pytest.fixture
def mismatched(pslite, program):
    """Runs a server and a worker with different options."""

    def run(server, worker):
        script = f"""
        if [ $DMLC_ROLE = server ]; then set -- {server}; else set -- {worker}; fi
        exec {shlex.quote(str(program))} --seconds 0.05 --json "$@"
        """
        return pslite("run", "--grace", 60, "sh", "-c", script)

    return run


@pytest.mark.parametrize("van", VANS)
@pytest.mark.parametrize("mode", MODES)
def test_the_figures_agree_with_each_other(measure, van, mode):
    (record,) = measure(f"--mode {mode} --size 300K --inflight 3", PSLITE_VAN=van)
    assert (record["van"], record["size"], record["pinned_bytes"]) == (van, 300 * 1024, 0)
    rate = record["requests"] / record["seconds"]
    ways = 2 if mode == "pushpull" else 1
    assert record["ops_per_s"] == pytest.approx(rate, rel=1e-3)
    assert record["gbps"] == pytest.approx(rate * ways * record["size"] * 8e-9, rel=1e-3)
    assert 0 < record["p50_us"] <= record["p99_us"] <= record["seconds"] * 1.02e6
    for costs in (record, record["servers"]):
        assert costs["work_requests"] == costs["doorbells"] == costs["registrations"] == 0


@pytest.mark.parametrize("van", VANS)
@pytest.mark.parametrize("buffers", ["heap", "library", "registered"])
@pytest.mark.parametrize("handler", ["sum", "discard"])
def test_every_kind_of_buffer_works_with_both_handlers(measure, van, buffers, handler):
    options = f"--mode pushpull --size 1000004 --inflight 2 --buffers {buffers} --handler {handler}"
    assert len(measure(options, PSLITE_VAN=van)) == 1


@pytest.mark.parametrize(
    ("job", "workers"), [("-s 3 -w 2", 2), ("-s 4 -w 1", 1), ("-j 2", 2), ("-j 1 -s 1 -w 2", 3)]
)
@pytest.mark.parametrize("threads", ["1", "3"])
def test_every_worker_of_any_job_reports(measure, job, workers, threads):
    records = measure("--mode pushpull --size 68 --inflight 3", job, PSLITE_THREADS=threads)
    assert sorted(record["worker"] for record in records) == list(range(workers))


def test_sums_stay_right_after_the_values_change_sign_twice(measure):
    for seconds in (0.3, 3, 30):
        (record,) = measure("--size 4 --inflight 1", seconds=seconds)
        if record["requests"] > 2 * 4096:
            return
    pytest.fail("too few pushes to reach the second change of sign")


@pytest.mark.full
def test_a_value_may_be_gigabytes(measure):
    (record,) = measure("--size 2.5GiB")
    assert (record["size"], record["inflight"]) == (5 << 29, 1)


def test_people_get_progress_and_one_readable_line(pslite, program):
    result = pslite("run", program, "--size", "64KiB", "--seconds", 5, PSLITE_VAN="tcp")
    assert result.stdout.startswith("tcp: push of 64 KiB, 40 in flight: ")
    assert result.stdout.endswith("verified\n")
    assert "Gbps" in result.stderr


def test_pushes_that_were_not_added_are_noticed(mismatched):
    result = mismatched("--size 64 --handler discard", "--size 64")
    assert result.returncode == 1
    assert json.loads(result.stdout)["verified"] is False
    assert "should be" in result.stderr


@pytest.mark.parametrize("worker", ["--size 2M --inflight 2", "--size 1M --inflight 3"])
def test_a_server_refuses_what_its_store_has_no_place_for(mismatched, worker):
    result = mismatched("--size 1M --inflight 2", worker)
    assert result.returncode == 1
    assert "another --size or --inflight" in result.stderr


def test_more_than_the_hosts_memory_is_refused(pslite, program):
    result = pslite("run", "--grace", 60, program, "--size", "1T", "--inflight", 1000)
    assert result.returncode == 1
    assert "lower --size" in result.stderr


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("--size", "0"),
        ("--size", "6"),
        ("--size", "-4"),
        ("--size", "1X"),
        ("--size", "1e30"),
        ("--inflight", "0"),
        ("--seconds", "nan"),
        ("--mode", "shove"),
        ("--buffers", ""),
    ],
)
def test_a_bad_option_is_named(program, option, value):
    result = subprocess.run([program, option, value], capture_output=True, text=True, timeout=60)
    assert result.returncode == 2
    assert option in result.stderr and f'"{value}"' in result.stderr


def test_without_a_job_it_says_what_is_missing(program):
    result = subprocess.run([program], capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "DMLC_ROLE" in result.stderr
