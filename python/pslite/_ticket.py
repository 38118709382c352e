"""Tickets, through which a program waits for its requests and commands."""

import threading
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from pslite import _core
from pslite._context import NodeContext
from pslite._errors import Error, check_callable
from pslite._peers import Role

T = TypeVar("T")
Callback: TypeAlias = Callable[["Ticket[Any]"], object]


class Reply(NamedTuple):
    """One node's reply to a command."""

    role: Role
    """The role in which the node was addressed. A joint node that was addressed in both of its
    roles replies as a worker."""
    rank: int
    body: bytes


class Ticket(Generic[T]):
    """A request that has been issued. The ticket keeps the request's buffers alive until the
    request completes. Until then, do not change those buffers or read `out`. Dropping a ticket does
    not cancel its request."""

    __slots__ = (
        "__weakref__",
        "_answer_dtype",
        "_handle",
        "_key_count",
        "_result",
        "lengths",
        "replies",
    )

    def __init__(self, handle: _core.Ticket, result: T) -> None:
        self._handle = handle
        self._result: Any = result
        self._answer_dtype: np.dtype[Any] | None = None
        self._key_count = 0
        self.lengths: NDArray[np.uint64] | None = None
        """For a pull without `out`, the number of elements of each key. wait() sets it."""
        self.replies: list[Reply] | None = None
        """For a command that has completed, the replies that arrived, even if the command
        failed."""

    def _expect_allocated_answer(self, numpy_dtype: np.dtype[Any], key_count: int) -> None:
        self._answer_dtype, self._key_count = numpy_dtype, key_count
        self._result, self.lengths = np.empty(0, numpy_dtype), np.empty(0, np.uint64)

    def _read_answer(self, answer: _core.Block, numpy_dtype: np.dtype[Any]) -> None:
        sizes = np.frombuffer(answer, np.uint64, self._key_count)
        self.lengths, remainders = np.divmod(sizes, np.uint64(numpy_dtype.itemsize))
        self._result = (
            None if remainders.any() else np.frombuffer(answer, numpy_dtype, offset=sizes.nbytes)
        )

    def wait(self, timeout: float | None = None) -> T:
        """Waits for the request, and returns its answer or raises its failure. After a TimeoutError
        or a KeyboardInterrupt the request continues, and wait() can be called again."""
        is_done = _core.wait(self._handle, timeout)
        if is_done is False:
            raise TimeoutError(f"the request is still in flight after {timeout} s")
        if is_done is not None:
            self._collect_outcome()
        result: T = self._result
        return result

    def _collect_outcome(self) -> None:
        if self._answer_dtype is None:
            _core.outcome(self._handle)
        else:
            with _answer_lock:
                answer = _core.outcome(self._handle)
                if answer is not None:
                    self._read_answer(answer, self._answer_dtype)
            if self._result is None:
                raise Error(
                    f"the answer is not made of whole {self._answer_dtype.name} elements. "
                    "Give the worker the server's dtype",
                    "WRONG_SIZE",
                )

    def done(self) -> bool:
        """Returns whether the request has completed, with either success or failure."""
        return _core.wait(self._handle, 0) is not False

    def cancel(self) -> None:
        """Asks for the request to complete soon. It then fails with the status CANCELLED, unless
        its answer arrives first."""
        _core.cancel(self._handle)


def new_ticket(
    context: NodeContext, buffers: object, result: T, callback: Callback | None
) -> Ticket[T]:
    """Returns the ticket for a request that is about to be issued."""
    if callback is not None:
        check_callable(callback, "callback")
        context.start_callbacks()
    run_callback = None if callback is None else lambda: callback(ticket)
    ticket: Ticket[T] = Ticket(_core.new_ticket(context.node, buffers, run_callback), result)
    return ticket


# _core.outcome returns an answer only once. This lock makes other threads that wait for the same
# ticket see the answer that the first thread has stored.
_answer_lock = threading.RLock()
