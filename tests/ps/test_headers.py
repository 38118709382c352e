"""The face beside other libraries' LOG and CHECK."""

import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
INCLUDE = HERE.parents[1] / "include"
GLOG, DMLC = "<glog/logging.h>", "<dmlc/logging.h>"
WITHOUT_DMLC = "-DPSLITE_USE_DMLC_CORE=0"
CATCH_DMLC = "-DCAUGHT=dmlc::Error"


def compile_with(*arguments):
    flags = ["-Wall", "-Wextra", "-Wshadow", "-Werror", f"-I{INCLUDE}", f"-I{INCLUDE}/ps/fallback"]
    subprocess.run(["c++", *flags, *arguments], check=True, timeout=600)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.full)


# glog starts a warning with W, and the others start a line with the time in brackets.
@pytest.mark.parametrize(
    ("flags", "start"),
    [
        ([f"-DBEFORE={GLOG}"], "W"),
        ([f"-DAFTER={GLOG}", WITHOUT_DMLC], "W"),
        ([f"-DAFTER={DMLC}", CATCH_DMLC], "["),
        slow([f"-DAFTER={GLOG}"], "W"),
        slow([f"-DBEFORE={DMLC}", CATCH_DMLC], "["),
        slow([f"-DBEFORE={DMLC}", WITHOUT_DMLC, CATCH_DMLC], "["),
        slow(["-DBEFORE=<syslog.h>", WITHOUT_DMLC, "-DNDEBUG", "-std=c++20"], "["),
        slow(["-DDMLC_USE_GLOG=1", CATCH_DMLC], "W"),
        slow(["-DDMLC_USE_GLOG=1", WITHOUT_DMLC, CATCH_DMLC], "W"),
    ],
)
def test_a_program_keeps_its_own_logging(tmp_path, flags, start):
    program = tmp_path / "logging"
    compile_with("-std=c++11", *flags, HERE / "logging.cc", "-lglog", "-o", program)
    done = subprocess.run([program], capture_output=True, text=True, check=True, timeout=60)
    assert "the array is empty" in done.stdout
    [line] = [line for line in done.stderr.splitlines() if "an array: [2]: 7 7" in line]
    assert line.startswith(start)
