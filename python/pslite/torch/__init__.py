"""Importing this module gives torch.distributed the backend "pslite":

dist.init_process_group("pslite")

On any backend, it also lets DistributedDataParallel average its gradients on summing servers:

model = DistributedDataParallel(model)
pslite.torch.attach(model)
"""

import contextlib
import gc
import os
import weakref

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import pslite
from pslite.torch import _models, _settings
from pslite.torch._embedding_bag import EmbeddingBag
from pslite.torch._hook import State, all_reduce_hook
from pslite.torch._table_optimizer import TableOptimizer

__all__ = ["EmbeddingBag", "State", "TableOptimizer", "all_reduce_hook", "attach", "start"]

# The backend needs PyTorch 2.7, which added this method. The hook also works with older versions.
if hasattr(dist.ProcessGroup, "shutdown"):
    from pslite.torch import _process_group

    _process_group.register()

# At exit, a node serves the slower workers for at most this many seconds. The limit is needed
# because they may work alone for hours, or wait for this process in a PyTorch collective.
_EXIT_TIMEOUT = 30.0

# The states that attach() has started, by process group. If the user has set the scheduler's port,
# only one job can exist, so all groups share one state under the key `State`.
_started: weakref.WeakKeyDictionary[object, State] = weakref.WeakKeyDictionary()
# The nodes of those states, each with a weak reference to its pslite.Group. Only the state holds
# the group, so a dead reference means that the node is unused.
_nodes: dict[pslite.Node, weakref.ref[pslite.Group]] = {}
os.register_at_fork(after_in_child=_started.clear)
os.register_at_fork(after_in_child=_nodes.clear)


def start(
    *,
    block_size: int = 0,
    fixed_order: bool = False,
    process_group: dist.ProcessGroup | None = None,
    **settings: object,
) -> State:
    """Joins the job as a worker and a summing server, unless DMLC_ROLE gives another role.

    Every rank of `process_group` must call it. The default is the group of all ranks. With
    `fixed_order`, every run gives the same bits. `block_size` is as for State, and `settings` are
    as for pslite.start.
    """
    group = process_group or dist.group.WORLD
    return _start(group, None, settings, block_size=block_size, fixed_order=fixed_order)


def _start(
    group: dist.ProcessGroup | None,
    device: torch.device | None,
    settings: dict[str, object],
    *,
    block_size: int = 0,
    fixed_order: bool = False,
) -> State:
    with contextlib.ExitStack() as reservations:
        node = pslite.start(**_settings.for_this_rank(settings, group, device, reservations))
    node._depart_after_at_exit = _EXIT_TIMEOUT
    try:
        if node.is_server:
            node.aggregate(fixed_order=fixed_order)
        return State(node, block_size=block_size)
    except BaseException as error:
        node._leave_because_of(error)
        raise


def _end_unused_nodes() -> None:
    """Ends each node whose process group has been destroyed and whose models have been freed."""
    if _nodes:
        gc.collect()
    for node in [node for node, group in _nodes.items() if group() is None]:
        del _nodes[node]
        with contextlib.suppress(pslite.Error):
            node._finish(None, depart_after=0)


def _state_for(model: DistributedDataParallel) -> State:
    key = State if _settings.UserSettings({}).text("DMLC_PS_ROOT_PORT") else model.process_group
    if key not in _started:
        _end_unused_nodes()
        state = _started[key] = _start(model.process_group, model.device, {})
        _nodes[state.node] = weakref.ref(state.group)
    return _started[key]


def attach(model: DistributedDataParallel, state: State | None = None) -> State:
    """Registers the hook on `model`, and returns the hook's state. Without a `state`, it calls
    start() once for each process group."""
    # torch.compile wraps the model, and keeps the original in _orig_mod.
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, DistributedDataParallel):
        raise TypeError(f"`model` is a {type(model).__name__}, not a DistributedDataParallel")
    state = state or _state_for(model)
    _models.check_size(model, state.node.count())
    model.register_comm_hook(state, all_reduce_hook)
    _models.remember(model)
    # PyTorch's reducer now holds the hook. The model also lists the hook, only in order to pickle
    # it. Removing that entry lets a saved model load where pslite is not installed.
    with contextlib.suppress(AttributeError, ValueError):
        model._comm_hooks.remove((all_reduce_hook, state))
    return state
