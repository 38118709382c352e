"""Tickets, and the thread that runs their callbacks."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from pslite import _core
from pslite._errors import Error

T = TypeVar("T")
Callback: TypeAlias = Callable[["Ticket[Any]"], object]


class Link:
    """What a node shares with its workers, groups and tickets."""

    def __init__(self) -> None:
        self.node = _core.new_node()
        self._lock = threading.Lock()
        self._callbacks: threading.Thread | None = None

    def start_callbacks(self) -> None:
        if self._callbacks:
            return
        with self._lock:
            if not self._callbacks:
                thread = threading.Thread(
                    target=_core.run_callbacks, args=[self.node], name="pslite", daemon=True
                )
                thread.start()
                self._callbacks = thread

    def check_outside_callback(self, call: str) -> None:
        if threading.current_thread() is self._callbacks:
            raise Error(f"a callback can't call {call}, which waits for callbacks", "DEADLOCK")

    def join_callbacks(self) -> None:
        if self._callbacks and threading.current_thread() is not self._callbacks:
            self._callbacks.join()


class Ticket(Generic[T]):
    """A request in flight. Until it completes, it keeps its buffers alive, and they must not be
    changed; nor may `out` be read. A ticket may be dropped."""

    __slots__ = ("__weakref__", "_carrier", "_handle", "_key_count", "_result", "lengths")

    def __init__(self, link: Link, buffers: object, result: T, callback: Callback | None) -> None:
        self._result: Any = result
        self._carrier: np.dtype[Any] | None = None
        self._key_count = 0
        self.lengths: NDArray[np.uint64] | None = None
        """After wait(), of a pull without `out`: how many elements each key has."""
        if callback is not None:
            if not callable(callback):
                raise TypeError(f"`callback` is a {type(callback).__name__}, not a function")
            link.start_callbacks()
        self._handle = _core.new_ticket(
            link.node, buffers, None if callback is None else lambda: callback(self)
        )

    def _size_answer(self, carrier: np.dtype[Any], key_count: int) -> None:
        self._carrier, self._key_count = carrier, key_count
        self._result, self.lengths = np.empty(0, carrier), np.empty(0, np.uint64)

    def _read_answer(self, answer: _core.Block, carrier: np.dtype[Any]) -> None:
        sizes = np.frombuffer(answer, np.uint64, self._key_count)
        self.lengths, rests = np.divmod(sizes, np.uint64(carrier.itemsize))
        self._result = None if rests.any() else np.frombuffer(answer, carrier, offset=sizes.nbytes)

    def wait(self, timeout: float | None = None) -> T:
        """Returns the answer, or raises the request's failure. A TimeoutError or a
        KeyboardInterrupt changes nothing, and the wait can be repeated."""
        if not _core.wait(self._handle, timeout):
            raise TimeoutError(f"the request is still in flight after {timeout} s")
        if self._carrier is None:
            _core.outcome(self._handle)
        else:
            with _reading:
                answer = _core.outcome(self._handle)
                if answer is not None:
                    self._read_answer(answer, self._carrier)
            if self._result is None:
                raise Error(
                    f"the answer is not made of whole {self._carrier.name} elements. "
                    "Give the worker the server's dtype",
                    "WRONG_SIZE",
                )
        result: T = self._result
        return result

    def done(self) -> bool:
        """Whether it has completed, well or not."""
        return _core.wait(self._handle, 0)

    def cancel(self) -> None:
        """Asks for it to complete soon: with the status CANCELLED, unless its answer is first."""
        _core.cancel(self._handle)


# An answer is handed over once, to whichever of a ticket's waiters comes first.
_reading = threading.RLock()
