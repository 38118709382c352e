"""The communication hook, and its state.

Like gloo, the hook waits for other ranks only at the end of a backward pass. Waiting earlier could
deadlock, because the other ranks may be waiting for this one: in a collective of the program, or
for the gradients of another model.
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
from pslite.torch import _missing_ranks, _models

# An all-reduce may fail with these statuses when this worker or another has stopped waiting.
_TIMEOUT_STATUSES = "TIMED_OUT", "CANCELLED", "REJECTED"


# Takes a function that waits for other ranks, and runs it as late as PyTorch allows.
_Defer: TypeAlias = Callable[[Callable[[], None]], None]


class _AllReduce(NamedTuple):
    """An all-reduce that has been started. Its `number` is the same on all ranks."""

    ticket: pslite.Ticket[Any]
    number: int
    start_time: float


class State:
    """The hook's state: a worker `node` and its `group`. With a `block_size`, blocks of that many
    bytes are not sent if they are all zeros."""

    __module__ = "pslite.torch"

    def __init__(self, node: pslite.Node, app: int = 0, *, block_size: int = 0) -> None:
        self.node = node
        self.group = node.group(app)
        self.block_size = block_size
        servers = range(node.count(pslite.Role.SERVER))
        self._registers_buckets = any(
            node.peer(pslite.Role.SERVER, rank).van == "rdma" for rank in servers
        )
        self._registered: dict[tuple[int, int], pslite.Registration] = {}
        self._used: set[tuple[int, int]] = set()
        self._in_flight: list[_AllReduce] = []
        self._name = f"{node._job_id}/{app}"
        self._started_count = 0
        # Under join(), an all-reduce counts the ranks that still have batches. The sends that need
        # this count are postponed until it has completed.
        self._active_count: _AllReduce | None = None
        self._postponed: list[Callable[[], None]] = []

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """Pickles the state as None, because a copied or loaded model has no hook."""
        return type(None), ()

    def _register(self, bucket: torch.Tensor) -> None:
        key = bucket.data_ptr(), bucket.numel()
        self._used.add(key)
        if key not in self._registered:
            self._registered[key] = self.node.register(bucket)

    def _deregister_unused(self) -> None:
        """Deregisters the buckets that this step did not use. DistributedDataParallel replaces its
        buckets after the first step."""
        # The set is empty if another model of the same backward pass has just made this call.
        if not self._used:
            return
        for key in self._registered.keys() - self._used:
            self._registered.pop(key).close()
        self._used.clear()

    def _all_reduce(self, values: Any, timeout: float, **options: Any) -> _AllReduce:
        start_time = time.monotonic()
        # As on gloo, each bucket gets the whole timeout, after the buckets before it.
        deadline = timeout * (1 + len(self._in_flight))
        ticket = self.group.all_reduce(values, deadline=deadline, **options)
        self._started_count += 1
        return _AllReduce(ticket, self._started_count, start_time)

    def _send(
        self, gradients: torch.Tensor, active: _AllReduce | None, timeout: float, callback: Any
    ) -> None:
        """Starts to average `gradients` over all workers, or over as many as `active` has
        counted."""
        workers = self.node.count()
        divisor = workers if active is None else int(active.ticket.wait()[0])
        if divisor != workers:
            gradients.div_(divisor)
        if self._registers_buckets:
            self._register(gradients)
        options = {"average": divisor == workers, "block_size": self.block_size}
        self._in_flight.append(self._all_reduce(gradients, timeout, callback=callback, **options))

    def _count_active(self, group: dist.ProcessGroup, timeout: float) -> None:
        self._send_postponed(group, timeout)
        self._active_count = self._all_reduce(
            np.array([not _models.has_no_more_batches()], np.int32), timeout
        )

    def _send_postponed(self, group: dist.ProcessGroup, timeout: float) -> None:
        postponed, self._postponed = self._postponed, []
        if postponed and self._active_count:
            try:
                self._await(self._active_count, group, timeout)
            except pslite.Error:
                # The program may catch the error and run another step, which needs a new count.
                self._active_count = None
                raise
        for send in postponed:
            send()

    def _await(self, reduction: _AllReduce, group: dist.ProcessGroup, timeout: float) -> None:
        """Waits for an all-reduce. After a timeout, it raises an error that names the missing
        ranks."""
        try:
            try:
                reduction.ticket.wait(timeout)
            except TimeoutError:
                reduction.ticket.cancel()
            reduction.ticket.wait()
        except pslite.Error as error:
            waited = time.monotonic() - reduction.start_time
            call = f"{self._name}/{reduction.number}"
            may_be_timeout = error.status in _TIMEOUT_STATUSES
            if may_be_timeout and (why := _missing_ranks.explain(group, call, waited, timeout)):
                raise pslite.Error(why, "TIMED_OUT") from error
            raise

    def _await_all(self, group: dist.ProcessGroup, timeout: float) -> None:
        in_flight, self._in_flight = self._in_flight, []
        try:
            for reduction in in_flight:
                self._await(reduction, group, timeout)
        except pslite.Error:
            # The program may catch the error and continue, so the library must stop using the
            # buckets.
            for reduction in in_flight:
                with contextlib.suppress(pslite.Error):
                    reduction.ticket.cancel()
                    reduction.ticket.wait()
            raise

    def _end_step(self, group: dist.ProcessGroup, timeout: float, defer: _Defer) -> None:
        """Waits for all gradients of the step. This is better than leaving the wait to PyTorch: the
        thread helps to move the data, Ctrl-C interrupts it, and a failure is a pslite.Error."""
        self._send_postponed(group, timeout)
        self._active_count = None
        self._await_all(group, timeout)
        self._deregister_unused()
        # An empty all-reduce confirms that every worker has its averages. After that, this process
        # and its server may exit in any way. If the confirmation fails, another process has done
        # so, and the failure is ignored. Other ranks may reach their models in another order, so
        # every model starts its confirmation before any model waits for one.
        with contextlib.suppress(pslite.Error):
            confirmation = self.group.all_reduce(np.empty(0, np.int32), deadline=timeout)
            defer(functools.partial(_wait_ignoring_errors, confirmation))


def _wait_ignoring_errors(ticket: pslite.Ticket[Any]) -> None:
    with contextlib.suppress(pslite.Error):
        ticket.wait()


def _choose_defer() -> _Defer:
    """Returns the function that postpones a wait to the end of the backward pass.

    The autograd engine runs its callbacks in order. The reducer queues its own wait for the futures
    after the last bucket's hook, so the hook's callbacks run first. Under join() and in the first
    step of a static graph, no autograd node is running and the reducer waits at once, so nothing
    can be postponed.
    """
    if torch._C._current_autograd_node() is None:
        return lambda action: action()
    return torch.autograd.Variable._execution_engine.queue_callback


def _complete(future: torch.futures.Future[Any], gradients: torch.Tensor) -> None:
    """Completes the future on the callback thread. That thread's current device is GPU 0 at first,
    so the device is set to avoid creating a CUDA context on GPU 0."""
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
    active: _AllReduce | None,
    group: dist.ProcessGroup,
    timeout: float,
    defer: _Defer,
) -> torch.futures.Future[torch.Tensor]:
    future = _future_for(gradients)
    ended: list[pslite.Ticket[torch.Tensor]] = []

    def on_end(ticket: pslite.Ticket[torch.Tensor]) -> None:
        ended.append(ticket)
        _complete(future, gradients)

    def outcome(_: object) -> torch.Tensor:
        ended.pop().wait()
        return gradients

    # Every rank must send its buckets in the same order, so this one queues behind any that are
    # postponed.
    state._postponed.append(lambda: state._send(gradients, active, timeout, on_end))
    if state._active_count is None or state._active_count.ticket.done():
        state._send_postponed(group, timeout)
    else:
        defer(lambda: state._send_postponed(group, timeout))
    return future.then(outcome)


def _average_sparse(
    state: State,
    gradients: torch.Tensor,
    active: _AllReduce | None,
    group: dist.ProcessGroup,
    timeout: float,
    defer: _Defer,
) -> torch.futures.Future[torch.Tensor]:
    """Averages sparse gradients through the process group. This all-reduce cannot be postponed,
    because it must keep its order among the group's other collectives."""
    if active:
        state._await(active, group, timeout)
    divisor = int(active.ticket.wait()[0]) if active else state.node.count()
    work = dist.all_reduce(gradients.div_(divisor), group=group, async_op=True)
    future = _future_for(gradients)

    def finish() -> None:
        work.wait()
        future.set_result(gradients)

    defer(finish)
    return future


