"""Embedding tables, whose rows and optimiser are on the servers."""

import contextlib
import enum
import functools
import operator
import sys
import threading
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from pslite import _core, _snapshot
from pslite._buffers import (
    EMPTY_SPAN,
    DType,
    ElementType,
    Span,
    Tensor,
    as_int,
    index_of_choice,
    span_of,
    stream_for,
)
from pslite._context import NodeContext
from pslite._errors import Error, check_callable
from pslite._snapshot import Folder, Progress
from pslite._table_options import Initializer, Optimizer, encode_initializer, encode_optimizer
from pslite._ticket import Callback, Ticket, new_ticket
from pslite._worker import deadline_seconds

T = TypeVar("T")
# A whole number, a sequence of them, or an array or a tensor of any shape and any integer dtype.
Ids: TypeAlias = Any

# The flags of pslite_table_call.
_CREATE_NO_ROWS, _AVERAGE_GRADIENTS, _INT32_IDS = 1 << 12, 1 << 13, 1 << 14
# In the order of pslite_type.
_DTYPES = ("float32", "float64", "float16", "bfloat16")


class _Call(enum.IntEnum):
    """The values index the table of functions in table.c."""

    PULL = 0
    PUSH = 1
    FILL = 2
    PUSH_ROUND = 3
    DELETE = 4
    COUNT = 5
    LIST = 6
    ACCEPT_LOSS = 7


class _IdArray(NamedTuple):
    span: Span
    shape: tuple[int, ...]
    size: int
    flags: int = 0


_NO_IDS = _IdArray(EMPTY_SPAN, (0,), 0)


def _from_numbers(ids: Ids) -> NDArray[Any]:
    """NumPy would make floats of a list that has both negative numbers and very large ones."""
    items = np.array(ids if isinstance(ids, int | list | tuple) else list(ids), object)
    try:
        numbers = [operator.index(item) for item in items.flat]
    except TypeError as error:
        raise TypeError(f"`ids` must be whole numbers: {error}") from None
    if numbers and not -(2**63) <= min(numbers) <= max(numbers) < 2**64:
        raise ValueError("`ids` must be from -2**63 to 2**64 - 1")
    return np.array([number % 2**64 for number in numbers], np.uint64).reshape(items.shape)


def _read_foreign_ids(ids: Ids, stream: int | None) -> _IdArray:
    """Takes a tensor that NumPy may be unable to read, because it is on a GPU."""
    span = span_of(ids, "ids", stream)
    id_size = {"int64": 8, "uint64": 8, "int32": 4}.get(span.dtype)
    if id_size is None:
        raise TypeError(f"`ids` has dtype {span.dtype}, but must be int64, uint64 or int32")
    count = span.size // id_size
    shape = tuple(getattr(ids, "shape", (count,)))
    return _IdArray(span, shape, count, _INT32_IDS if id_size == 4 else 0)


def _read_ids(ids: Ids, stream: int | None) -> _IdArray:
    torch = sys.modules.get("torch")
    if torch and isinstance(ids, torch.Tensor):
        if ids.dtype in (torch.int8, torch.uint8, torch.int16):
            ids = ids.long()
        if ids.is_cuda:
            return _read_foreign_ids(ids.contiguous(), stream)
        ids = ids.detach().numpy()
    elif not isinstance(ids, np.ndarray) and hasattr(ids, "__dlpack__"):
        if ids.__dlpack_device__()[0] != 1:
            return _read_foreign_ids(ids, stream)
        ids = np.from_dlpack(ids)
    found = np.asanyarray(ids) if hasattr(ids, "__array__") else _from_numbers(ids)
    if found.dtype.kind not in "iu" and found.size:
        raise TypeError(f"`ids` has dtype {found.dtype.name}, but must be whole numbers")
    wide = np.require(found, np.uint64 if found.dtype.kind == "u" else np.int64, ("C", "A"))
    return _IdArray(span_of(wide, "ids"), found.shape, found.size)


