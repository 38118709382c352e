"""ps-lite's interface beside other libraries' LOG and CHECK."""

import subprocess

import pytest

GLOG, DMLC = "<glog/logging.h>", "<dmlc/logging.h>"
WITHOUT_DMLC = "-DPSLITE_USE_DMLC_CORE=0"
CATCH_DMLC = "-DCAUGHT=dmlc::Error"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.full)


# glog starts a warning with W, and the others start a line with the time in brackets.
@pytest.mark.parametrize(
    ("flags", "start"),
    [
        ([f"-DBEFORE={GLOG}", "-DPSLITE_BYTEPS_NAMES=0"], "W"),
        slow([f"-DAFTER={GLOG}", WITHOUT_DMLC], "W"),
        ([f"-DAFTER={DMLC}", CATCH_DMLC, "-DCOMPARES_ITERATORS"], "["),
        slow([f"-DAFTER={GLOG}"], "W"),
        slow([f"-DBEFORE={DMLC}", CATCH_DMLC], "["),
        slow([f"-DBEFORE={DMLC}", WITHOUT_DMLC, CATCH_DMLC], "["),
        slow(["-DBEFORE=<syslog.h>", WITHOUT_DMLC, "-DNDEBUG", "-std=c++20"], "["),
        slow(["-DDMLC_USE_GLOG=1", CATCH_DMLC], "W"),
        slow(["-DDMLC_USE_GLOG=1", WITHOUT_DMLC, CATCH_DMLC], "W"),
    ],
)
def test_a_program_keeps_its_own_logging(compiled, flags, start):
    program = compiled(["logging.cc"], *flags, "-lglog")
    done = subprocess.run([program], capture_output=True, text=True, check=True, timeout=60)
    assert "the array is empty" in done.stdout
    [line] = [line for line in done.stderr.splitlines() if "an array: [2]: 7 7" in line]
    assert line.startswith(start)
