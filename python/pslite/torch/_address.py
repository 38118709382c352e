"""Finds a port for the scheduler in rank 0, and an address at which another host reaches it."""

import contextlib
import ipaddress
import os
import socket
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pslite import _core

LOOPBACK = "127.0.0.1"
_PATIENCE = 5.0
_MOST_TRIALS = 64  # at a time


def network_identity() -> str:
    """Equal in the processes that share a loopback interface."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        space = str(os.stat("/proc/self/ns/net").st_ino)
    except OSError:
        boot = space = ""
    # Machines that were restored from one snapshot differ only in their addresses.
    return f"{boot} {space} {sorted(_core.addresses())}"


def wildcard() -> str:
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def own_addresses(interfaces: Sequence[str]) -> list[str]:
    """Those that another host might reach, with those of the `interfaces` first."""
    found = [
        (name not in interfaces, address.is_link_local, address.version, str(address))
        for name, text in _core.addresses()
        if not (address := ipaddress.ip_address(text.partition("%")[0])).is_loopback
    ]
    return [entry[-1] for entry in sorted(found, key=lambda entry: entry[:-1])]


def _bind(host: str, port: int) -> socket.socket:
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if ":" in host:
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        bound.bind((host, port))
    except OSError:
        bound.close()
        raise
    return bound


def reserve(host: str, port: int, holds: contextlib.ExitStack) -> int:
    """Returns `port`, or any port for 0, and keeps it for the scheduler until `holds` is closed.
    Raises OSError if it is busy."""
    with contextlib.ExitStack() as taken:
        port = int(taken.enter_context(_bind(host, port)).getsockname()[1])
        # Two jobs can both bind a port on which neither listens yet, but only one can bind a name.
        taken.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0pslite-port-{port}")
        holds.enter_context(taken.pop_all())
    return port


@contextlib.contextmanager
def greeting(port: int, word: str) -> Iterator[None]:
    """Meanwhile, says `word` to whoever connects to the port."""

    def greet() -> None:
        while not is_over.is_set():
            with contextlib.suppress(OSError), listener.accept()[0] as caller:
                caller.sendall(word.encode())

    is_over = threading.Event()
    with _bind(wildcard(), port) as listener:
        listener.listen(socket.SOMAXCONN)
        thread = threading.Thread(target=greet, daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()


def _try(host: str, port: int, word: str) -> str | None:
    """The address that `host` stands for, if `word` is said there."""
    with (
        contextlib.suppress(OSError, UnicodeError),
        socket.create_connection((host, port), _PATIENCE) as call,
        call.makefile("rb") as heard,
    ):
        if heard.read(len(word)) == word.encode():
            return socket.getnameinfo(call.getpeername(), socket.NI_NUMERICHOST)[0]
    return None


def _with_scopes(address: str) -> list[str]:
    """A link-local IPv6 address may lie behind any of this host's interfaces."""
    if ":" not in address or not ipaddress.ip_address(address).is_link_local:
        return [address]
    return [f"{address}%{name}" for _, name in socket.if_nameindex()]


def reach(first: str | None, addresses: Sequence[str], port: int, word: str) -> str | None:
    """Of `first`, which may be a name, and then `addresses`: the first that greets with `word`."""
    if first and (found := _try(first, port, word)):
        return found
    hosts = [host for address in addresses for host in _with_scopes(address)]
    trials = ThreadPoolExecutor(_MOST_TRIALS)
    try:
        return next(filter(None, trials.map(lambda host: _try(host, port, word), hosts)), None)
    finally:
        trials.shutdown(wait=False, cancel_futures=True)
