"""Lets DistributedDataParallel average its gradients through pslite:

model = DistributedDataParallel(model)
pslite.torch.attach(model)
"""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import pslite

__all__ = ["State", "all_reduce_hook", "attach", "start"]

# At exit a node goes on serving the workers that are behind it, but not for ever: it can't tell
# sys.exit(1) from success, and the others may be waiting for it in PyTorch's own collectives.
_EXIT_TIMEOUT = 30.0


class State:
    """The hook's state: a worker `node` and its `group`. With a `block_size`, blocks of that many
    bytes don't travel if they are all zeros."""

    def __init__(self, node: pslite.Node, app: int = 0, *, block_size: int = 0) -> None:
        self.node = node
        self.group = node.group(app)
        self.block_size = block_size
        servers = range(node.count(pslite.Role.SERVER))
        self._pins = any(node.peer(pslite.Role.SERVER, rank).van == "rdma" for rank in servers)
        self._pinned: dict[tuple[int, int], pslite.Registration] = {}
        self._used: set[tuple[int, int]] = set()
        self._flying: list[pslite.Ticket[torch.Tensor]] = []

    def _pin(self, bucket: torch.Tensor) -> None:
        place = bucket.data_ptr(), bucket.numel()
        self._used.add(place)
        if place not in self._pinned:
            self._pinned[place] = self.node.register(bucket)

    def _drain(self) -> None:
        flying, self._flying = self._flying, []
        for ticket in flying:
            ticket.wait()

    def _unpin_stale(self) -> None:
        """DistributedDataParallel replaces its buckets after the first step."""
        for place in self._pinned.keys() - self._used:
            self._pinned.pop(place).close()
        self._used.clear()


def all_reduce_hook(
    state: State,
    bucket: dist.GradBucket,  # type: ignore[name-defined, unused-ignore]
) -> torch.futures.Future[torch.Tensor]:
    """For DistributedDataParallel.register_comm_hook: averages a bucket over the workers."""
    gradients = bucket.buffer()
    if gradients.is_sparse:
        raise TypeError(
            "pslite takes no sparse gradients. Make the layer with sparse=False, and give "
            "pslite.torch.start a block_size so that zeros don't travel"
        )
    if state._pins:
        state._pin(gradients)
    future: torch.futures.Future[Any] = torch.futures.Future(
        devices=[gradients.device] if gradients.is_cuda else None
    )
    is_last = bucket.is_last()
    ticket = state.group.all_reduce(
        gradients,
        average=True,
        block_size=state.block_size,
        callback=None if is_last else lambda _: future.set_result(gradients),
    )
    if bucket.index() == 0:
        # The step before may have skipped its last bucket, and another model may be amid its own.
        state._flying = [earlier for earlier in state._flying if not earlier.done()]
    state._flying.append(ticket)
    if not is_last:
        return future.then(lambda _: ticket.wait())
    # Nothing is left to overlap with. Unlike PyTorch's wait, this one helps to move the data,
    # yields to Ctrl-C, and raises the library's own error.
    state._drain()
    state._unpin_stale()
    future.set_result(gradients)
    return future


def _stand_in_for_launcher() -> None:
    """Under torch.multiprocessing.spawn, only the process group knows who this process is."""
    if dist.is_initialized():
        os.environ.setdefault("RANK", str(dist.get_rank()))
        os.environ.setdefault("WORLD_SIZE", str(dist.get_world_size()))


def _layout(given_servers: object) -> dict[str, object]:
    """Every process is a worker. Where there are fewer servers, the first processes have them."""
    servers = str(given_servers or os.environ.get("DMLC_NUM_SERVER", "")).strip()
    tasks = os.environ.get("WORLD_SIZE", "")
    if servers.isdecimal() and tasks.isdecimal() and int(servers) < int(tasks):
        return {"DMLC_NUM_WORKER": tasks}
    return {"DMLC_ROLE": "joint"}


def start(*, block_size: int = 0, fixed_order: bool = False, **settings: object) -> State:
    """Joins the job as a worker with a summing server beside it, unless DMLC_ROLE says otherwise.
    `fixed_order` makes runs repeat bit for bit; `settings` are as for pslite.start."""
    _stand_in_for_launcher()
    if not os.environ.get("DMLC_ROLE") and "DMLC_ROLE" not in settings:
        settings = _layout(settings.get("DMLC_NUM_SERVER")) | settings
    node = pslite.start(**settings)
    node._exit_timeout = _EXIT_TIMEOUT
    try:
        if node.is_server:
            node.aggregate(fixed_order=fixed_order)
        return State(node, block_size=block_size)
    except BaseException as error:
        node._abandon(error)
        raise


_started: State | None = None


def attach(model: DistributedDataParallel, state: State | None = None) -> State:
    """Registers the hook on `model`. Without a `state` it calls start(), once in a process."""
    global _started
    if not isinstance(model, DistributedDataParallel):
        raise TypeError(f"`model` is a {type(model).__name__}, not a DistributedDataParallel")
    if state is None:
        state = _started = _started or start()
    replicas, workers = dist.get_world_size(model.process_group), state.node.count()
    if replicas != workers:
        raise ValueError(
            f"the model has {replicas} replicas, but pslite's job has {workers} workers, "
            "over whom it would average"
        )
    model.register_comm_hook(state, all_reduce_hook)
    return state
