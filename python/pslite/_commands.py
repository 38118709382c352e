"""Commands: small messages from any node to one node, or to all nodes of a role."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from pslite import _core
from pslite._context import NodeContext
from pslite._errors import Error, c_text, log_failure
from pslite._peers import Role
from pslite._ticket import Callback, Reply, Ticket, new_ticket

Body: TypeAlias = bytes | bytearray | memoryview


@dataclass(eq=False, slots=True)
class Command:
    """A command that this node has received. Answer it exactly once, either in the handler or later
    from any thread."""

    role: Role
    """The role of the sender. A joint node sends as a worker."""
    rank: int
    """The rank of the sender in that role."""
    command: int
    body: bytes
    _handle: _core.Command = field(repr=False)

    def reply(self, body: Body = b"") -> None:
        """Answers the command with a copy of `body`."""
        _core.reply_command(self._handle, body)

    def reject(self, message: str) -> None:
        """Answers with an error: the sender's command fails with `message`."""
        if not _core.reject_command(self._handle, c_text(message)):
            raise Error("the command has been answered already")


def send(
    context: NodeContext,
    roles: Role,
    rank: int | None,
    app: int,
    command: int,
    body: Body,
    callback: Callback | None,
) -> Ticket[list[Reply]]:
    if rank is not None and rank < 0:
        raise ValueError(f"`rank` is {rank}, but must be a rank from 0, or None for every rank")
    replies: list[Reply] = []

    def store_reply(role: int, rank: int, body: bytes) -> None:
        bisect.insort(replies, Reply(Role(role), rank, body))

    ticket = new_ticket(context, None, replies, callback)
    ticket.replies = replies
    addressed_rank = _core.EVERY_RANK if rank is None else rank
    _core.send_command(ticket._handle, roles, addressed_rank, app, command, body, store_reply)
    return ticket


def serve(node: _core.Node, app: int, handler: Callable[[Command], object]) -> None:
    def call_handler(
        handle: _core.Command, role: int, rank: int, command: int, body: bytes
    ) -> None:
        try:
            handler(Command(Role(role), rank, command, body, handle))
        except BaseException as error:
            log_failure(f"the command handler of application {app}", error)
            _core.reject_command(handle, c_text(f"{type(error).__name__}: {error}"))

    _core.serve_commands(node, app, call_handler)
