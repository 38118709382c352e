"""The communication hook, and its state."""

import contextlib
import time
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

import pslite
from pslite.torch import _absence, _models

# With these an all-reduce may end when this worker or another has given up waiting.
_GIVEN_UP = "TIMED_OUT", "CANCELLED", "REJECTED"


class _Flight(NamedTuple):
    """One bucket's all-reduce."""

    ticket: pslite.Ticket[torch.Tensor]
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
        for place in self._pinned.keys() - self._used:
            self._pinned.pop(place).close()
        self._used.clear()

    def _send(self, gradients: torch.Tensor, timeout: float, callback: Any) -> _Flight:
        if self._pins:
            self._pin(gradients)
        began = time.monotonic()
        ticket = self.group.all_reduce(
            gradients,
            average=True,
            block_size=self.block_size,
            deadline=timeout * (1 + len(self._flying)),  # as on gloo, each bucket has its own
            callback=callback,
        )
        self._sent += 1
        self._flying.append(_Flight(ticket, self._sent, began))
        return self._flying[-1]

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

    def _confirm(self, timeout: float) -> None:
        """Returns when every worker has its averages, so that this process, with the server in it,
        may end in any way. A failure means that one has done just that."""
        with contextlib.suppress(pslite.Error):
            self.group.all_reduce(np.empty(0, np.int32), deadline=timeout).wait()


def _complete(future: torch.futures.Future[Any], gradients: torch.Tensor) -> None:
    """A new thread's device is GPU 0, on which completing the future would make a context."""
    try:
        if gradients.is_cuda:
            torch.cuda.set_device(gradients.device)
    finally:
        future.set_result(gradients)


def all_reduce_hook(
    state: State,
    bucket: dist.GradBucket,  # type: ignore[name-defined, unused-ignore]
) -> torch.futures.Future[torch.Tensor]:
    """For DistributedDataParallel.register_comm_hook: averages a bucket over the workers."""
    gradients: torch.Tensor = bucket.buffer()
    is_last, workers = bucket.is_last(), state.node.count()
    model = _models.owner_of(bucket)
    group = dist.distributed_c10d._get_default_group() if model is None else model.process_group
    timeout = _models.timeout_of(group, gradients.device)
    active: pslite.Ticket[NDArray[np.int32]] | None = None
    if model is not None:
        _models.check_size(model, workers)
    if bucket.index() == 0:
        # The step before may have skipped its last bucket, and another model may be amid its own.
        state._flying = [earlier for earlier in state._flying if not earlier.ticket.done()]
    if model is not None and _models.divides_by_active_ranks(model):
        count = np.array([not _models.has_run_out()], np.int32)
        active = state.group.all_reduce(count, deadline=timeout * (2 + len(state._flying)))

    def rescaled() -> torch.Tensor:
        count = workers if active is None else int(active.wait()[0])
        return gradients if count == workers else gradients.mul_(workers / count)

    future: torch.futures.Future[Any] = torch.futures.Future(
        devices=[gradients.device] if gradients.is_cuda else None
    )
    if gradients.is_sparse:
        dist.all_reduce(gradients.div_(workers), group=group)
    elif is_last:
        state._send(gradients, timeout, None)
    else:
        ticket = state._send(gradients, timeout, lambda _: _complete(future, gradients)).ticket

        def outcome(_: object) -> torch.Tensor:
            ticket.wait()
            return rescaled()

        return future.then(outcome)
    if is_last:
        # Nothing is left to overlap with. Unlike PyTorch's wait, this one helps to move the data,
        # yields to Ctrl-C, and raises the library's own error.
        state._drain(group, timeout)
    result = rescaled()
    if is_last:
        state._confirm(timeout)
        state._unpin_stale()
    future.set_result(result)
    return future


all_reduce_hook.__module__ = "pslite.torch"
