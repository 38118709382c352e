"""What all workers do together through the summing server."""

from typing import Any, TypeVar

from pslite import _core
from pslite._buffers import Numbers, Span, Tensor, as_uint32, span_of, stream_for, summable
from pslite._ticket import Callback, Ticket
from pslite._worker import Issuer, Kind, seconds_or_never

T = TypeVar("T")


class Group(Issuer):
    """A worker's place among all the job's workers; see Node.group. Every worker makes the same
    calls in the same order. `deadline`, `stream` and `callback` are as for Worker."""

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
        """Sums `values` over the workers, in place unless there is an `out`. With a `block_size`,
        blocks of that many bytes don't travel if they are all zeros."""
        source = target = span_of(values, "values", stream, writable=out is None)
        if out is not None:
            target = span_of(out, "out", stream, writable=True)
            if target.dtype != source.dtype:
                raise TypeError(f"`values` has dtype {source.dtype}, but `out` has {target.dtype}")
            if target.size != source.size:
                raise ValueError(f"`values` has {source.size} bytes, but `out` has {target.size}")
        how = (
            summable(source.dtype, "`values` has dtype"),
            int(bool(average)),
            as_uint32(block_size, "block_size"),
            -1,
            None,
        )
        result = values if out is None else out
        return self._start(source, target, how, result, deadline, stream, callback)

    def broadcast(
        self,
        values: T,
        root: int = 0,
        *,
        deadline: float | None = None,
        stream: int | None = None,
        callback: Callback | None = None,
    ) -> Ticket[T]:
        """Copies the `values` of the worker of rank `root` into everyone's. Any dtype will do, but
        workers that give different types of numbers get an error."""
        span = span_of(values, "values", stream, writable=True)
        if span.dtype.startswith("byte-swapped"):  # which the library could not tell from native
            raise TypeError(f"`values` has dtype {span.dtype}. Convert it to the native byte order")
        how = 0, 0, 0, as_uint32(root, "root"), span.dtype
        return self._start(span, span, how, values, deadline, stream, callback)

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
        """Pushes this worker's share of the next round: any keys, or none. It completes when every
        server has applied the round, and `out` then has the keys' new values."""
        options = 0, 0, deadline, stream, callback
        return self._transfer(Kind.ROUND, keys, values, lengths, out, None, *options)

    def _start(
        self,
        source: Span,
        target: Span,
        how: tuple[int, int, int, int, str | None],
        result: Any,
        deadline: float | None,
        stream: int | None,
        callback: Callback | None,
    ) -> Ticket[Any]:
        ticket = Ticket(self._link, (source, target), result, callback)
        _core.collective(
            ticket._handle,
            self._handle,
            source.address,
            target.address,
            source.size,
            *how,
            seconds_or_never(deadline),
            stream_for(stream, source, target),
        )
        return ticket
