"""The arithmetic of rows for ARM64, cross-compiled and run in an emulator."""

import platform
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.full
@pytest.mark.skipif(platform.machine() == "aarch64", reason="the rows' own tests run on it")
def test_rows_have_the_same_bits_on_arm64(tmp_path):
    build = (ROOT / "src/CMakeLists.txt").read_text()
    options = re.search(r'row_math.c PROPERTIES COMPILE_OPTIONS\s+"(.*)"', build)[1].split(";")
    options += ["-static", "-DROW_DIGEST_PROGRAM", "-o", tmp_path / "check"]
    options += [f"-I{ROOT / folder}" for folder in ("src", "include", "tests")]
    sources = [ROOT / "tests/embedding/row_digest.c", ROOT / "src/embedding/row_math.c"]
    subprocess.run(["aarch64-linux-gnu-gcc", *options, *sources, "-lm"], check=True)
    subprocess.run(["qemu-aarch64", tmp_path / "check"], check=True)
