"""Collectives and messages that go directly between joint nodes."""

import enum
import threading
from collections.abc import Sequence
from typing import Any, Generic, Literal, TypeAlias, TypedDict, TypeVar, Unpack, get_args

import numpy as np

from pslite import _core
from pslite._buffers import Span, Tensor, index_of_choice, span_of, stream_for
from pslite._context import NodeContext
from pslite._errors import Error
from pslite._ticket import Callback, Ticket, new_ticket
from pslite._worker import deadline_seconds

T = TypeVar("T")
# The order matches pslite_reduction.
Reduction: TypeAlias = Literal["sum", "average", "min", "max", "product", "and", "or", "xor"]
REDUCTIONS: tuple[Reduction, ...] = get_args(Reduction)
# The address and the size in bytes of each buffer.
Ranges: TypeAlias = list[tuple[int, int]]

ANY_MEMBER = -1


class Kind(enum.IntEnum):
    """The values match pslite_operation_kind."""

    BARRIER = 1
    ALL_REDUCE = 2
    REDUCE = 3
    BROADCAST = 4
    ALL_GATHER = 5
    REDUCE_SCATTER = 6
    GATHER = 7
    SCATTER = 8
    ALL_TO_ALL = 9
    SEND = 10
    RECEIVE = 11


class Options(TypedDict, total=False):
    """The keywords that every operation takes. They mean the same as for Worker."""

    deadline: float | None
    stream: int | None
    callback: Callback | None


class Message(Generic[T]):
    """A message that has been received into `values`."""

    def __init__(self, values: T) -> None:
        self.values = values
        self._sender = np.full(1, ANY_MEMBER, np.int32)

    @property
    def sender(self) -> int:
        """The sender's rank in the communicator."""
        return int(self._sender[0])


