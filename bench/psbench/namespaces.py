"""Network namespaces, which stand for hosts or keep a program off the network."""

import contextlib
import os
import shutil
from collections.abc import Iterator

from . import processes
from .model import Setup


def run(command: str) -> None:
    processes.run(command.split(), 0)


@contextlib.contextmanager
def namespace(suffix: str) -> Iterator[str]:
    """Yields the name of a new namespace that has only loopback."""
    name = f"pslite-bench-{os.getpid()}-{suffix}"
    run(f"ip netns add {name}")
    try:
        run(f"ip -n {name} link set lo up")
        yield name
    finally:
        run(f"ip netns delete {name}")


def inside(name: str, command: list[str]) -> list[str]:
    return ["ip", "netns", "exec", name, *command]


def lack(_: Setup) -> str | None:
    can_make_them = os.geteuid() == 0 and shutil.which("ip") and shutil.which("tc")
    return None if can_make_them else "network namespaces need root and iproute2"