class _ComputedTicket(Ticket[T]):
    """A ticket whose result is computed, once, when its call has succeeded."""

    __slots__ = ("_compute", "_lock")

    def __init__(self, handle: _core.Ticket, compute: Callable[[_core.Ticket], T]) -> None:
        super().__init__(handle, None)  # type: ignore[arg-type]
        self._compute, self._lock = compute, threading.Lock()

    def wait(self, timeout: float | None = None) -> T:
        super().wait(timeout)
        with self._lock:
            if self._result is None:
                self._result = self._compute(self._handle)
        result: T = self._result
        return result


class _Load:
    """A load of one table, for which the worker's later calls on that table wait."""

    def __init__(
        self,
        context: NodeContext,
        what: _snapshot.Subject,
        progress: Progress | None,
        callback: Callback | None,
    ) -> None:
        self._thread: int | None = None
        report = None
        if progress is not None:
            check_callable(progress, "progress")
            report = functools.partial(self._report, progress)
        self.ticket = _snapshot.start(context, False, what, report, callback)

    def _report(self, progress: Progress, done: int, total: int) -> None:
        self._thread = threading.get_ident()
        progress(done, total)

    def wait(self) -> None:
        """The thread that leads the load, and runs `progress`, can't wait for it. A failure is for
        the load's own ticket to report."""
        if threading.get_ident() != self._thread:
            with contextlib.suppress(Error):
                self.ticket.wait()


