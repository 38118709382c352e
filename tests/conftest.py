"""What all tests in Python share: the build under test, and the `full` mark."""

import os
from pathlib import Path

import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("full") and not os.environ.get("PSLITE_TEST_FULL"):
        pytest.skip("runs under scripts/test --full")


@pytest.fixture(scope="session")
def build():
    """The CMake build folder, with the programs in bin/ and the tests' own in tests/bin/."""
    folder = os.environ.get("PSLITE_TEST_BUILD")
    if not folder:
        pytest.fail("set PSLITE_TEST_BUILD to a build folder, or use scripts/test", pytrace=False)
    return Path(folder).resolve()
