"""The communication hook, and its state.

Like gloo, the hook waits for other ranks only at the end of a backward pass. Before that they may
be waiting for this one, in a collective of the program's or for another model's gradients.
"""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import torch.distributed as dist

import pslite
from pslite.torch import _absence, _models

# With these an all-reduce may end when this worker or another has given up waiting.
_GIVEN_UP = "TIMED_OUT", "CANCELLED", "REJECTED"


# Runs a function that waits for other ranks, as late as the caller allows.
_Later: TypeAlias = Callable[[Callable[[], None]], None]


class _Flight(NamedTuple):
    """One all-reduce."""

    ticket: pslite.Ticket[Any]
    number: int
    began: float


class State:
    """The hook's state: a worker `node` and its `group`. With a `block_size`, blocks of that many
    bytes don't travel if they are all zeros."""

    __module__ = "pslite.torch"

    def __init__(self, node: pslite.Node, app: int = 0, *, block_size: int = 0) -> None:
        self.node = node
        self.group = node.group(app)
        self.block_size = block_size
        servers = range(node.count(pslite.Role.SERVER))
        self._pins = any(node.peer(pslite.Role.SERVER, rank).van == "rdma" for rank in servers)
        self._pinned: dict[tuple[int, int], pslite.Registration] = {}
        self._used: set[tuple[int, int]] = set()
        self._flying: list[_Flight] = []
        self._name = f"{node._job}/{app}"
        self._sent = 0
        # Under join(), the number of ranks that still have batches, and the sends that wait for it.
        self._count: _Flight | None = None
        self._held: list[Callable[[], None]] = []

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copied or loaded model has no hook, and so None stands for the hook's state."""
        return type(None), ()

    def _pin(self, bucket: torch.Tensor) -> None:
        place = bucket.data_ptr(), bucket.numel()
        self._used.add(place)
        if place not in self._pinned:
            self._pinned[place] = self.node.register(bucket)

    def _unpin_stale(self) -> None:
        """DistributedDataParallel replaces its buckets after the first step."""
        if not self._used:  # another model of this backward pass has just done it
            return
        for place in self._pinned.keys() - self._used:
            self._pinned.pop(place).close()
        self._used.clear()

    def _all_reduce(self, values: Any, timeout: float, **options: Any) -> _Flight:
        began = time.monotonic()
        deadline = timeout * (1 + len(self._flying))  # as on gloo, each bucket has its own
        ticket = self.group.all_reduce(values, deadline=deadline, **options)
        self._sent += 1
        return _Flight(ticket, self._sent, began)

    def _send(
        self, gradients: torch.Tensor, active: _Flight | None, timeout: float, callback: Any
    ) -> None:
        """Averages over all workers, or over as many as `active` has counted."""
        workers = self.node.count()
        divisor = workers if active is None else int(active.ticket.wait()[0])
        if divisor != workers:
            gradients.div_(divisor)
        if self._pins:
            self._pin(gradients)
        options = {"average": divisor == workers, "block_size": self.block_size}
        self._flying.append(self._all_reduce(gradients, timeout, callback=callback, **options))

    def _count_active(self, group: dist.ProcessGroup, timeout: float) -> None:
        self._send_held(group, timeout)
        self._count = self._all_reduce(np.array([not _models.has_run_out()], np.int32), timeout)

    def _send_held(self, group: dist.ProcessGroup, timeout: float) -> None:
        held, self._held = self._held, []
        if held and self._count:
            try:
                self._await(self._count, group, timeout)
            except pslite.Error:
                self._count = None  # the program may go on
                raise
        for send in held:
            send()

    def _await(self, flight: _Flight, group: dist.ProcessGroup, timeout: float) -> None:
        try:
            try:
                flight.ticket.wait(timeout)
            except TimeoutError:
                flight.ticket.cancel()
            flight.ticket.wait()
        except pslite.Error as error:
            waited, call = time.monotonic() - flight.began, f"{self._name}/{flight.number}"
            is_given_up = error.status in _GIVEN_UP
            if is_given_up and (why := _absence.explain(group, call, waited, timeout)):
                raise pslite.Error(why, "TIMED_OUT") from error
            raise

    def _drain(self, group: dist.ProcessGroup, timeout: float) -> None:
        flying, self._flying = self._flying, []
        try:
            for flight in flying:
                self._await(flight, group, timeout)
        except pslite.Error:
            # The program may go on, and then the buckets must be its own again.
            for flight in flying:
                with contextlib.suppress(pslite.Error):
                    flight.ticket.cancel()
                    flight.ticket.wait()
            raise

    def _end_step(self, group: dist.ProcessGroup, timeout: float, later: _Later) -> None:
        """Unlike PyTorch's wait, this one helps to move the data, yields to Ctrl-C, and raises the
        library's own error."""
        self._send_held(group, timeout)
        self._count = None
        self._drain(group, timeout)
        self._unpin_stale()
        # The step ends when every worker has its averages, so that this process, with the server in
        # it, may end in any way. A failure means that one has done just that. Other ranks may come
        # to their models in another order, so each model asks before any of them waits.
        with contextlib.suppress(pslite.Error):
            confirmation = self.group.all_reduce(np.empty(0, np.int32), deadline=timeout)
            later(functools.partial(_wait_quietly, confirmation))


