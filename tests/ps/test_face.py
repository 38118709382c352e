"""ps-lite's interface: each scenario of ps_scenarios as a job of real processes."""

import contextlib
import os
import signal
import subprocess

import pytest
from ports import held_port

PATIENCE = 180


class Job:
    def __init__(self, stack, command, servers, workers, settings):
        self.stack, self.command = stack, command
        port, second_port = (str(stack.enter_context(held_port())) for _ in range(2))
        self.environment = {
            **{k: v for k, v in os.environ.items() if not k.startswith(("DMLC_", "PSLITE_"))},
            "DMLC_NUM_SERVER": str(servers),
            "DMLC_NUM_WORKER": str(workers),
            "DMLC_PS_ROOT_URI": "127.0.0.1",
            "DMLC_PS_ROOT_PORT": port,
            "PSLITE_TEST_SECOND_PORT": second_port,
            "PSLITE_JOB_ID": f"face-{os.getpid()}-{port}",
            **settings,
        }
        self.others = [self.start("scheduler"), *(self.start("server") for _ in range(servers))]

    def start(self, role, rank=""):
        node = subprocess.Popen(
            self.command,
            env={**self.environment, "DMLC_ROLE": role, "PSLITE_RANK": str(rank)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.stack.enter_context(node)
        self.stack.callback(node.kill)
        return node

    def start_workers(self):
        count = int(self.environment["DMLC_NUM_WORKER"])
        return [self.start("worker", rank) for rank in range(count)]


@pytest.fixture
def job(build):
    """Starts a scenario's scheduler and servers."""
    with contextlib.ExitStack() as stack:

        def start(scenario, servers=2, workers=2, program=None, **settings):
            command = [program or build / "tests/bin/ps_scenarios", scenario]
            return Job(stack, command, servers, workers, settings)

        yield start


def outcome(node):
    output, errors = node.communicate(timeout=PATIENCE)
    return node.returncode, output, errors


def assert_succeed(*nodes):
    for node in nodes:
        status, _, errors = outcome(node)
        assert status == 0, errors


def run(job):
    assert_succeed(*job.start_workers(), *job.others)


@pytest.mark.parametrize(
    "scenario",
    ["arrays_share_and_copy", "checks_throw_and_evaluate_once", "calls_before_start_say_so"],
)
def test_alone(build, scenario):
    subprocess.run([build / "tests/bin/ps_scenarios", scenario], check=True, timeout=PATIENCE)


@pytest.mark.parametrize("van", ["shm", "tcp", "zmq"])
@pytest.mark.parametrize(
    "scenario",
    [
        "keys_of_any_order_go_to_their_range",
        "values_have_lengths",
        "requests_can_be_kept_and_changed",
        "a_slow_handler_holds_the_workers_back",
    ],
)
def test_on_every_van(job, scenario, van):
    run(job(scenario, PSLITE_VAN=van))


@pytest.mark.parametrize(
    "scenario",
    [
        "an_answers_lens_may_be_in_other_units",
        "handlers_see_who_asked",
        "a_slicer_chooses_the_servers",
        "z_calls_copy_nothing",
        "a_handler_may_wait_for_a_request_to_another_application",
        "callbacks_run_apart_and_may_wait",
        "nodes_have_ids_and_ranges",
        "every_node_asks_every_node",
        "applications_outlive_the_job",
        "the_scheduler_drives_the_work",
        "a_node_ends_with_its_last_customer",
        "a_customer_starts_while_its_node_ends",
        "a_process_joins_twice",
        "wait_throws_what_a_handler_threw",
        "finalize_throws_what_nobody_waited_for",
        "a_barrier_that_cannot_end_throws",
        "a_destroyed_server_rejects_what_it_owes",
    ],
)
def test_job(job, scenario):
    run(job(scenario))


@pytest.mark.full
def test_copies_are_held_back_for_a_while(job):
    run(job("copies_are_held_back_for_a_while", servers=1, workers=1))


@pytest.mark.full
@pytest.mark.parametrize("van", ["shm", "tcp", "zmq"])
def test_a_value_exceeds_2_gib(job, van):
    run(job("a_value_exceeds_2_gib", servers=1, workers=1, PSLITE_VAN=van))


def test_pslite_run_provides_the_scheduler(build):
    program = [build / "tests/bin/ps_scenarios", "applications_outlive_the_job"]
    command = [build / "bin/pslite", "run", "-s", "2", "-w", "2", "--", *program]
    subprocess.run(command, check=True, timeout=PATIENCE)


def test_customers_count_as_workers(job):
    started = job("customers_count_as_workers")
    assert_succeed(started.start("worker"), *started.others)


def test_finalize_need_not_wait(job):
    started = job("finalize_need_not_wait", servers=1, workers=1)
    [worker] = started.start_workers()
    for node in started.others:
        assert node.stdout.readline() == "finalized\n"
    assert_succeed(worker, *started.others)


def test_a_dead_worker_is_replaced(job):
    started = job("a_dead_worker_is_replaced", PSLITE_REJOIN_TIMEOUT="3m")
    first, second = started.start_workers()
    assert outcome(second)[0] == 3
    assert first.stdout.readline() == "noticed\n"
    assert_succeed(started.start("worker", 1), first, *started.others)


def test_failures_end_the_waits_that_would_be_endless(job):
    """Two jobs at once, since each takes the face's five seconds of patience."""
    handled, unhandled = job("a_withheld_callback_is_no_hang", servers=1).start_workers()
    left, _ = job("a_round_ends_when_a_worker_is_lost", servers=1).start_workers()
    status, _, errors = outcome(unhandled)
    assert status == -signal.SIGABRT
    assert "terminat" in errors
    assert "not today" in errors
    for node, said in ((handled, "handled\n"), (left, "released\n")):
        status, output, errors = outcome(node)
        assert (status, output) == (1, said), errors
        assert "failed: " in errors
        assert "worker 1" in errors


@pytest.mark.parametrize("mode", ["push", "pull", "pushpull"])
def test_the_benchmark_verifies_its_sums(build, mode):
    program = [build / "bin/ps-throughput", "--mode", mode, "--size", "64K", "--seconds", "0.1"]
    command = [build / "bin/pslite", "run", "-s", "2", "--", *program, "--json"]
    assert '"verified": true' in subprocess.check_output(command, text=True, timeout=PATIENCE)


@pytest.mark.full
def test_keys_of_32_bits(compiled, job):
    program = compiled(["main.cc", "values.cc"], "-DUSE_KEY32=1", "-DPSLITE_USE_DMLC_CORE=0")
    run(job("keys_of_any_order_go_to_their_range", program=program))
    run(job("a_slicer_chooses_the_servers", program=program))
