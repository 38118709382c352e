"""Pushing and pulling."""

import enum
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from pslite import _core
from pslite._buffers import (
    EMPTY_SPAN,
    ElementType,
    Numbers,
    Tensor,
    as_uint64,
    index_of_choice,
    stream_for,
)
from pslite._context import NodeContext
from pslite._peers import Role
from pslite._ticket import Callback, Ticket, new_ticket


class Operation(enum.IntEnum):
    """The kinds of request. The values match `enum operation` in worker.c."""

    PUSH = 0
    PULL = 1
    PUSH_PULL = 2
    ROUND = 3


# Looking up a member of an enum takes a measurable part of a small request's time.
PUSH, PULL = Operation.PUSH, Operation.PULL


class PlacementCode(enum.IntEnum):
    """How keys are assigned to servers. The values index the table of placements in worker.c."""

    HASH = 0
    RANGE = 1
    RANGE32 = 2

    @staticmethod
    def of(placement: str) -> "PlacementCode":
        return PlacementCode(index_of_choice(placement, "placement", ("hash", "range", "range32")))


class Issuer:
    """The common base of Worker and Group, which checks the arguments of a request and issues
    it."""

    def __init__(
        self,
        context: NodeContext,
        handle: int,
        element: ElementType,
        placement_code: PlacementCode,
        servers: int,
    ) -> None:
        self._context, self._handle, self._element = context, handle, element
        self._placement_code, self._server_count = placement_code, servers

    @overload
    def server_of(self, keys: int | np.integer[Any]) -> int: ...

    @overload
    def server_of(self, keys: Iterable[int] | NDArray[Any]) -> NDArray[np.int64]: ...

    def server_of(self, keys: Any) -> int | NDArray[np.int64]:
        """Returns the rank of the server that holds a key. For several keys, it returns a flat
        array of ranks. Nothing is sent. The answer is out of date once shards have moved."""
        key_array = as_uint64(keys, "keys")
        ranks = np.empty(key_array.size, np.int64)
        _core.place_keys(
            self._placement_code,
            self._server_count,
            _core.address_of(key_array),
            key_array.size,
            _core.address_of(ranks),
        )
        return int(ranks[0]) if isinstance(keys, int | np.integer) else ranks

    def _transfer(
        self,
        operation: Operation,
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
        seconds = 0.0 if deadline is None else deadline_seconds(deadline)
        if lengths is None and out_lengths is None and stream is None and callback is None:
            issued = _core.transfer_arrays(
                self._context.node,
                self._handle,
                operation,
                element.numpy_dtype,
                keys,
                values,
                out,
                command,
                priority,
                seconds,
            )
            if issued is not None:
                return Ticket(issued, out)

        key_array = as_uint64(keys, "keys")
        count = key_array.size
        pushed = pushed_lengths = pulled = pulled_lengths = EMPTY_SPAN
        if operation != Operation.PULL:
            pushed = element.span(values, "values", stream)
            lengths = None if lengths is None else as_uint64(lengths, "lengths")
            pushed_lengths = element.lengths(lengths, "lengths", count, pushed)
        if out is not None:
            pulled = element.span(out, "out", stream, writable=True)
            out_lengths = lengths if out_lengths is None else out_lengths
            name = "lengths" if operation == Operation.PULL else "out_lengths"
            pulled_lengths = element.lengths(out_lengths, name, count, pulled)
        elif out_lengths is not None:
            raise ValueError("the lengths of an answer need an `out` to lie in")

        buffers = (key_array, pushed, pushed_lengths, pulled, pulled_lengths)
        ticket = new_ticket(self._context, buffers, out, callback)
        allocates_answer = out is None and operation in (Operation.PULL, Operation.PUSH_PULL)
        if allocates_answer:
            ticket._expect_allocated_answer(element.numpy_dtype, count)
        keys_address = _core.address_of(key_array)
        _core.transfer(
            ticket._handle,
            self._handle,
            operation,
            keys_address,
            count,
            pushed.address,
            pushed.size,
            pushed_lengths.address,
            # An empty tensor may have the address 0, which would ask the library to allocate the
            # answer. Any other address will do for it.
            0 if out is None else pulled.address or keys_address,
            pulled.size,
            pulled_lengths.address,
            allocates_answer,
            command,
            priority,
            seconds,
            stream_for(stream, pushed, pulled),
        )
        return ticket


def deadline_seconds(deadline: float | None) -> float:
    if deadline is not None and not deadline > 0:
        raise ValueError(f"`deadline` is {deadline}, but must be above 0 seconds, or None")
    return deadline or 0.0


class Worker(Issuer):
    """A worker node's handle on one application. Node.worker() returns it.

    The values of one key follow those of the previous key. `lengths` gives the number of elements
    of each key. Without it, all keys have the same number.

    `command` is a number that the handler receives. A request with a higher `priority` is sent
    first. A request fails if it has not completed after `deadline` seconds. It waits for the work
    that is queued on the GPU `stream`, which by default is PyTorch's current stream. `callback` is
    called with the ticket when the request has completed.
    """

    def __init__(
        self,
        context: NodeContext,
        app: int,
        element: ElementType,
        placement_code: PlacementCode,
        servers: int,
        server_watcher: Callable[[int, str], None] | None = None,
    ) -> None:
        handle = _core.open(context.node, False, app, placement_code, element.name, server_watcher)
        super().__init__(context, handle, element, placement_code, servers)
        self._app = app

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
        return self._transfer(
            PUSH, keys, values, lengths, None, None, command, priority, deadline, stream, callback
        )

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
        """Fetches the values of the keys into `out`. Without `out`, the answer is a new NumPy
        array."""
        return self._transfer(
            PULL, keys, None, None, out, lengths, command, priority, deadline, stream, callback
        )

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
        """Pushes and then pulls the same keys, in one round trip. `out` may be `values` itself.
        `out_lengths` defaults to `lengths`."""
        options = command, priority, deadline, stream, callback
        return self._transfer(
            Operation.PUSH_PULL, keys, values, lengths, out, out_lengths, *options
        )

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
        """Overwrites the values of the keys on summing servers, whatever the servers' rule is. Use
        it to load a checkpoint."""
        options = _core.RESTORE, 0, deadline, stream, callback
        return self._transfer(Operation.PUSH, keys, values, lengths, None, None, *options)

    def accept_loss(self, server: int | None = None) -> None:
        """Makes the keys that a restarted summing server has lost read as zeros. `server` is a
        rank, or None for all servers. A call by one worker applies to all workers."""
        count = _core.rank_and_count(self._context.node, Role.SERVER)[1]
        if server is not None and server not in range(count):
            raise ValueError(f"`server` is {server}, but the job has {count} servers")
        # Ctrl-C cannot interrupt the library's call, so another thread makes it.
        outcome: Future[None] = Future()

        def call() -> None:
            try:
                _core.accept_loss(self._context.node, self._app, -1 if server is None else server)
                outcome.set_result(None)
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=call, daemon=True).start()
        outcome.result()

    def wait_all(self, timeout: float | None = None) -> None:
        """Waits for all of this worker's requests. Raises the first failure that has not been
        raised yet."""
        if not _core.wait_all(self._context.node, self._handle, timeout):
            raise TimeoutError(f"requests are still in flight after {timeout} s")
        _core.raise_unreported(self._context.node, self._handle)
