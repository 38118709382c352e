"""`pslite status` against jobs of real processes."""

import json
import socket
import subprocess
import sys
from decimal import Decimal

import pytest
from faults.job import HOST, MIB
from faults.network import Namespace
from faults.process import NEVER_ANSWER, ROLES, assert_ok, wait_until


class Observer:
    def __init__(self, build, run, job):
        self.command = (build / "bin/pslite", "status")
        self._run = run
        self._job = job

    def ask(self, *arguments, **settings):
        return self._run(*self.command, *arguments, **self._job.settings | settings)

    def text(self):
        result = self.ask()
        assert result.returncode == 0, result.stderr
        return result.stdout

    def until(self, condition):
        """On a busy machine any node may miss a survey, so no single answer is relied on."""
        seen = []

        def holds():
            result = self.ask("--json")
            seen.append(json.loads(result.stdout) if result.returncode == 0 else result.stderr)
            return result.returncode == 0 and condition(seen[-1])

        try:
            wait_until(holds, "the status is as expected")
        except AssertionError as error:
            raise AssertionError(f"the last status was {seen[-1]}") from error
        return seen[-1]

    def until_all_answer(self, condition=lambda status: True):
        return self.until(lambda s: all(n["counters"] for n in s["nodes"][1:]) and condition(s))

    def until_waiting(self, kind, *stragglers):
        """Returns whom the wait of that kind is for."""
        status = self.until(
            lambda s: (
                names(s["stragglers"]) == [*stragglers]
                and kind in (wait["kind"] for wait in s["waits"])
            )
        )
        return next(names(wait["for"]) for wait in status["waits"] if wait["kind"] == kind)

    def until_it_says(self, *phrases):
        wait_until(lambda: all(map(self.text().__contains__, phrases)), f"it says {phrases}")


def names(parties):
    return [f"{party['role']} {party['rank']}" for party in parties]


@pytest.fixture
def status(build, run, job):
    return Observer(build, run, job)


def test_it_shows_each_node_of_a_running_job(job, status):
    job.start(2, 2, PSLITE_JOB_ID='a "quoted" job\\')
    job.start_traffic(pause_ms=5)
    seen = status.until_all_answer(lambda s: all(n["rates"]["requests"] for n in s["nodes"][1:]))
    assert (seen["phase"], seen["servers"], seen["workers"]) == ("running", 2, 2)
    assert '"quoted"' in seen["job_id"]
    nodes = [job.scheduler, *job.workers, *job.servers]
    assert [(n["role"], n["pid"]) for n in seen["nodes"]] == [
        (node.role, node.process.pid) for node in nodes
    ]
    for shown, node in zip(seen["nodes"][1:], nodes[1:], strict=True):
        assert shown[f"{node.role}_rank"] == node.rank
        assert (shown["host"], shown["address"]) == (socket.gethostname(), HOST)
        assert shown["vans"] == {"tcp": 2}
        assert shown["version"] == seen["nodes"][0]["version"] != ""
        assert shown["rates"]["sent_bytes"] > 0
        assert shown["counters"]["pool_size"] > 0
    status.until_it_says("worker 1", "tcp:2", "The servers' load is")
    job.assert_undisturbed()
    job.finish()


def test_json_keeps_a_node_whose_host_name_is_not_utf8(job, status, need, run):
    need(run("unshare", "--uts", "true").returncode == 0, "a UTS namespace")
    rename = "import os, socket, sys; socket.sethostname(b'n\\xff')\n"
    rename += "os.execv(sys.argv[1], sys.argv[1:])"
    job.configure(1, 1)
    nodes = [job.launch("scheduler"), job.launch("server")]
    nodes.append(job.launch("worker", ("unshare", "--uts", sys.executable, "-c", rename)))
    job.gather(nodes)
    seen = status.until_all_answer()
    assert [node["role"] for node in seen["nodes"]] == ["scheduler", "worker", "server"]
    assert seen["nodes"][1]["host"] == "n\\xff"  # the library escapes it


