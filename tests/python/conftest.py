"""Installs the package once with pip, in an environment that also sees PyTorch.

The tests import it from there too, though pytest runs in another Python: it has the stable ABI.
"""

import contextlib
import importlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from faults.network import Network
from processes import PATIENCE, ROOT, Script, job_settings
from servers import Job
from torch_jobs import Ranks


@pytest.fixture(autouse=True)
def no_inherited_job(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("DMLC_", "PSLITE_")) and not name.startswith("PSLITE_TEST_"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def base_python():
    python = os.environ.get("PSLITE_TEST_TORCH_PYTHON")
    if not python:
        refuse = pytest.fail if os.environ.get("CI") else pytest.skip
        refuse("set PSLITE_TEST_TORCH_PYTHON to a Python with PyTorch, or use scripts/test")
    return python


@pytest.fixture(scope="session")
def install(base_python, tmp_path_factory):
    """Installs `source` in a new environment, and returns that one's bin folder."""

    def run(source, *options):
        venv = tmp_path_factory.mktemp("venv")
        make = [base_python, "-m", "venv", "--system-site-packages", "--without-pip", venv]
        subprocess.run(make, check=True)
        pip = [venv / "bin/python", "-m", "pip", "install", "--quiet", *options, source]
        subprocess.run(pip, check=True, timeout=1200)
        return venv / "bin"

    return run


@pytest.fixture(scope="session")
def installed(install):
    folder = Path(os.environ.get("BUILD_ROOT", ROOT / "build")) / "wheel"
    return install(ROOT, "-Ccmake.build-type=Debug", f"-Cbuild-dir={folder}")


@pytest.fixture(scope="session")
def pslite(installed):
    """The installed package."""
    (packages,) = installed.parent.glob("lib/python*/site-packages")
    sys.path.insert(0, str(packages))
    return importlib.import_module("pslite")


@pytest.fixture
def start_job(pslite):
    """Starts joint nodes in this process, and returns them by rank."""
    started = []

    def start(count=1, **settings):
        settings = job_settings(count, **settings)
        with ThreadPoolExecutor(count) as threads:
            nodes = list(
                threads.map(lambda rank: pslite.start(PSLITE_RANK=rank, **settings), range(count))
            )
        started.extend(nodes)
        return nodes

    yield start
    for node in reversed(started):
        node.leave()


@pytest.fixture
def script(installed, tmp_path):
    """Starts Python code as a process. Keywords go to its environment."""
    started = []

    def start(code, **settings):
        started.append(Script(installed / "python", code, tmp_path, settings))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate(timeout=PATIENCE)


@pytest.fixture
def job(pslite, installed):
    with contextlib.closing(Job(pslite, installed)) as job:
        yield job


@pytest.fixture(scope="session")
def ranks(installed, tmp_path_factory):
    with contextlib.closing(Ranks(installed / "python", tmp_path_factory.mktemp("logs"))) as ranks:
        yield ranks


@pytest.fixture
def network():
    """Two hosts that are network namespaces."""
    with contextlib.ExitStack() as cleanup:
        yield Network(SimpleNamespace(cleanup=cleanup, settings={}), 2)


@pytest.fixture
def hosts(network):
    return network.hosts
