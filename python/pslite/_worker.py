"""Pushing and pulling."""

import enum
import functools
from typing import Any

import numpy as np

from pslite import _core
from pslite._buffers import NOTHING, Element, Numbers, Tensor, as_uint64, choice, stream_for
from pslite._ticket import Callback, Link, Ticket


class Kind(enum.IntEnum):
    PUSH = 0
    PULL = 1
    PUSH_PULL = 2
    ROUND = 3


class Spread(enum.IntEnum):
    """How keys are placed on the servers."""

    HASH = 0
    RANGE = 1
    RANK = 2  # the key is the server's rank

    @staticmethod
    def of(placement: str) -> "Spread":
        return Spread(choice(placement, "placement", ("hash", "range")))


class Issuer:
    def __init__(self, link: Link, handle: int, element: Element) -> None:
        self._link, self._handle, self._element = link, handle, element

    def _transfer(
        self,
        kind: Kind,
        keys: Numbers,
        values: Tensor,
        lengths: Numbers | None,
        out: Tensor,
        out_lengths: Numbers | None,
        command: int,
        priority: int,
        deadline: float | None,
        stream: int | None,
        callback: Callback | None,
    ) -> Ticket[Any]:
        element = self._element
        key_array = as_uint64(keys, "keys")
        count = key_array.size
        pushed = pushed_lengths = pulled = pulled_lengths = NOTHING
        if kind != Kind.PULL:
            pushed = element.span(values, "values", stream)
            lengths = None if lengths is None else as_uint64(lengths, "lengths")
            pushed_lengths = element.lengths(lengths, "lengths", count, pushed)
        if out is not None:
            pulled = element.span(out, "out", stream, writable=True)
            out_lengths = lengths if out_lengths is None else out_lengths
            name = "lengths" if kind == Kind.PULL else "out_lengths"
            pulled_lengths = element.lengths(out_lengths, name, count, pulled)
        elif out_lengths is not None:
            raise ValueError("the lengths of an answer need an `out` to lie in")

        buffers = (key_array, pushed, pushed_lengths, pulled, pulled_lengths)
        ticket = Ticket(self._link, buffers, out, callback)
        is_sized = out is None and kind in (Kind.PULL, Kind.PUSH_PULL)
        if is_sized:
            ticket._size_answer(element.carrier, count)
        keys_address = _core.address_of(key_array)
        _core.transfer(
            ticket._handle,
            self._handle,
            kind,
            keys_address,
            count,
            pushed.address,
            pushed.size,
            pushed_lengths.address,
            # An empty tensor may have no address, which would ask the library for a buffer.
            0 if out is None else pulled.address or keys_address,
            pulled.size,
            pulled_lengths.address,
            is_sized,
            command,
            priority,
            seconds_or_never(deadline),
            stream_for(stream, pushed, pulled),
        )
        return ticket


def seconds_or_never(deadline: float | None) -> float:
    if deadline is not None and not deadline > 0:
        raise ValueError(f"`deadline` is {deadline}, but must be above 0 seconds, or None")
    return deadline or 0.0


class Worker(Issuer):
    """A worker node's handle on one application; see Node.worker.

    Values lie back to back in the order of the keys. `lengths` count elements; without them, all
    keys have the same number. `command` goes to the handler, and a higher `priority` goes first.
    After `deadline` seconds a request fails. It waits for the work queued on the CUDA `stream`, by
    default PyTorch's current one. `callback` gets the ticket when that is complete.
    """

    def __init__(
        self, link: Link, app: int, element: Element, spread: Spread, servers: int
    ) -> None:
        super().__init__(link, _core.open(link.node, False, app, spread, element.name), element)
        self._app, self._servers = app, range(servers)

    def push(
        self,
        keys: Numbers,
        values: Tensor,
        *,
        lengths: Numbers | None = None,
        command: int = 0,
        priority: int = 0,
        deadline: float | None = None,
        stream: int | None = None,
        callback: Callback | None = None,
    ) -> Ticket[None]:
        """Sends values to the servers that hold the keys."""
        options = command, priority, deadline, stream, callback
        return self._transfer(Kind.PUSH, keys, values, lengths, None, None, *options)

    def pull(
        self,
        keys: Numbers,
        out: Tensor = None,
        *,
        lengths: Numbers | None = None,
        command: int = 0,
        priority: int = 0,
        deadline: float | None = None,
        stream: int | None = None,
        callback: Callback | None = None,
    ) -> Ticket[Tensor]:
        """Fetches values into `out`, or else into a new NumPy array of whatever size they have."""
        options = command, priority, deadline, stream, callback
        return self._transfer(Kind.PULL, keys, None, None, out, lengths, *options)

    def push_pull(
        self,
        keys: Numbers,
        values: Tensor,
        out: Tensor = None,
        *,
        lengths: Numbers | None = None,
        out_lengths: Numbers | None = None,
        command: int = 0,
        priority: int = 0,
        deadline: float | None = None,
        stream: int | None = None,
        callback: Callback | None = None,
    ) -> Ticket[Tensor]:
        """Both in one round trip. `out` may be `values`; its lengths default to `lengths`."""
        options = command, priority, deadline, stream, callback
        return self._transfer(Kind.PUSH_PULL, keys, values, lengths, out, out_lengths, *options)

    def restore(
        self,
        keys: Numbers,
        values: Tensor,
        lengths: Numbers | None = None,
        *,
        deadline: float | None = None,
        stream: int | None = None,
        callback: Callback | None = None,
    ) -> Ticket[None]:
        """Sets the keys' values on summing servers, whatever their rule, as from a checkpoint."""
        options = _core.RESTORE, 0, deadline, stream, callback
        return self._transfer(Kind.PUSH, keys, values, lengths, None, None, *options)

    def accept_loss(self, server: int | None = None) -> None:
        """Lets the keys that a restarted summing server doesn't hold read as zeros again. `server`
        is a rank, or None for all. One worker's call serves the whole job."""
        if server is not None and server not in self._servers:
            raise ValueError(f"`server` is {server}, but the job has {len(self._servers)} servers")
        # Unlike pslite_accept_loss, a ticket's wait yields to Ctrl-C and to leave().
        ranks = self._servers if server is None else server
        nothing = np.empty(0, self._element.carrier)
        self._by_rank.push(ranks, nothing, command=_core.ACCEPT_LOSS).wait()

    @functools.cached_property
    def _by_rank(self) -> "Worker":
        return Worker(self._link, self._app, self._element, Spread.RANK, len(self._servers))

    def wait_all(self, timeout: float | None = None) -> None:
        """Waits for this worker's requests. Raises the first failure not raised before."""
        if not _core.wait_all(self._link.node, self._handle, timeout):
            raise TimeoutError(f"requests are still in flight after {timeout} s")
        _core.raise_unseen(self._link.node, self._handle)