def test_json_has_six_significant_digits(job, status):
    job.start()
    reals = []
    wait_until(
        lambda: json.loads(status.ask("--json").stdout, parse_float=reals.append) and reals,
        "the job's age has a fraction",
    )
    assert all(len(Decimal(real).as_tuple().digits) <= 6 for real in reals), reals


def test_it_counts_requests_and_weighs_the_servers(job, status):
    job.start(2, 1)
    (worker,) = job.workers
    assert_ok(worker.push(job.servers[0], size=MIB))
    assert_ok(worker.push(job.servers[1], size=MIB, count=3))
    seen = status.until_all_answer(
        lambda s: not any(n["counters"]["requests_open"] for n in s["nodes"][1:])
    )
    counters = [node["counters"] for node in seen["nodes"][1:]]
    assert [c["requests"] for c in counters] == [4, 1, 3]
    assert [c["served_requests"] for c in counters] == [0, 1, 3]
    assert not any(c["requests_in_flight"] or c["requests_in_handler"] for c in counters)
    assert (seen["busiest_server"], seen["imbalance"]) == (1, pytest.approx(1.5, abs=0.01))
    assert seen["waits"] == seen["stragglers"] == []
    status.until_it_says("uneven: server 1 has moved 1.50 times the mean", "75%")


def test_it_shows_guests(job, status):
    job.start()
    guest = job.connect()
    (seen,) = status.until(lambda s: s["guests"])["guests"]
    assert (seen["role"], seen["worker_rank"], seen["pid"]) == ("guest", 1, guest.process.pid)
    status.until_it_says("guest 1")


def test_it_names_the_ranks_that_are_missing_at_the_start(job, status):
    job.configure(1, 3)
    job.launch("scheduler")
    job.launch("worker", PSLITE_RANK=0)
    job.launch("worker", PSLITE_RANK=2)
    assert status.until_waiting("start", "worker 1", "server 0") == ["worker 1", "server 0"]
    job.launched[1].await_log("2 of 3 workers have joined; worker 1 has not")
    job.launch("worker", PSLITE_RANK=1)
    job.launch("server")
    job.gather(job.launched)


def test_it_counts_the_missing_nodes_where_ranks_are_not_chosen(job, status):
    job.configure(1, 3)
    for role in ("scheduler", "server", "worker"):
        job.launch(role)
    status.until(lambda s: len(s["nodes"]) == 3)
    status.until_it_says("The start has waited", "for 2 more workers.")
    job.launch("worker")
    job.launch("worker")
    job.gather(job.launched)


def test_it_names_the_straggler_of_a_barrier_and_of_the_finish(job, status):
    job.start(1, 3)
    first, late, last = job.workers
    for worker in (first, last):
        worker.tell("barrier", ROLES["worker"])
    assert status.until_waiting("barrier", "worker 1") == ["worker 1"]
    status.until_it_says(f"Straggler: worker 1 (process {late.process.pid} on ")
    assert_ok(late.ask("barrier", ROLES["worker"]))
    for node in job.nodes(but=[last]):
        node.tell("finish")
    assert status.until_waiting("finish", "worker 2") == ["worker 2"]
    assert_ok(last.ask("finish"))


def test_it_names_the_worker_that_a_round_lacks(job, status):
    job.start(1, 3)
    first, late, last = job.workers
    for worker in (first, last):
        worker.send(job.servers[0], command=NEVER_ANSWER, count=2)
    assert status.until_waiting("round", "worker 1") == ["worker 1"]
    late.send(job.servers[0], command=NEVER_ANSWER)
    status.until_all_answer(lambda s: s["nodes"][-1]["counters"]["requests_open"] == 5)
    assert status.until_waiting("round", "worker 1") == ["worker 1"]
    late.send(job.servers[0], command=NEVER_ANSWER)
    assert status.until_waiting("reply", "server 0") == ["server 0"]


