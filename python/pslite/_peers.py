"""The nodes of a job: their roles, their states, and the callbacks that report their changes."""

import enum
from collections.abc import Callable
from typing import NamedTuple

from pslite import _core
from pslite._context import NodeContext
from pslite._errors import check_callable, log_failure


class Role(enum.IntFlag):
    """The roles of a node, as flags. A joint node is both a server and a worker."""

    SCHEDULER = 1
    SERVER = 2
    WORKER = 4
    GUEST = 8


class Peer(NamedTuple):
    """What Node.peer() knows about one node of the job."""

    address: str
    van: str | None
    """The transport of the link to that node, such as "tcp". None if there is no link."""
    state: str
    """One of "alive", "lost" and "finished"."""
    incarnation: int
    """0 for the first node of that rank, 1 for its first replacement, and so on."""
    lacks_values: bool = False
    """Whether the node is a server that started in place of one whose values were lost."""


def make_watcher(
    context: NodeContext, callback: Callable[..., object], argument: str
) -> Callable[..., None]:
    """Returns a function that a thread of the library may call. It queues a call of `callback`,
    with the same arguments, for the node's callback thread. Errors call `callback` by the name
    `argument`."""
    check_callable(callback, argument)
    context.start_callbacks()

    def watcher(*change: object) -> None:
        def run() -> None:
            try:
                callback(*change)
            except BaseException as error:
                log_failure(f"the `{argument}` callback", error)

        _core.queue_callback(_core.new_ticket(context.node, None, run))

    return watcher


def without_guests(
    watcher: Callable[[int, str], None], worker_count: int
) -> Callable[[int, str], None]:
    """Returns a watcher that passes on only the changes of workers."""
    return lambda rank, state: watcher(rank, state) if rank < worker_count else None
