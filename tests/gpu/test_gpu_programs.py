"""pslite-throughput with GPU buffers, on the mock driver."""

import json
import os
import subprocess

import pytest


@pytest.fixture
def run(build):
    def run_with_mock(*command, **variables):
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("DMLC_", "PSLITE_"))
        }
        environment.update(LD_LIBRARY_PATH=str(build / "tests/gpu-mock"), **variables)
        return subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=180, check=False
        )

    return run_with_mock


@pytest.mark.parametrize(
    ("van", "options", "copies"),
    [
        ("shm", "--handler sum", True),
        ("tcp", "--handler discard --server-memory cuda", False),
    ],
)
def test_values_on_a_gpu_are_verified(run, build, van, options, copies):
    work = f"--memory cuda --mode pushpull --size 1M --inflight 2 --seconds 0.05 --json {options}"
    job = [build / "bin/pslite", "run", "--", build / "bin/pslite-throughput"]
    result = run(*job, *work.split(), PSLITE_VAN=van)
    assert result.returncode == 0, result.stderr
    record = json.loads(result.stdout)
    assert record["verified"] is True
    assert record["memory"] == "cuda"
    assert (record["copied_bytes"] > 0) == copies


def test_without_a_gpu_there_is_one_line(run, build):
    result = run(build / "bin/pslite-throughput", "--memory", "cuda", CUDA_MOCK_FAIL="cuInit")
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1
    assert "needs an NVIDIA GPU" in result.stderr
