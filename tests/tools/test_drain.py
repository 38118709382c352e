"""The command line of `pslite drain`, and `pslite run` with servers that may leave. tests/faults
has the drains themselves."""

import os
import signal
import subprocess

import pytest
from faults.load import PUSHES, WORKER
from faults.process import PATIENCE, wait_until
from ports import held_port

# The workers count until the file $1 exists. Each server prints its rank and its process.
NODE = f"""
[ $DMLC_ROLE = server ] && echo $PSLITE_RANK $$ && exec "$0" serve --ready-file $1$PSLITE_RANK
(echo count {PUSHES} 5 1; until [ -e $1 ]; do sleep 0.05; done) | {WORKER} >$1.events
"""


@pytest.mark.parametrize(
    ("arguments", "words"),
    [([], "one server"), (["1", "2"], "one server"), (["x"], '"x"'), (["-p", "0", "1"], "--pid")],
)
def test_a_wrong_argument_is_explained(pslite, arguments, words):
    result = pslite("drain", *arguments)
    assert result.returncode == 2 and words in result.stderr


def test_a_missing_scheduler_is_a_failure(pslite):
    with held_port() as port:
        result = pslite("drain", 0, f"127.0.0.1:{port}")
    assert result.returncode == 1 and str(port) in result.stderr


@pytest.fixture
def launch(build, tmp_path):
    """Returns `pslite run` with three servers that serve, and their processes by rank."""
    program, jobs = build / "bin/pslite", []

    def start(**settings):
        command = [program, "run", "-s", "3", "--", "sh", "-c", NODE, program, tmp_path / "stop"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        jobs.append(subprocess.Popen(command, env=os.environ | settings, **pipes))
        servers = dict(map(int, jobs[0].stdout.readline().split()) for _ in range(3))
        wait_until(lambda: len(list(tmp_path.glob("stop?"))) == 3, "the servers are ready")
        return jobs[0], servers

    yield start
    for job in jobs:
        job.kill()
        job.communicate()


def test_run_lets_a_job_outlive_covered_and_drained_servers(launch, pslite, tmp_path):
    job, servers = launch(PSLITE_REPLICAS="2")
    os.kill(servers[0], signal.SIGKILL)
    assert any("goes on with the replicas of server 0" in line for line in job.stderr)
    assert pslite("drain", "--pid", servers[2], 1).returncode == 0
    (tmp_path / "stop").touch()
    errors = job.communicate(timeout=PATIENCE)[1]
    assert job.returncode == 0, errors
    assert "violation" not in (tmp_path / "stop.events").read_text()


def test_run_stops_its_servers_without_drains(launch):
    job, _ = launch()
    job.terminate()
    errors = job.communicate(timeout=PATIENCE)[1]
    assert job.returncode == -signal.SIGTERM
    assert "drain" not in errors and "still running" not in errors
