"""Lets DistributedDataParallel average its gradients through pslite:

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
from pslite.torch._hook import State, all_reduce_hook

__all__ = ["State", "all_reduce_hook", "attach", "start"]

# At exit a node goes on serving the workers that are behind it, but not for ever: they may work
# alone for hours, or wait for this process in PyTorch's own collectives.
_EXIT_TIMEOUT = 30.0

# The states that attach() has started: one for each process group, or one for all where the user's
# settings name the scheduler's port, and so a single job.
_started: weakref.WeakKeyDictionary[object, State] = weakref.WeakKeyDictionary()
# Their nodes, each with a weak reference to its group, which the state holds.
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
    """Joins the job as a worker with a summing server beside it, unless DMLC_ROLE says otherwise.
    Every rank of `process_group`, by default the whole world, must call it. `fixed_order` makes
    runs repeat bit for bit; `settings` are as for pslite.start."""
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
    with contextlib.ExitStack() as holds:
        node = pslite.start(**_settings.complete(settings, group, device, holds))
    node._exit_patience = _EXIT_TIMEOUT
    try:
        if node.is_server:
            node.aggregate(fixed_order=fixed_order)
        return State(node, block_size=block_size)
    except BaseException as error:
        node._abandon(error)
        raise


def _end_unused_nodes() -> None:
    """Those of process groups that have been destroyed, once their models have gone too."""
    if _nodes:
        gc.collect()
    for node in [node for node, group in _nodes.items() if group() is None]:
        del _nodes[node]
        with contextlib.suppress(pslite.Error):
            node._finish(None, patience=0)


def _state_for(model: DistributedDataParallel) -> State:
    key = State if _settings.Given({}).text("DMLC_PS_ROOT_PORT") else model.process_group
    if key not in _started:
        _end_unused_nodes()
        state = _started[key] = _start(model.process_group, model.device, {})
        _nodes[state.node] = weakref.ref(state.group)
    return _started[key]


def attach(model: DistributedDataParallel, state: State | None = None) -> State:
    """Registers the hook on `model`. Without a `state` it calls start(), once for each process
    group."""
    model = getattr(model, "_orig_mod", model)  # under torch.compile
    if not isinstance(model, DistributedDataParallel):
        raise TypeError(f"`model` is a {type(model).__name__}, not a DistributedDataParallel")
    state = state or _state_for(model)
    _models.check_size(model, state.node.count())
    model.register_comm_hook(state, all_reduce_hook)
    _models.remember(model)
    # The reducer has the hook. Without this second entry, a saved model loads where pslite is not.
    with contextlib.suppress(AttributeError, ValueError):
        model._comm_hooks.remove((all_reduce_hook, state))
    return state
