"""Handlers that answer pushes and pulls, and the optimiser of the summing server."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pslite import _core
from pslite._buffers import EMPTY_SPAN, ElementType, Numbers, Tensor, stream_for
from pslite._errors import Error, c_text, log, log_failure

_PUSH, _PULL = 1, 2


@dataclass(eq=False, slots=True)
class Request:
    """The part of a worker's request that belongs to this server. Answer it exactly once, either in
    the handler or later from any thread. The handler may keep its arrays."""

    is_push: bool
    is_pull: bool
    worker: int
    command: int
    priority: int
    keys: NDArray[np.uint64]
    values: NDArray[Any]
    """The pushed values, as a flat and writable array over the memory in which they arrived."""
    lengths: NDArray[np.uint64] | None
    """The number of elements of each key in `values`, or None if all keys have the same number."""
    pull_length: int
    """The total number of elements that the worker expects, or 0 if the worker accepts any
    number."""
    _node: _core.Node
    _handle: _core.Request
    _element: ElementType

    def reply(
        self,
        values: Tensor = None,
        *,
        lengths: Numbers | None = None,
        copy: bool = True,
        stream: int | None = None,
    ) -> None:
        """Answers a pull with `values`, or a push with no arguments. With `copy=False` the values
        are sent without a copy, and are kept alive until they have been sent. Do not change them
        after such a call."""
        if self.is_pull == (values is None):
            raise ValueError("a pull's reply needs `values`, and a push's takes none")
        span = byte_lengths = EMPTY_SPAN
        if values is not None:
            span = self._element.span(values, "values", stream)
            byte_lengths = self._element.lengths(lengths, "lengths", self.keys.size, span)
        ticket = None if copy else _core.new_ticket(self._node, span, None)
        stream = stream_for(stream, span)
        _core.reply(self._handle, span.address, span.size, byte_lengths.address, stream, ticket)

    def reject(self, message: str) -> None:
        """Answers with an error: the worker's request fails with `message`."""
        if not _core.reject(self._handle, c_text(message)):
            raise Error("the request has been answered already")


@dataclass(eq=False, slots=True)
class Round:
    """The keys and sums of one complete round on this server. `sums` and `values` hold the elements
    of one key after another. They are float32 if the application has a 16-bit type."""

    number: int
    keys: NDArray[np.uint64]
    lengths: NDArray[np.uint64]
    sums: NDArray[Any]
    values: NDArray[Any]
    """The stored values, which the optimiser updates, as in `round.values -= 0.1 * round.sums`."""


def serve(
    node: _core.Node,
    app: int,
    element: ElementType,
    handler: Callable[[Request], object],
    worker_watcher: Callable[[int, str], None] | None,
    serves_guests: bool,
) -> None:
    element_size = element.numpy_dtype.itemsize

    def element_lengths(values: _core.Block, sizes: bytes, count: int) -> NDArray[np.uint64] | None:
        """Converts the lengths of pushed values from bytes to elements."""
        if sizes:
            lengths, remainders = np.divmod(
                np.frombuffer(sizes, np.uint64), np.uint64(element_size)
            )
            if not remainders.any():
                return lengths
        elif memoryview(values).nbytes % (element_size * count or 1) == 0:
            return None
        raise TypeError(
            f"the pushed values are not whole {element.name} elements. "
            "Give the worker the server's dtype"
        )

    def call_handler(
        handle: _core.Request,
        operation: int,
        worker: int,
        command: int,
        priority: int,
        key_bytes: bytes,
        sizes: bytes,
        values: _core.Block,
        pull_size: int,
    ) -> None:
        try:
            keys = np.frombuffer(key_bytes, np.uint64)
            lengths = element_lengths(values, sizes, keys.size)
            request = Request(
                bool(operation & _PUSH),
                bool(operation & _PULL),
                worker,
                command,
                priority,
                keys,
                np.frombuffer(values, element.numpy_dtype),
                lengths,
                pull_size // element_size,
                node,
                handle,
                element,
            )
            handler(request)
        except BaseException as error:
            log_failure(f"the handler of application {app}", error)
            _core.reject(handle, c_text(f"{type(error).__name__}: {error}"))

    _core.serve(node, app, element.name, call_handler, worker_watcher, serves_guests)


def wrap_update(
    update: Callable[[Round], object], dtype: str
) -> Callable[[int, bytes, bytes, bytearray, bytearray], bool]:
    """Wraps `update` for _core.aggregate. The wrapper returns whether `update` succeeded."""
    stored = np.dtype(dtype if dtype in ("float64", "int32") else "float32")

    def run(number: int, keys: bytes, lengths: bytes, sums: bytearray, values: bytearray) -> bool:
        try:
            target = np.frombuffer(values, stored)
            key_array, counts = np.frombuffer(keys, np.uint64), np.frombuffer(lengths, np.uint64)
            given = Round(number, key_array, counts, np.frombuffer(sums, stored), target)
            update(given)
            if given.values is not target:
                np.copyto(target, given.values)
        except BaseException:
            log.exception("the update of round %d failed", number)
            return False
        return True

    return run
