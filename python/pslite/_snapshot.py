"""Saving and loading snapshots, and the shard operations through which a handler takes part."""

import enum
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pslite import _core
from pslite._buffers import ElementType, Numbers, Tensor, as_uint32, as_uint64, span_of
from pslite._context import NodeContext
from pslite._errors import Error, c_text, check_callable, log_failure
from pslite._ticket import Callback, Ticket, new_ticket
from pslite._worker import PlacementCode

Folder: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
# Called with the bytes that are done, and an estimate of their total.
Progress: TypeAlias = Callable[[int, int], object]
# Keys and their values, and if the values differ in length, the number of elements of each.
Piece: TypeAlias = tuple[Numbers, Tensor] | tuple[Numbers, Tensor, Numbers]
Subject: TypeAlias = tuple[bytes, str | None, int, int]


def subject(
    path: Folder, table: str | None = None, app: int | None = None, placement: str | None = None
) -> Subject:
    """Says to _core which folder a call uses, and what it saves or loads."""
    return (
        os.fsencode(path),
        table,
        -1 if app is None else as_uint32(app, "app"),
        -1 if placement is None else PlacementCode.of(placement),
    )


def start(
    context: NodeContext,
    is_save: bool,
    what: Subject,
    progress: Progress | None,
    callback: Callback | None,
) -> Ticket[None]:
    if progress is not None:
        check_callable(progress, "progress")
    if not is_save:
        context.table_writes[None] += 1
    ticket = new_ticket(context, None, None, callback)
    try:
        _core.start_snapshot(ticket._handle, is_save, what, progress)
    except KeyboardInterrupt:
        ticket.cancel()
        raise
    return ticket


class Shards:
    """The keys that one export or drop is about. It is valid until that operation ends."""

    def __init__(self, call: int) -> None:
        self._call = call

    def contains(self, keys: Numbers) -> NDArray[np.bool_]:
        """Returns for each key whether it belongs to these shards."""
        numbers = as_uint64(keys, "keys")
        found = np.empty(numbers.size, np.bool_)
        addresses = _core.address_of(numbers), numbers.size, _core.address_of(found)
        if not self._call:
            raise Error("the export or the drop of these shards has ended")
        _core.shard_has_keys(self._call, *addresses)
        return found

    def __contains__(self, key: int) -> bool:
        return bool(self.contains(key)[0])


class ShardOperations(Protocol):
    """What Node.serve() takes as `shards`. The methods run on the handler's thread, between its
    requests. An attribute `declaration`, if there is one, is a short text that a snapshot must
    match."""

    def export_shards(self, shards: Shards, /) -> Iterable[Piece]:
        """Gives the state in pieces, with each key once. Requests are served between two pieces.
        Keys outside `shards` are skipped."""

    def import_shards(
        self, keys: NDArray[np.uint64], values: NDArray[Any], lengths: NDArray[np.uint64], /
    ) -> object:
        """Stores some keys. `values` is flat, and has `lengths[i]` elements for key i. The method
        may keep the arrays."""

    def drop_shards(self, shards: Shards, /) -> object:
        """Forgets every key in `shards`."""


_SKIPPING_SECONDS = 0.002


class _Operation(enum.IntEnum):
    EXPORT = 0
    ABANDON = 1
    IMPORT = 2
    DROP = 3


class ShardCalls:
    """Turns the library's calls into calls of a program's shard operations."""

    def __init__(self, operations: ShardOperations, element: ElementType) -> None:
        names = ("export_shards", "import_shards", "drop_shards")
        if missing := [name for name in names if not callable(getattr(operations, name, None))]:
            raise TypeError(f"`shards` lacks these methods: {', '.join(missing)}")
        self._operations, self._element = operations, element
        self._shards = Shards(0)
        self._pieces: Iterator[Piece] | None = None

    def __call__(
        self, operation: int, call: int, keys: bytes, lengths: bytes, values: bytearray
    ) -> bool | bytes:
        """Returns whether an export has more pieces, or else the message of a failure."""
        outcome: bool | bytes = False
        if self._pieces is None:
            self._shards = Shards(call)
        try:
            if operation == _Operation.EXPORT:
                outcome = self._export_piece(call)
            elif operation == _Operation.IMPORT:
                dtype = self._element.numpy_dtype
                self._operations.import_shards(
                    np.frombuffer(keys, np.uint64),
                    np.frombuffer(values, dtype),
                    np.frombuffer(lengths, np.uint64) // np.uint64(dtype.itemsize),
                )
            elif operation == _Operation.DROP:
                self._operations.drop_shards(self._shards)
        except BaseException as error:
            log_failure("a shard operation", error)
            outcome = c_text(f"{type(error).__name__}: {error}")
        if outcome is not True:
            self._pieces, self._shards._call = None, 0
        return outcome

    def _export_piece(self, call: int) -> bool:
        if self._pieces is None:
            self._pieces = iter(self._operations.export_shards(self._shards))
        # Each call costs two switches between threads, and a move asks for only a few shards at a
        # time. One call therefore passes over many pieces that have no key of those shards.
        deadline = time.monotonic() + _SKIPPING_SECONDS
        while (piece := next(self._pieces, None)) is not None:
            if self._put(call, piece) or time.monotonic() > deadline:
                return True
        return False

    def _put(self, call: int, piece: Piece) -> bool:
        """Returns whether the piece has a key of the exported shards."""
        is_piece = isinstance(piece, tuple | list) and len(piece) in (2, 3)
        if not is_piece or isinstance(piece[1], int):
            raise TypeError(
                "each piece of export_shards must be (keys, values) or (keys, values, lengths). "
                "Write `yield keys, values`, not `return keys, values`"
            )
        key_array = as_uint64(piece[0], "keys")
        if key_array.size and not self._shards.contains(key_array).any():
            return False
        keys = span_of(key_array, "keys")
        values = self._element.span(piece[1], "values", None)
        if values.stream is not None:
            raise TypeError("the exported values are on a GPU. Give a copy in host memory")
        count = keys.size // 8
        given = piece[2] if len(piece) == 3 else None
        lengths = self._element.lengths(given, "lengths", count, values)
        _core.shard_put(call, keys.address, count, values.address, values.size, lengths.address)
        return True
