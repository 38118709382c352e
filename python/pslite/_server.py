"""Answering pushes and pulls."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pslite import _core
from pslite._buffers import NOTHING, Element, Numbers, Tensor, stream_for
from pslite._errors import Error, c_text

_PUSH, _PULL = 1, 2
_log = logging.getLogger("pslite")


@dataclass(eq=False, slots=True)
class Request:
    """The part of a worker's request that belongs to this server. Answer it once, in the handler
    or later from any thread. Its arrays are the handler's to keep."""

    is_push: bool
    is_pull: bool
    worker: int
    command: int
    priority: int
    keys: NDArray[np.uint64]
    values: NDArray[Any]
    """What was pushed, flat and writable, in the memory where it arrived."""
    lengths: NDArray[np.uint64] | None
    """How many of `values` each key has; None if all have the same number."""
    pull_length: int
    """How many elements the worker expects in all; 0 where it doesn't say."""
    _node: _core.Node
    _handle: _core.Request
    _element: Element

    def reply(
        self,
        values: Tensor = None,
        *,
        lengths: Numbers | None = None,
        copy: bool = True,
        stream: int | None = None,
    ) -> None:
        """Answers a pull with `values`, or a push with nothing. With `copy=False` they are sent
        from where they are, and kept alive until they have gone; don't change them afterwards."""
        if self.is_pull == (values is None):
            raise ValueError("a pull's reply needs `values`, and a push's takes none")
        span = cuts = NOTHING
        if values is not None:
            span = self._element.span(values, "values", stream)
            cuts = self._element.lengths(lengths, "lengths", self.keys.size, span)
        lender = None if copy else _core.new_ticket(self._node, span, None)
        stream = stream_for(stream, span)
        _core.reply(self._handle, span.address, span.size, cuts.address, stream, lender)

    def reject(self, message: str) -> None:
        """Answers with an error: the worker's request fails with `message`."""
        if not _core.reject(self._handle, c_text(message)):
            raise Error("the request has been answered already")


@dataclass(eq=False, slots=True)
class Round:
    """What a complete round brought to this server. Keys lie back to back in `sums` and `values`,
    which are float32 for the 16-bit types."""

    number: int
    keys: NDArray[np.uint64]
    lengths: NDArray[np.uint64]
    sums: NDArray[Any]
    values: NDArray[Any]
    """To be updated, as in `round.values -= 0.1 * round.sums`."""


def serve(
    node: _core.Node, app: int, element: Element, handler: Callable[[Request], object]
) -> None:
    unit = element.carrier.itemsize

    def cut(values: _core.Block, sizes: bytes, count: int) -> NDArray[np.uint64] | None:
        if sizes:
            lengths, rests = np.divmod(np.frombuffer(sizes, np.uint64), np.uint64(unit))
            if not rests.any():
                return lengths
        elif memoryview(values).nbytes % (unit * count or 1) == 0:
            return None
        raise TypeError(
            f"the pushed values are not whole {element.name} elements. "
            "Give the worker the server's dtype"
        )

    def handle(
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
            lengths = cut(values, sizes, keys.size)
            request = Request(
                bool(operation & _PUSH),
                bool(operation & _PULL),
                worker,
                command,
                priority,
                keys,
                np.frombuffer(values, element.carrier),
                lengths,
                pull_size // unit,
                node,
                handle,
                element,
            )
            handler(request)
        except BaseException as error:
            if not (isinstance(error, Error) and error.status == "FINISHED"):
                _log.exception("the handler of application %d failed", app)
            _core.reject(handle, c_text(f"{type(error).__name__}: {error}"))

    _core.serve(node, app, element.name, handle)


def optimiser(
    update: Callable[[Round], object], dtype: str
) -> Callable[[int, bytes, bytes, bytearray, bytearray], bool]:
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
            _log.exception("the update of round %d failed", number)
            return False
        return True

    return run
