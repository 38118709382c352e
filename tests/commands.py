"""Fixtures for tests that run commands. A conftest.py imports those that its folder needs."""

import os
import subprocess

import pytest
from faults.job import Job


def bare_environment():
    """Nothing of a job or a launcher that the tests themselves run under."""
    return {k: v for k, v in os.environ.items() if k in ("PATH", "HOME") or "SAN_OPTIONS" in k}


@pytest.fixture
def run():
    """Runs a command to its end. Keywords are its environment."""

    def run_command(*command, **settings):
        return subprocess.run(
            [str(word) for word in command],
            env=bare_environment() | {name: str(value) for name, value in settings.items()},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
        )

    return run_command


@pytest.fixture
def job():
    with Job("tcp") as started:
        yield started


@pytest.fixture
def need():
    def check(is_there, what):
        if not is_there:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")

    return check


@pytest.fixture(autouse=True)
def no_inherited_job(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("DMLC_", "PSLITE_")) and not name.startswith("PSLITE_TEST_"):
            monkeypatch.delenv(name)


@pytest.fixture
def pslite(build):
    """Runs the pslite command to its end. Keywords in capitals go to the environment."""

    def run(*arguments, timeout=180, **settings):
        return subprocess.run(
            [build / "bin/pslite", *map(str, arguments)],
            env={**os.environ, **settings},
            capture_output=True,
            text=True,
            timeout=timeout,
        )

    return run
