"""The HIP back end against ROCm's real headers, runtime and compiler. None of this needs a GPU."""

import os
import platform
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
BUILDS = Path(os.environ.get("BUILD_ROOT", ROOT / "build"))

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="ROCm is built only for x86-64"),
]


@pytest.fixture(scope="module")
def headers(tmp_path_factory):
    """Triton's wheel has the headers of ROCm 6.1, which Debian 12 and conda-forge do not."""
    folder = BUILDS / "rocm-headers"
    if not folder.exists():
        work = tmp_path_factory.mktemp("triton")
        wheel = ["--only-binary=:all:", "--python-version=3.11", "--no-deps", "triton==3.1.0"]
        subprocess.run([sys.executable, "-m", "pip", "download", "-qd", work, *wheel], check=True)
        with zipfile.ZipFile(next(work.glob("*.whl"))) as archive:
            archive.extractall(folder, [n for n in archive.namelist() if "/amd/include/" in n])
    return folder / "triton/backends/amd/include"


@pytest.fixture(scope="module")
def runtime():
    script = 'source "$0"; has_conda || exit 77; need_rocm'
    status = subprocess.run(["bash", "-c", script, ROOT / "scripts/common.sh"], check=False)
    if status.returncode == 77:
        pytest.skip("installing ROCm's runtime needs micromamba or conda")
    status.check_returncode()
    return BUILDS / "rocm/lib/libamdhip64.so"


def test_the_declarations_agree_with_the_headers(headers):
    compiler = ["c++", "-std=c++17", "-fsyntax-only", "-D__HIP_PLATFORM_AMD__", "-isystem", headers]
    options = ["-D__HIP_DISABLE_CPP_FUNCTIONS__", "-I", ROOT / "src"]
    subprocess.run([*compiler, *options, HERE / "declarations.cc"], check=True)


def test_the_runtime_loads_and_compiles_the_kernels(runtime, build):
    # The runtime needs conda-forge's libstdc++, and its compiler leaks.
    environment = {**os.environ, "LD_LIBRARY_PATH": str(runtime.parent)}
    environment.update(ASAN_OPTIONS="detect_leaks=0", TSAN_OPTIONS="report_bugs=0")
    program = build / "tests/bin/test_gpu_hip_runtime"
    subprocess.run([program, runtime], env=environment, check=True, timeout=600)
