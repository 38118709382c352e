"""Finds the sockets on which one of our own nodes listens, and connects to them."""

import socket
import struct

ZEROMQ_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"NULL".ljust(52, b"\0")

_TCP_LISTENING = "0A"
_UNIX_LISTENING = 0x10000


def _rows(node, table):
    path = node.proc / "net" / table
    lines = path.read_text(errors="replace").splitlines()[1:] if path.exists() else []
    return [line.split() for line in lines]


def _ip_address(family, text):
    host, port = text.split(":")
    words = (int(host[i : i + 8], 16) for i in range(0, len(host), 8))
    return socket.inet_ntop(family, b"".join(struct.pack("=I", w) for w in words)), int(port, 16)


def listeners(node):
    """A (family, address) pair for each."""
    own = set(node.descriptors().values())
    found = [
        (family, _ip_address(family, row[1]))
        for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6))
        for row in _rows(node, table)
        if row[3] == _TCP_LISTENING and f"socket:[{row[9]}]" in own
    ]
    return found + [
        (socket.AF_UNIX, row[7].replace("@", "\0"))
        for row in _rows(node, "unix")
        if int(row[3], 16) & _UNIX_LISTENING and f"socket:[{row[6]}]" in own
    ]


def connect(family, address):
    """Returns None if the listener turns the connection away."""
    for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET)[: 1 + (family == socket.AF_UNIX)]:
        connection = socket.socket(family, kind)
        connection.settimeout(5)
        try:
            connection.connect(address)
        except OSError:
            connection.close()
        else:
            return connection
    return None