def test_a_worker_held_up_by_a_handler_is_not_the_straggler(job, status):
    job.start(2, 2)
    early, held_up = job.workers
    early.tell("barrier", ROLES["worker"])
    held_up.send(job.servers[1], command=1_000_000)
    assert status.until_waiting("handler", "server 1") == ["server 1"]
    assert status.until_waiting("barrier", "server 1") == ["worker 1"]
    for node in job.launched:
        node.kill()


def test_it_names_a_frozen_node_and_then_its_loss(job, status):
    job.start(2, 1)
    victim = job.servers[1]
    victim.freeze()
    assert status.until_waiting("silence", "server 1") == ["server 1"]
    victim.thaw()
    status.until_all_answer(lambda s: not s["waits"])
    victim.kill()
    lost = status.until(lambda s: s["nodes"][-1]["state"] == "lost")["nodes"][-1]
    assert "connection to the scheduler closed" in lost["loss"]


def test_it_shows_a_step_down(job, status):
    job.configure(1, 1, PSLITE_VAN="rdma,tcp", PSLITE_RDMA_DEVICE="absent0")
    job.gather(job.launch_all())
    status.until_all_answer(lambda s: any("rdma" in step for step in s["nodes"][1]["steps_down"]))
    status.until_it_says("Step down on worker 0")


def test_it_needs_the_jobs_token(job, status, run):
    job.start(PSLITE_TOKEN="sesame")
    assert "sesame" not in status.text()
    for token, words in (("", ".pslite-token"), ("barley", "not the job's")):
        result = status.ask(PSLITE_TOKEN=token)
        assert (result.returncode, result.stdout) == (1, "")
        assert words in result.stderr
    assert "worker 0" in run(*status.command, f"{HOST}:{job.port}", PSLITE_TOKEN="sesame").stdout
    job.exchange_and_finish()


def test_it_finds_a_job_through_one_of_its_processes(job, status, run, tmp_path):
    (tmp_path / "token").write_text("sesame")
    host = Namespace(job)
    job.settings = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": 1, "SLURM_JOB_ID": 7}
    prefix = (*host.prefix, "env", "--chdir", tmp_path)
    tasks = [job.launch("joint", prefix, SLURM_PROCID=n, PSLITE_TOKEN_FILE="token") for n in (0, 1)]
    for task in tasks:
        task.await_start()
    result = run(*host.prefix, *status.command, "--pid", tasks[1].process.pid, PSLITE_TOKEN="stale")
    assert (result.returncode, result.stderr) == (0, "")
    assert "Job 7 at 127.0.0.1:2" in result.stdout
    assert "joint 1" in result.stdout
    assert "cannot read the environment" in run(*status.command, "--pid", 2**31 - 1).stderr


def test_it_says_why_it_has_no_answer(job, status, run):
    unnamed = run(*status.command).stderr
    assert "set DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT" in unnamed
    assert "--pid" in unnamed
    assert run(*status.command, "--watch", "2").returncode == 2
    assert run(*status.command, "--watch=soon").returncode == 2
    result = status.ask()
    assert result.returncode == 1
    assert f"no scheduler can be reached at {HOST}:{job.port}" in result.stderr
    job.start()
    job.scheduler.freeze()
    assert "did not answer in time" in status.ask("--timeout", "0.3").stderr
    job.scheduler.thaw()
    job.exchange_and_finish()


def test_a_watch_ends_with_the_job(job, status):
    job.start()
    with subprocess.Popen(
        [*status.command, "--watch=0.05", "--json", f"{HOST}:{job.port}"],
        env={},
        stdout=subprocess.PIPE,
        text=True,
    ) as watch:
        try:
            for _ in range(3):
                assert json.loads(watch.stdout.readline())["phase"] == "running"
            job.finish()
            watch.communicate(timeout=120)
            assert watch.returncode == 0
        finally:
            watch.kill()
