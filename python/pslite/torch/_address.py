"""Finds a port for the scheduler in rank 0, and an address at which other hosts can reach it."""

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
_CONNECT_TIMEOUT = 5.0
_MAX_PARALLEL_PROBES = 64


def network_identity() -> str:
    """Returns a string that is equal in all processes that share a loopback interface."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        namespace = str(os.stat("/proc/self/ns/net").st_ino)
    except OSError:
        boot = namespace = ""
    # Machines that were restored from one snapshot have the same boot id and namespace. Only their
    # addresses differ.
    return f"{boot} {namespace} {sorted(_core.addresses())}"


def wildcard() -> str:
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def own_addresses(interfaces: Sequence[str]) -> list[str]:
    """Returns this host's addresses other than loopback. The addresses of `interfaces` come
    first."""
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


def reserve(host: str, port: int, reservations: contextlib.ExitStack) -> int:
    """Reserves `port` for the scheduler until `reservations` is closed, and returns it. A `port` of
    0 means any free port. Raises OSError if the port is busy."""
    with contextlib.ExitStack() as taken:
        port = int(taken.enter_context(_bind(host, port)).getsockname()[1])
        # With SO_REUSEADDR, two jobs can bind the same port while neither listens. Only one can
        # bind the abstract Unix socket of that name, so that socket acts as a lock.
        taken.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0pslite-port-{port}")
        reservations.enter_context(taken.pop_all())
    return port


@contextlib.contextmanager
def answer_probes(port: int, job_id: str) -> Iterator[None]:
    """While the `with` block runs, sends `job_id` to every client that connects to the port."""

    def answer() -> None:
        while not is_stopped.is_set():
            with contextlib.suppress(OSError), listener.accept()[0] as client:
                client.sendall(job_id.encode())

    is_stopped = threading.Event()
    with _bind(wildcard(), port) as listener:
        listener.listen(socket.SOMAXCONN)
        thread = threading.Thread(target=answer, daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_stopped.set()
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()


def _probe(host: str, port: int, job_id: str) -> str | None:
    """Connects to `host`. Returns its numeric address if it sends `job_id`, and otherwise None."""
    with (
        contextlib.suppress(OSError, UnicodeError),
        socket.create_connection((host, port), _CONNECT_TIMEOUT) as connection,
        connection.makefile("rb") as stream,
    ):
        if stream.read(len(job_id)) == job_id.encode():
            return socket.getnameinfo(connection.getpeername(), socket.NI_NUMERICHOST)[0]
    return None


def _with_scopes(address: str) -> list[str]:
    """Returns the addresses to try. A link-local IPv6 address may be reachable through any
    interface of this host, so it is returned once for each interface."""
    if ":" not in address or not ipaddress.ip_address(address).is_link_local:
        return [address]
    return [f"{address}%{name}" for _, name in socket.if_nameindex()]


def find_reachable(
    first: str | None, addresses: Sequence[str], port: int, job_id: str
) -> str | None:
    """Returns the first address that sends `job_id` on the port, or None. It tries `first`, which
    may be a host name, and then `addresses`."""
    if first and (found := _probe(first, port, job_id)):
        return found
    hosts = [host for address in addresses for host in _with_scopes(address)]
    probes = ThreadPoolExecutor(_MAX_PARALLEL_PROBES)
    try:
        return next(filter(None, probes.map(lambda host: _probe(host, port, job_id), hosts)), None)
    finally:
        probes.shutdown(wait=False, cancel_futures=True)
