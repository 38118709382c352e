"""All-reduce, broadcast and rounds: the operations that all workers do together."""

from typing import Any, TypeVar

from pslite import _core
from pslite._buffers import Numbers, Span, Tensor, as_uint32, span_of, stream_for, summing_type
from pslite._ticket import Callback, Ticket, new_ticket
from pslite._worker import Issuer, Operation, deadline_seconds

T = TypeVar("T")


class Group(Issuer):
    """A worker's membership in the group of all the job's workers. Node.group() returns it.

    Every worker must make the same calls in the same order. `deadline`, `stream` and `callback`
    mean the same as for Worker.
    """

    def all_reduce(
        self,
        values: T,
        out: T | None = None,
        *,
        average: bool = False,
        block_size: int = 0,
        deadline: float | None = None,
        stream: int | None = None,
        callback: Callback | None = None,
    ) -> Ticket[T]:
        """Sums `values` over all workers. The result goes to `out`, or replaces `values` if there
        is no `out`. With a `block_size`, blocks of that many bytes are not sent if they are all
        zeros."""
        source = target = span_of(values, "values", stream, writable=out is None)
        if out is not None:
            target = span_of(out, "out", stream, writable=True)
            if target.dtype != source.dtype:
                raise TypeError(f"`values` has dtype {source.dtype}, but `out` has {target.dtype}")
            if target.size != source.size:
                raise ValueError(f"`values` has {source.size} bytes, but `out` has {target.size}")
        parameters = (
            summing_type(source.dtype, "`values` has dtype"),
            int(bool(average)),
            as_uint32(block_size, "block_size"),
            -1,
            None,
        )
        result = values if out is None else out
        return self._start(source, target, parameters, result, deadline, stream, callback)

    def broadcast(
        self,
        values: T,
        root: int = 0,
        *,
        deadline: float | None = None,
        stream: int | None = None,
        callback: Callback | None = None,
    ) -> Ticket[T]:
        """Copies `values` from the worker of rank `root` to all other workers. Any dtype is
        allowed, but the call fails if the workers give different types of numbers."""
        span = span_of(values, "values", stream, writable=True)
        # The library would read byte-swapped numbers as native ones.
        if span.dtype.startswith("byte-swapped"):
            raise TypeError(f"`values` has dtype {span.dtype}. Convert it to the native byte order")
        parameters = 0, 0, 0, as_uint32(root, "root"), span.dtype
        return self._start(span, span, parameters, values, deadline, stream, callback)

    def push_round(
        self,
        keys: Numbers,
        values: Tensor,
        out: Tensor = None,
        *,
        lengths: Numbers | None = None,
        deadline: float | None = None,
        stream: int | None = None,
        callback: Callback | None = None,
    ) -> Ticket[Tensor]:
        """Pushes this worker's share of the next round. The share may have any keys, or none. The
        ticket completes when every server has applied the round, and `out` then holds the new
        values of the keys."""
        options = 0, 0, deadline, stream, callback
        return self._transfer(Operation.ROUND, keys, values, lengths, out, None, *options)

    def _start(
        self,
        source: Span,
        target: Span,
        parameters: tuple[int, int, int, int, str | None],
        result: Any,
        deadline: float | None,
        stream: int | None,
        callback: Callback | None,
    ) -> Ticket[Any]:
        """Starts a collective. `parameters` holds the type, rule, block size, root and type name of
        pslite_collective. A root of -1 means an all-reduce."""
        ticket = new_ticket(self._context, (source, target), result, callback)
        _core.collective(
            ticket._handle,
            self._handle,
            source.address,
            target.address,
            source.size,
            *parameters,
            deadline_seconds(deadline),
            stream_for(stream, source, target),
        )
        return ticket
