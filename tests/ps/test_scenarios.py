"""ps-lite's interface: each scenario of ps_scenarios as a job of real processes."""

import contextlib
import os
import select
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
            "PSLITE_JOB_ID": f"ps-{os.getpid()}-{port}",
            **settings,
        }
        self.others = [self.start("scheduler"), *(self.start("server") for _ in range(servers))]

    def start(self, role, rank="", command=None):
        node = subprocess.Popen(
            command or self.command,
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


def let_go(node):
    node.stdin.write("\n")
    node.stdin.flush()


def first_error(node):
    assert select.select([node.stderr], [], [], PATIENCE)[0]
    return node.stderr.readline()


def run(job):
    assert_succeed(*job.start_workers(), *job.others)


@pytest.mark.parametrize(
    "scenario",
    ["arrays_share_and_copy", "checks_throw_and_evaluate_once", "calls_before_start_say_so"],
)
def test_alone(build, scenario):
    subprocess.run([build / "tests/bin/ps_scenarios", scenario], check=True, timeout=PATIENCE)


def test_a_constructor_without_memory_throws_a_failure(build):
    command = [build / "tests/bin/ps_memory", "a_constructor_without_memory_throws_a_failure"]
    subprocess.run(command, check=True, timeout=PATIENCE)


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
        "unsorted_keys_need_no_lens",
        "slices_need_no_lens",
        "sorted_keys_reach_the_handler_together",
        "a_worker_that_wants_lens_gets_the_true_ones",
        "a_push_pull_of_unsorted_keys_needs_no_lens",
        "a_push_pull_of_sorted_keys_stays_whole",
        "another_placement_is_refused",
        "an_answers_keys_say_whose_the_values_are",
        "an_application_without_its_thread_says_so",
        "an_application_keeps_its_type",
    ],
)
def test_job(job, scenario):
    run(job(scenario))


@pytest.mark.parametrize("setting", ["PSLITE_THREADS", "DMLC_GROUP_SIZE"])
def test_a_servers_threads_need_no_lens(job, setting):
    run(job("threads_need_no_lens", workers=1, **{setting: "2"}))


@pytest.mark.parametrize(("on_servers", "on_worker"), [("1", "2"), ("2", "1")])
@pytest.mark.parametrize(
    "scenario", ["threads_need_no_lens", "each_key_of_a_push_pull_is_pushed_once"]
)
def test_only_one_end_has_threads(job, scenario, on_servers, on_worker):
    started = job(scenario, workers=1, PSLITE_THREADS=on_servers)
    started.environment["PSLITE_THREADS"] = on_worker
    run(started)


@pytest.mark.parametrize(
    "scenario",
    [
        "parts_may_be_answered_later_but_only_once",
        "each_key_of_a_push_pull_is_pushed_once",
        "the_default_handle_refuses_a_push_pull_of_unsorted_keys_whole",
        "a_worker_of_another_type_is_refused",
    ],
)
def test_one_worker(job, scenario):
    run(job(scenario, workers=1))


@pytest.mark.parametrize("van", ["shm", "tcp", "zmq"])
@pytest.mark.parametrize(
    "scenario",
    [
        "a_handler_may_block_after_quick_ones",
        "a_blocked_handler_holds_the_workers_back_beside_a_quick_one",
        "a_callback_may_block_after_quick_ones",
        "a_command_reaches_a_thread_that_is_receiving",
    ],
)
def test_a_thread_that_receives_may_block(job, scenario, van):
    run(job(scenario, servers=1, workers=1, PSLITE_VAN=van))


@pytest.mark.parametrize(
    ("scenario", "workers", "settings"),
    [
        ("start_ps_overrides_the_environment", 2, {}),
        ("a_job_resumes_with_fewer_workers", 2, {}),
        ("finalize_gives_up_on_a_pull_that_is_never_answered", 1, {"PSLITE_PEER_TIMEOUT": "4s"}),
        ("each_instance_reaches_its_counterparts", 2, {"DMLC_GROUP_SIZE": "2"}),
        ("a_pull_may_have_a_larger_array", 2, {}),
        ("handlers_see_the_key_the_length_and_the_devices", 1, {}),
        ("only_pinned_answers_are_sent_in_place", 1, {"PSLITE_VAN": "tcp"}),
        ("another_thread_sums_the_answered_pushes", 2, {"PSLITE_VAN": "tcp"}),
    ],
)
def test_the_fork_of_byteps(job, scenario, workers, settings):
    run(job(scenario, workers=workers, **settings))


def test_a_joint_node_has_an_office_for_each_role(job):
    started = job("a_joint_node_has_an_office_for_each_role", 0, 1, DMLC_NUM_SERVER="2")
    assert_succeed(started.start("joint"), started.start("server", 0), *started.others)


@pytest.mark.parametrize(
    ("van", "size"), [("shm", "4"), ("shm", "300000"), ("tcp", "300000"), ("zmq", "300000")]
)
def test_pushes_land_in_their_registered_buffers(job, van, size):
    run(job("pushes_land_in_their_registered_buffers", 1, 1, PSLITE_VAN=van, SIZE=size))


