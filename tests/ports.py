"""Ports for the listeners of a test."""

import contextlib
import socket


@contextlib.contextmanager
def held_port():
    """Bound without listening, a socket keeps the port from all but a listener that names it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        yield holder.getsockname()[1]
