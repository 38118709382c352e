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