@pytest.mark.parametrize("van", ["shm", "tcp"])
def test_arrays_may_be_on_a_gpu(job, van):
    run(job("arrays_may_be_on_a_gpu", 1, 1, PSLITE_VAN=van))


def test_only_a_good_push_changes_the_default_handle(job):
    run(job("only_a_good_push_changes_the_default_handle", servers=1, workers=1))


def test_a_summing_server_refuses_another_type(job, build):
    started = job("a_worker_of_another_type_is_refused", servers=0, workers=1, DMLC_NUM_SERVER="1")
    started.others.append(started.start("server", command=[build / "bin/pslite", "serve"]))
    run(started)


def test_a_replacement_refuses_lost_values(job):
    settings = {"DMLC_NUM_SERVER": "2", "PSLITE_REJOIN_TIMEOUT": "3m"}
    started = job("a_replacement_refuses_lost_values", servers=0, workers=1, **settings)
    kept, killed = (started.start("server", rank) for rank in range(2))
    [worker] = started.start_workers()
    assert worker.stdout.readline() == "filled\n"
    killed.kill()
    assert worker.stdout.readline() == "noticed\n"
    replacement = started.start("server", 1)
    assert_succeed(worker, kept, replacement, *started.others)


@pytest.mark.parametrize("van", ["shm", "tcp", "zmq"])
def test_an_answer_is_what_the_array_held_at_response(job, van):
    run(job("an_answer_is_what_the_array_held_at_response", servers=1, workers=1, PSLITE_VAN=van))


def test_a_stopped_worker_costs_neither_a_wait_nor_a_copy_for_each_pull(job):
    scenario = "a_stopped_worker_costs_neither_a_wait_nor_a_copy_for_each_pull"
    started = job(scenario, servers=1, workers=1, PSLITE_PEER_TIMEOUT="3m")
    [worker], server = started.start_workers(), started.others[1]
    assert server.stdout.readline() == "asked\n"
    worker.send_signal(signal.SIGSTOP)
    let_go(server)
    assert server.stdout.readline() == "answered\n"
    worker.send_signal(signal.SIGCONT)
    assert_succeed(worker, *started.others)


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
    """Two jobs at once, since each takes the adapter's grace period of five seconds."""
    withheld = job("a_withheld_callback_is_no_hang", servers=1, workers=4)
    handled, *unhandled, stuck = withheld.start_workers()
    released, _ = job("a_round_ends_when_a_worker_is_lost", servers=1).start_workers()
    status, output, errors = outcome(released)
    assert (status, output) == (1, "released\n"), errors
    assert "worker 1" in errors
    for node in (handled, *withheld.others):
        status, output, errors = outcome(node)
        assert (status, output) == (1, "handled\n" if node is handled else ""), errors
        assert "not today" in errors.split("failed: ")[-1]
    for node in unhandled:
        status, output, errors = outcome(node)
        assert (status, output) == (1, "left\n"), errors
        assert "SetFailureHandle" in errors
    status, _, errors = outcome(stuck)
    assert status != 0
    assert "not today" in errors.split("terminat")[-1]


@pytest.mark.parametrize("status", [0, 1])
@pytest.mark.parametrize(
    "scenario",
    [
        "the_worker_exits_after_finalize_without_a_barrier",
        "the_worker_exits_and_a_destructor_finalizes",
    ],
)
def test_a_failure_status_fails_the_job(job, scenario, status):
    started = job(scenario, servers=1, workers=1, STATUS=str(status))
    for node in (*started.start_workers(), *started.others):
        ended, _, errors = outcome(node)
        assert ended == status, errors


def test_a_failure_status_takes_back_a_finalize(job):
    started = job("the_worker_exits_a_while_after_finalize", servers=1, workers=1, STATUS="1")
    assert outcome(*started.start_workers())[0] == 1
    status, _, errors = outcome(started.others[1])
    assert status == 1
    assert "interrupted" in errors


def test_a_worker_that_exits_early_and_well_is_no_loss(job):
    started = job("the_worker_exits_long_before_the_server", servers=1, workers=1)
    [worker] = started.start_workers()
    assert "waits to exit" in first_error(worker)
    assert_succeed(started.others[1], started.others[0], worker)


def test_a_start_without_threads_throws_a_failure(job):
    started = job("a_start_without_threads_throws_a_failure", servers=1)
    scheduler, server = started.others
    assert "waiting" in first_error(started.start("worker", 0))
    let_go(scheduler)
    assert scheduler.stdout.readline() == "limited\n"
    started.start("worker", 1)
    status, output, errors = outcome(scheduler)
    assert (status, output) == (1, "refused\n"), errors
    assert "ulimit -u" in errors
    assert outcome(server)[0] == 1


@pytest.mark.full
def test_a_full_queue_is_announced(job):
    started = job("a_full_queue_is_announced", servers=1, workers=1)
    [worker], server = started.start_workers(), started.others[1]
    assert "until its handler returns" in first_error(server)
    assert_succeed(server, worker)


def test_a_full_stderr_stops_no_handler(job):
    started = job("a_full_stderr_stops_no_handler", servers=1, workers=1)
    [worker] = started.start_workers()
    assert outcome(worker)[:2] == (0, "served\n")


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
    run(job("another_placement_is_refused", program=program))
