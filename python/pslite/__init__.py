"""Key-value pushes and pulls, all-reduce and broadcast between the nodes of a training job."""

from pslite._commands import Command
from pslite._core import version as __version__
from pslite._errors import Error
from pslite._group import Group
from pslite._node import Node, Registration, start
from pslite._peers import Peer, Role
from pslite._server import Request, Round
from pslite._ticket import Reply, Ticket
from pslite._worker import Worker

__all__ = [
    "Command",
    "Error",
    "Group",
    "Node",
    "Peer",
    "Registration",
    "Reply",
    "Request",
    "Role",
    "Round",
    "Ticket",
    "Worker",
    "__version__",
    "start",
]
