"""pslite-throughput with GPU buffers, on the mocks of CUDA and HIP."""

import json
import os
import subprocess

import pytest


@pytest.fixture
def run(build):
    def run_with_mock(*command, mock="gpu-mock", **variables):
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("DMLC_", "PSLITE_"))
        }
        environment.update(LD_LIBRARY_PATH=str(build / "tests" / mock), **variables)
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
@pytest.mark.parametrize("mock", ["gpu-mock", "hip-mock"])
def test_values_on_a_gpu_are_verified(run, build, van, options, copies, mock):
    work = f"--memory cuda --mode pushpull --size 1M --inflight 2 --seconds 0.05 --json {options}"
    job = [build / "bin/pslite", "run", "--", build / "bin/pslite-throughput"]
    result = run(*job, *work.split(), mock=mock, PSLITE_VAN=van)
    assert result.returncode == 0, result.stderr
    record = json.loads(result.stdout)
    assert record["verified"] is True
    assert record["memory"] == "cuda"
    assert (record["copied_bytes"] > 0) == copies


@pytest.mark.parametrize("mock", ["gpu-mock", "hip-mock"])
def test_without_a_gpu_there_is_one_line(run, build, mock):
    command = [build / "bin/pslite-throughput", "--memory", "cuda"]
    result = run(*command, mock=mock, CUDA_MOCK_FAIL="cuInit")
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1
    assert "needs a GPU" in result.stderr
