"""Key-value pushes and pulls, all-reduce and broadcast between the nodes of a training job."""

from pslite._commands import Command
from pslite._communicator import Communicator, Message
from pslite._core import version as __version__
from pslite._errors import Error
from pslite._group import Group
from pslite._node import Node, Registration, connect, start
from pslite._peers import Peer, Role
from pslite._publishing import Fetched
from pslite._server import Request, Round
from pslite._snapshot import ShardOperations, Shards
from pslite._status import JobStatus, Move, ServerStatus, status
from pslite._table import Table
from pslite._table_options import SGD, Adagrad, Adam, Normal, RowwiseAdagrad, Uniform, Zeros
from pslite._ticket import Reply, Ticket
from pslite._worker import Worker

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "Command",
    "Communicator",
    "Error",
    "Fetched",
    "Group",
    "JobStatus",
    "Message",
    "Move",
    "Node",
    "Normal",
    "Peer",
    "Registration",
    "Reply",
    "Request",
    "Role",
    "Round",
    "RowwiseAdagrad",
    "ServerStatus",
    "ShardOperations",
    "Shards",
    "Table",
    "Ticket",
    "Uniform",
    "Worker",
    "Zeros",
    "__version__",
    "connect",
    "start",
    "status",
]
