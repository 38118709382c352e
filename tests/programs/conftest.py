import os
import subprocess

import pytest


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