class Communicator:
    """One member's handle on a set of joint nodes. Node.communicator() returns it.

    Every member must start the same collectives in the same order. Ranks are positions in the list
    of members. `parts` has one tensor for each member, and those tensors may differ in size. An
    array whose first axis has one entry for each member will do.
    """

    def __init__(
        self, context: NodeContext, name: str, members: Sequence[int], worker: int, timeout: float
    ) -> None:
        self._context = context
        # The library runs without the GIL, so this lock keeps close() from freeing a handle in use.
        self._lock = threading.RLock()
        ranks = np.array(members, np.intc)
        self._handle = _core.open_communicator(
            context.node, name, _core.address_of(ranks), ranks.size, timeout
        )
        self.rank: int = ranks.tolist().index(worker)
        self.size: int = ranks.size

    def close(self) -> None:
        """Cancels the operations that are in flight, and refuses new ones."""
        with self._lock:
            handle, self._handle = self._handle, 0
            _core.close_communicator(self._context.node, handle)

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def barrier(self, **options: Unpack[Options]) -> Ticket[None]:
        """Completes when every member has started the barrier."""
        return self._start(Kind.BARRIER, [], [], None, options)

    def all_reduce(
        self, values: T, out: T | None = None, *, op: Reduction = "sum", **options: Unpack[Options]
    ) -> Ticket[T]:
        """Combines `values` over all members, into `out` or else into `values`."""
        out = values if out is None else out
        return self._start(Kind.ALL_REDUCE, [values], [out], out, options, op=op)

    def reduce(
        self,
        values: T,
        out: T | None = None,
        *,
        root: int = 0,
        op: Reduction = "sum",
        **options: Unpack[Options],
    ) -> Ticket[T]:
        """Does the same as all_reduce, but only `root` gets the result."""
        out = values if out is None else out
        outputs = [out] if root == self.rank else []
        return self._start(Kind.REDUCE, [values], outputs, out, options, root, op)

    def broadcast(self, values: T, *, root: int = 0, **options: Unpack[Options]) -> Ticket[T]:
        """Copies `values` from `root` to the other members."""
        inputs, outputs = ([values], []) if root == self.rank else ([], [values])
        return self._start(Kind.BROADCAST, inputs, outputs, values, options, root)

    def all_gather(self, values: Tensor, parts: T, **options: Unpack[Options]) -> Ticket[T]:
        """Copies the `values` of each member to its part, on every member."""
        return self._start(Kind.ALL_GATHER, [values], _each(parts), parts, options)

    def reduce_scatter(
        self, parts: Tensor, out: T, *, op: Reduction = "sum", **options: Unpack[Options]
    ) -> Ticket[T]:
        """Combines part i over all members, into the `out` of member i."""
        return self._start(Kind.REDUCE_SCATTER, _each(parts), [out], out, options, op=op)

    def gather(
        self, values: Tensor, parts: T | None = None, *, root: int = 0, **options: Unpack[Options]
    ) -> Ticket[T | None]:
        """Copies the `values` of each member to its part on `root`. Only `root` needs `parts`."""
        outputs = _each(parts) if root == self.rank else []
        return self._start(Kind.GATHER, [values], outputs, parts, options, root)

    def scatter(
        self, parts: Tensor, out: T, *, root: int = 0, **options: Unpack[Options]
    ) -> Ticket[T]:
        """Copies part i of `root` to the `out` of member i. Only `root` needs `parts`."""
        inputs = _each(parts) if root == self.rank else []
        return self._start(Kind.SCATTER, inputs, [out], out, options, root)

    def all_to_all(self, parts: Tensor, out_parts: T, **options: Unpack[Options]) -> Ticket[T]:
        """Copies part i of member j to `out_parts[j]` of member i."""
        return self._start(Kind.ALL_TO_ALL, _each(parts), _each(out_parts), out_parts, options)

    def send(
        self, values: Tensor, to: int, *, tag: int = 0, **options: Unpack[Options]
    ) -> Ticket[None]:
        return self._start(Kind.SEND, [values], [], None, options, to, tag=tag)

    def receive(
        self, out: T, sender: int | None = None, *, tag: int = 0, **options: Unpack[Options]
    ) -> Ticket[Message[T]]:
        """Takes the earliest message with this `tag` from `sender`, or else from any member."""
        peer = ANY_MEMBER if sender is None else sender
        return self._start(Kind.RECEIVE, [], [out], Message(out), options, peer, tag=tag)

    def _start(
        self,
        kind: Kind,
        inputs: list[Tensor],
        outputs: list[Tensor],
        result: T,
        options: Options,
        peer: int = 0,
        op: Reduction = "sum",
        tag: int = 0,
    ) -> Ticket[T]:
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"`{min(unknown)}` is not a keyword of {kind.name.lower()}()")
        stream = options.get("stream")
        read = [span_of(tensor, "values", stream) for tensor in inputs]
        written = [span_of(tensor, "out", stream, writable=True) for tensor in outputs]
        sender = result._sender if isinstance(result, Message) else None
        ticket = new_ticket(self._context, (read, written, sender), result, options.get("callback"))
        self._issue(
            ticket,
            kind,
            index_of_choice(op, "op", REDUCTIONS),
            _common_dtype(read + written),
            [(span.address, span.size) for span in read],
            [(span.address, span.size) for span in written],
            peer,
            tag,
            0 if sender is None else _core.address_of(sender),
            deadline_seconds(options.get("deadline")),
            stream_for(stream, *read, *written),
        )
        return ticket

    def _issue(self, ticket: Ticket[Any], *operation: Any) -> None:
        """`operation` is the rest of the arguments of _core.communicate. The ticket must keep their
        memory alive."""
        with self._lock:
            if not self._handle:
                raise Error("the communicator has been closed", "FINISHED")
            _core.communicate(ticket._handle, self._handle, *operation)


def _each(parts: Any) -> list[Tensor]:
    """Returns the tensor of each member. Iterating over a NumPy vector would copy its numbers."""
    if parts is None:
        raise TypeError("the root needs `parts`")
    if isinstance(parts, np.ndarray):
        return [parts[member : member + 1] for member in range(len(parts))]
    return list(parts)


def _common_dtype(spans: list[Span]) -> str | None:
    names = sorted({span.dtype for span in spans})
    if len(names) > 1:
        raise TypeError(f"the tensors must have one dtype, but have {' and '.join(names)}")
    # The library would read byte-swapped numbers as native ones.
    if names and names[0].startswith("byte-swapped"):
        raise TypeError(f"the tensors have dtype {names[0]}. Convert them to the native byte order")
    return names[0] if names else None