def all_reduce_hook(
    state: State,
    bucket: dist.GradBucket,  # type: ignore[name-defined, unused-ignore]
) -> torch.futures.Future[torch.Tensor]:
    """Averages a bucket of gradients over all workers. Pass it to register_comm_hook()."""
    gradients: torch.Tensor = bucket.buffer()
    model = _models.owner_of(bucket)
    group = dist.distributed_c10d._get_default_group() if model is None else model.process_group
    timeout, defer = _models.timeout_of(group, gradients.device), _choose_defer()
    if model is not None:
        _models.check_size(model, state.node.count())
    if bucket.index() == 0:
        # Forget only the completed all-reduces. The previous step may have skipped its last bucket,
        # and another model may be in the middle of its step.
        state._in_flight = [earlier for earlier in state._in_flight if not earlier.ticket.done()]
    active = None
    if model is not None and _models.divides_by_active_ranks(model):
        if bucket.index() == 0 or state._active_count is None:
            state._count_active(group, timeout)
        active = state._active_count
    average = _average_sparse if gradients.is_sparse else _average_dense
    future = average(state, gradients, active, group, timeout, defer)
    if bucket.is_last():
        defer(lambda: state._end_step(group, timeout, defer))
    return future


all_reduce_hook.__module__ = "pslite.torch"
