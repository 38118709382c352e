"""Installs the Python packages that some cases need, when the first such case runs."""

import functools

from . import processes
from .model import ROOT

INSTALL_SECONDS = 3600


@functools.cache
def install_pslite() -> list[str]:
    """Returns the Python that has PyTorch, and the folder with pslite's package."""
    return processes.run([str(ROOT / "bench/torch/install")], INSTALL_SECONDS).splitlines()


@functools.cache
def install_peers() -> list[str]:
    """Returns the same Python, and the folder with NIXL and Mooncake."""
    python, _ = install_pslite()
    folder = processes.run([str(ROOT / "bench/python/install"), python], INSTALL_SECONDS)
    return [python, folder.strip()]
