"""One command line starts a whole job, whose scheduler runs inside worker 0."""

import os
import shutil

import pytest
from faults.job import HOST
from faults.network import Namespace, Network
from faults.process import ROLES, assert_fails, assert_ok

MPIRUN = ("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none")


def assert_summed(result, workers):
    """Of the example `first`."""
    assert result.returncode == 0, result.stderr
    sums = " ".join(str(workers * value) for value in (1, 2, 3, 4))
    assert sorted(result.stdout.splitlines()) == [
        f"worker {r} pulled {sums}" for r in range(workers)
    ]


def start_tasks(job, roles, **settings):
    """As a launcher would. A Node's role is only the name that the test gives it."""
    job.settings = {"WORLD_SIZE": len(roles), "MASTER_ADDR": HOST, "DMLC_PS_ROOT_PORT": job.port}
    job.settings |= {"DMLC_NUM_SERVER": roles.count("server")} | settings
    return [job.launch(role, RANK=task, DMLC_ROLE=None) for task, role in enumerate(roles)]


def test_open_mpi_on_one_host(build, run, job, need):
    need(shutil.which("mpirun"), "Open MPI")
    mpirun = (*Namespace(job).prefix, *MPIRUN)
    assert_summed(run(*mpirun, "-n", 5, "-x", "DMLC_NUM_SERVER=2", build / "bin/first"), 3)
    assert_summed(run(*mpirun, "-n", 2, build / "bin/first"), 2)


@pytest.mark.full
def test_open_mpi_across_hosts(build, run, job, need, tmp_path):
    need(shutil.which("mpirun"), "Open MPI")
    first, second = Network(job, 2).hosts
    shell = tmp_path / "remote-shell"
    shell.write_text(
        f'#!/bin/sh\nshift\nexec {" ".join(second.prefix)} unshare --uts sh -c "hostname far; $*"\n'
    )
    shell.chmod(0o755)
    mpirun = (*first.prefix, *MPIRUN, "--mca", "plm_rsh_agent", shell, "-n", 4)
    mpirun += ("--host", f"{first.address}:2,{second.address}:2", "-x", "DMLC_NUM_SERVER=1")
    assert_summed(run(*mpirun, "-x", f"DMLC_PS_ROOT_URI={first.address}", build / "bin/first"), 3)
    result = run(*mpirun, build / "bin/first")
    assert result.returncode != 0
    assert "mpirun -x DMLC_PS_ROOT_URI=HOST" in result.stderr


def test_torchrun(build, run, job, need):
    python = os.environ.get("PSLITE_TEST_TORCH_PYTHON")
    need(python, "PyTorch, in PSLITE_TEST_TORCH_PYTHON")
    torchrun = (*Namespace(job).prefix, python, "-m", "torch.distributed.run", "--no-python")
    assert_summed(run(*torchrun, "--nproc-per-node", 3, build / "bin/first"), 3)


def test_slurms_variables_across_hosts(job):
    hosts = Network(job, 2).hosts
    job.settings = {
        "SLURM_JOB_ID": 4711,
        "SLURM_STEP_ID": 0,
        "SLURM_STEP_NUM_TASKS": 4,
        "SLURM_STEP_NUM_NODES": 2,
        "SLURM_STEP_NODELIST": "10.77.0.[1-2]",
        "DMLC_NUM_SERVER": 2,
    }
    roles = ["worker", "worker", "server", "server"]
    nodes = [
        hosts[task % 2].launch(role, SLURM_PROCID=task, DMLC_ROLE=None)
        for task, role in enumerate(roles)
    ]
    assert [node.await_start()["rank"] for node in nodes] == [0, 1, 0, 1]
    for worker in nodes[:2]:
        for server in nodes[2:]:
            assert_ok(worker.push(server))
    for node in nodes:
        node.tell("finish")
    for node in nodes:
        assert_ok(node.expect("finish"))


def test_the_embedded_scheduler_holds_up_no_barrier_and_rejects_commands(job):
    nodes = start_tasks(job, ["worker", "worker", "server"], PSLITE_TOKEN="sesame")
    for node in nodes:
        node.await_start()
        node.tell("barrier", sum(ROLES.values()))
    for node in nodes:
        assert_ok(node.expect("barrier"))
    assert_fails(nodes[1].ask("command", ROLES["scheduler"], 0), "REJECTED", "inside worker 0")


def test_when_worker_0_leaves_the_others_hear_why(job):
    first, second, server = start_tasks(job, ["worker", "worker", "server"])
    for node in (first, second, server):
        node.await_start()
    assert_ok(first.ask("leave"))
    second.await_log("worker 0 at 127.0.0.1 was lost: it left the job: it was told to leave")
    second.await_log("it ran inside worker 0, which has left")
    assert_ok(second.push(server))


def test_a_start_that_times_out_ends_the_scheduler_too(job):
    job.settings = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": HOST, "DMLC_PS_ROOT_PORT": job.port}
    alone = job.launch("joint", PSLITE_START_TIMEOUT=2)
    assert_fails(alone.expect("start"), "TIMED_OUT", "did not start within 2 s")


def test_a_busy_port_fails_worker_0(job):
    job.start()
    intruder = job.launch("joint", RANK=0, WORLD_SIZE=1, DMLC_NUM_WORKER=None)
    assert_fails(intruder.expect("start"), "SYSTEM", "The port is busy")
    job.exchange_and_finish()


def test_one_launch_can_run_one_job_after_another(build, run, job, need):
    need(shutil.which("mpirun"), "Open MPI")
    script = 'for round in 1 2 3 4 5; do "$0" || exit; done'
    result = run(*Namespace(job).prefix, *MPIRUN, "-n", 3, "sh", "-c", script, build / "bin/first")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("pulled 3 6 9 12") == 15
