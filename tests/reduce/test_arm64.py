"""The loops for ARM64, cross-compiled and run in an emulator."""

import platform
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.full
@pytest.mark.skipif(platform.machine() == "aarch64", reason="the loops' own tests run on it")
def test_the_float16_instructions_of_arm64_give_the_same_bits(tmp_path):
    sources = [ROOT / "tests/reduce/portable_float16.c", ROOT / "src/reduce/loops.c"]
    options = ["-O2", "-static", f"-I{ROOT}/src", f"-I{ROOT}/include", "-o", tmp_path / "check"]
    subprocess.run(["aarch64-linux-gnu-gcc", *options, *sources], check=True)
    assert subprocess.check_output(["qemu-aarch64", tmp_path / "check"], text=True) == "0 wrong\n"