class Table:
    """A worker's handle on an embedding table. Node.table() returns it.

    An id is any 64-bit number. A negative id is the same as the unsigned one with the same bits.
    One worker's calls on a table take effect in the order in which they were made. `deadline`,
    `stream` and `callback` mean the same as for Worker.
    """

    def __init__(
        self,
        context: NodeContext,
        name: str,
        dim: int,
        dtype: DType,
        init: Initializer,
        optimizer: Optimizer,
        expire_after: int | None,
    ) -> None:
        self._context, self._element = context, ElementType.of(dtype)
        self._name, self._dim = name, as_int(dim, "dim")
        if not isinstance(name, str):
            raise TypeError(f"`name` is {name!r}, but must be a str")
        if self.dtype not in _DTYPES:
            raise TypeError(f"`dtype` is {self.dtype}, but must be one of {', '.join(_DTYPES)}")
        if expire_after is not None and as_int(expire_after, "expire_after") < 1:
            raise ValueError(
                f"`expire_after` is {expire_after}, but must be at least 1. "
                "Give None for rows that never expire"
            )
        self._declaration = (
            name,
            min(max(self._dim, 0), 2**32),
            _DTYPES.index(self.dtype),
            encode_initializer(init),
            encode_optimizer(optimizer),
            min(operator.index(expire_after or 0), 2**63),
        )
        self._handle = self._declare()

    def _declare(self) -> int:
        """Returns when every server knows the table, and has had this worker's earlier calls."""
        ticket = new_ticket(self._context, None, None, None)
        handle = _core.open_table(ticket._handle, *self._declaration)
        ticket.wait()
        return handle

    @property
    def name(self) -> str:
        return self._name

    @property
    def dim(self) -> int:
        """How many numbers a row has."""
        return self._dim

    @property
    def dtype(self) -> str:
        """The name of the rows' type, such as "float32"."""
        return self._element.name

    @property
    def lr(self) -> float:
        """The learning rate of the pushes and rounds that this worker issues from now on."""
        return _core.table_lr(self._context.node, self._handle, None)

    @lr.setter
    def lr(self, lr: float) -> None:
        _core.table_lr(self._context.node, self._handle, float(lr))

    @property
    def _write_count(self) -> int:
        """While this stays the same, this node has not changed the rows that it has pulled."""
        return self._context.table_writes[self._name] + self._context.table_writes[None]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Table)
            and self._handle == other._handle
            and self._context is other._context
        )

    def __hash__(self) -> int:
        return hash(self._handle)

    def __repr__(self) -> str:
        return f"<pslite.Table {self.name!r}, dim={self.dim}, dtype={self.dtype}>"

    def pull(
        self,
        ids: Ids,
        out: Tensor = None,
        create: bool = True,
        *,
        deadline: float | None = None,
        stream: int | None = None,
        callback: Callback | None = None,
    ) -> Ticket[Tensor]:
        """Fetches the rows of `ids` into `out`, or into a new NumPy array of the shape
        (*ids.shape, dim). An absent row gets its initial values. With `create=False`, which is for
        evaluation, the servers do not store that row."""
        id_array = _read_ids(ids, stream)
        if out is None:
            out = np.empty((*id_array.shape, self._dim), self._element.numpy_dtype)
        rows = self._read_rows(out, "out", id_array.size, stream, writable=True)
        ticket = new_ticket(self._context, (id_array, rows), out, callback)
        flags = 0 if create else _CREATE_NO_ROWS
        return self._issue(ticket, _Call.PULL, id_array, rows, flags, deadline, stream)

    def push(
        self,
        ids: Ids,
        gradients: Tensor,
        *,
        deadline: float | None = None,
        stream: int | None = None,
        callback: Callback | None = None,
    ) -> Ticket[None]:
        """Has the servers take one step of the optimiser. The gradients of a repeated id are summed
        first."""
        return self._send(_Call.PUSH, ids, gradients, 0, deadline, stream, callback)

    def push_round(
        self,
        ids: Ids,
        gradients: Tensor,
        *,
        average: bool = False,
        deadline: float | None = None,
        stream: int | None = None,
        callback: Callback | None = None,
    ) -> Ticket[None]:
        """Pushes this worker's share of the next round, which may have no ids. When every worker
        has done so, the servers take one step on the sum of all gradients. With `average`, they
        divide that sum by the number of workers, as DDP does. The default deadline is 30
        minutes. After a round has failed, let all workers call Node.barrier(), so that a worker
        that skipped it is in step again."""
        flags = _AVERAGE_GRADIENTS if average else 0
        return self._send(_Call.PUSH_ROUND, ids, gradients, flags, deadline, stream, callback)

    def fill(
        self,
        ids: Ids | None,
        rows: Tensor,
        *,
        deadline: float | None = None,
        stream: int | None = None,
        callback: Callback | None = None,
    ) -> Ticket[None]:
        """Sets the rows of `ids`, and resets their optimiser state. With None as `ids`, the rows
        get the ids 0, 1, 2 and so on."""
        return self._send(_Call.FILL, ids, rows, 0, deadline, stream, callback)

    def delete(
        self,
        ids: Ids,
        *,
        deadline: float | None = None,
        stream: int | None = None,
        callback: Callback | None = None,
    ) -> Ticket[int]:
        """Deletes the rows of `ids`. The result is how many of them existed."""
        return self._count(_Call.DELETE, _read_ids(ids, stream), deadline, stream, callback)

    def count(
        self, *, deadline: float | None = None, callback: Callback | None = None
    ) -> Ticket[int]:
        """Counts the table's rows."""
        return self._count(_Call.COUNT, _NO_IDS, deadline, None, callback)

    def ids(
        self,
        dtype: Literal["int64", "uint64"] = "int64",
        *,
        deadline: float | None = None,
        callback: Callback | None = None,
    ) -> Ticket[NDArray[Any]]:
        """Lists the ids of the table's rows, as a sorted array of `dtype`."""
        index_of_choice(np.dtype(dtype).name, "dtype", ("int64", "uint64"))

        def read(handle: _core.Ticket) -> NDArray[Any]:
            found = np.frombuffer(_core.outcome(handle) or b"", dtype)
            return np.sort(found)

        ticket = self._computed_ticket(None, read, callback)
        return self._issue(ticket, _Call.LIST, _NO_IDS, EMPTY_SPAN, 0, deadline, None)

    def save(
        self, path: Folder, *, progress: Progress | None = None, callback: Callback | None = None
    ) -> Ticket[None]:
        """Does what Node.save() does, for this table alone. Other tables in the folder stay. It
        first waits for this worker's earlier calls on the table."""
        self.count().wait()
        what = _snapshot.subject(path, self._name)
        return _snapshot.start(self._context, True, what, progress, callback)

    def load(
        self, path: Folder, *, progress: Progress | None = None, callback: Callback | None = None
    ) -> Ticket[None]:
        """Replaces this table's rows and optimiser state by those of the snapshot in `path`. It
        first waits for this worker's earlier calls on the table. This worker's later calls on the
        table block until the load has ended."""
        self._declare()
        load = _Load(self._context, _snapshot.subject(path, self._name), progress, callback)
        self._context.table_loads[self._name] = load.wait
        return load.ticket

    def accept_loss(self) -> Ticket[None]:
        """Lets the rows that were lost with a replaced server start again from the initialiser. A
        call by one worker applies to all workers."""
        ticket = new_ticket(self._context, None, None, None)
        return self._issue(ticket, _Call.ACCEPT_LOSS, _NO_IDS, EMPTY_SPAN, 0, None, None)

    def _read_rows(
        self,
        tensor: Tensor,
        argument: str,
        count: int | None,
        stream: int | None,
        writable: bool = False,
    ) -> Span:
        """Checks that `tensor` has `count` of this table's rows, or any number for None."""
        if count == 0 and (tensor is None or (isinstance(tensor, list) and not tensor)):
            return EMPTY_SPAN
        span = span_of(tensor, argument, stream, writable)
        if not span.size and not count:
            return EMPTY_SPAN
        if span.dtype not in (self.dtype, self._element.numpy_dtype.name):
            raise TypeError(
                f"`{argument}` has dtype {span.dtype}, but table {self.name!r} has {self.dtype}"
            )
        size = span.size // self._element.numpy_dtype.itemsize
        shape = tuple(getattr(tensor, "shape", (size,)))
        is_flat = len(shape) < 2 and count is not None and size == count * self._dim
        if not is_flat and shape[-1:] != (self._dim,):
            raise ValueError(
                f"`{argument}` has the shape {shape}, but table {self.name!r} has rows of width "
                f"{self._dim}"
            )
        if count is not None and size != count * self._dim:
            raise ValueError(
                f"`{argument}` has the shape {shape}, but {count} ids need {(count, self._dim)}"
            )
        return span

    def _send(
        self,
        call: _Call,
        ids: Ids | None,
        values: Tensor,
        flags: int,
        deadline: float | None,
        stream: int | None,
        callback: Callback | None,
    ) -> Ticket[None]:
        argument = "rows" if call == _Call.FILL else "gradients"
        if ids is None and call == _Call.FILL:
            rows = self._read_rows(values, argument, None, stream)
            count = rows.size // (self._dim * self._element.numpy_dtype.itemsize)
            id_array = _IdArray(EMPTY_SPAN, (count,), count)
        else:
            id_array = _read_ids(ids, stream)
            rows = self._read_rows(values, argument, id_array.size, stream)
        ticket = new_ticket(self._context, (id_array, rows), None, callback)
        return self._issue(ticket, call, id_array, rows, flags, deadline, stream)

    def _computed_ticket(
        self, buffers: object, compute: Callable[[_core.Ticket], T], callback: Callback | None
    ) -> Ticket[T]:
        relay = None if callback is None else lambda _: callback(ticket)
        handle = new_ticket(self._context, buffers, None, relay)._handle
        ticket: Ticket[T] = _ComputedTicket(handle, compute)
        return ticket

    def _count(
        self,
        call: _Call,
        ids: _IdArray,
        deadline: float | None,
        stream: int | None,
        callback: Callback | None,
    ) -> Ticket[int]:
        count = np.zeros(1, np.uint64)
        ticket = self._computed_ticket((ids, count), lambda _: int(count[0]), callback)
        address = _core.address_of(count)
        return self._issue(ticket, call, ids, EMPTY_SPAN, 0, deadline, stream, address)

    def _issue(
        self,
        ticket: Ticket[T],
        call: _Call,
        ids: _IdArray,
        rows: Span,
        flags: int,
        deadline: float | None,
        stream: int | None,
        count_address: int = 0,
    ) -> Ticket[T]:
        if wait_for_load := self._context.table_loads.get(self._name):
            wait_for_load()
        if call not in (_Call.PULL, _Call.COUNT, _Call.LIST):
            self._context.table_writes[self._name] += 1
        _core.call_table(
            ticket._handle,
            self._handle,
            call,
            flags | ids.flags,
            ids.span.address,
            ids.size,
            rows.address,
            rows.size,
            count_address,
            deadline_seconds(deadline),
            stream_for(stream, rows, ids.span),
        )
        return ticket