def _wait_quietly(ticket: pslite.Ticket[Any]) -> None:
    with contextlib.suppress(pslite.Error):
        ticket.wait()


def _choose_later() -> _Later:
    """The engine runs its callbacks in order, so the hook's come before the one in which the
    reducer waits for the futures: the reducer queues that after the last bucket's hook. Where no
    node is running, under join() or in a static graph's first step, the reducer waits at once."""
    if torch._C._current_autograd_node() is None:
        return lambda action: action()
    return torch.autograd.Variable._execution_engine.queue_callback


def _complete(future: torch.futures.Future[Any], gradients: torch.Tensor) -> None:
    """A new thread's device is GPU 0, on which completing the future would make a context."""
    try:
        if gradients.is_cuda:
            torch.cuda.set_device(gradients.device)
    finally:
        future.set_result(gradients)


def _future_for(gradients: torch.Tensor) -> torch.futures.Future[Any]:
    return torch.futures.Future(devices=[gradients.device] if gradients.is_cuda else None)


def _average_dense(
    state: State,
    gradients: torch.Tensor,
    active: _Flight | None,
    group: dist.ProcessGroup,
    timeout: float,
    later: _Later,
) -> torch.futures.Future[torch.Tensor]:
    future = _future_for(gradients)
    ended: list[pslite.Ticket[torch.Tensor]] = []

    def on_end(ticket: pslite.Ticket[torch.Tensor]) -> None:
        ended.append(ticket)
        _complete(future, gradients)

    def outcome(_: object) -> torch.Tensor:
        ended.pop().wait()
        return gradients

    # Every rank must send in the same order, so no bucket overtakes one that is held.
    state._held.append(lambda: state._send(gradients, active, timeout, on_end))
    if state._count is None or state._count.ticket.done():
        state._send_held(group, timeout)
    else:
        later(lambda: state._send_held(group, timeout))
    return future.then(outcome)


def _average_sparse(
    state: State,
    gradients: torch.Tensor,
    active: _Flight | None,
    group: dist.ProcessGroup,
    timeout: float,
    later: _Later,
) -> torch.futures.Future[torch.Tensor]:
    """It must keep its place among the process group's collectives, so it can't be held."""
    if active:
        state._await(active, group, timeout)
    divisor = int(active.ticket.wait()[0]) if active else state.node.count()
    work = dist.all_reduce(gradients.div_(divisor), group=group, async_op=True)
    future = _future_for(gradients)

    def finish() -> None:
        work.wait()
        future.set_result(gradients)

    later(finish)
    return future


def all_reduce_hook(
    state: State,
    bucket: dist.GradBucket,  # type: ignore[name-defined, unused-ignore]
) -> torch.futures.Future[torch.Tensor]:
    """For DistributedDataParallel.register_comm_hook: averages a bucket over the workers."""
    gradients: torch.Tensor = bucket.buffer()
    model = _models.owner_of(bucket)
    group = dist.distributed_c10d._get_default_group() if model is None else model.process_group
    timeout, later = _models.timeout_of(group, gradients.device), _choose_later()
    if model is not None:
        _models.check_size(model, state.node.count())
    if bucket.index() == 0:
        # The step before may have skipped its last bucket, and another model may be amid its own.
        state._flying = [earlier for earlier in state._flying if not earlier.ticket.done()]
    active = None
    if model is not None and _models.divides_by_active_ranks(model):
        if bucket.index() == 0 or state._count is None:
            state._count_active(group, timeout)
        active = state._count
    average = _average_sparse if gradients.is_sparse else _average_dense
    future = average(state, gradients, active, group, timeout, later)
    if bucket.is_last():
        later(lambda: state._end_step(group, timeout, later))
    return future


all_reduce_hook.__module__ = "pslite.torch"
