"""Finds the facts about a model and its process group that PyTorch does not pass to the hook."""

import gc
import os
import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

# Maps each parameter to a weak reference to its model.
_owners = WeakIdKeyDictionary()


def _no_model() -> None:
    """Takes the place of the weak reference for a parameter whose model was not found."""
    return None


def remember(model: DistributedDataParallel) -> None:
    for parameter in model.parameters():
        _owners[parameter] = weakref.ref(model)


def _all_models() -> list[DistributedDataParallel]:
    found = (each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))
    return [model for model in found if hasattr(model, "reducer")]


def owner_of(bucket: Any) -> DistributedDataParallel | None:
    """Returns the model that `bucket` belongs to, or None. If the hook was registered without
    attach(), the model is not known, so all objects are searched for it once."""
    parameters: list[torch.Tensor] = getattr(bucket, "parameters", list)()
    if not parameters:
        return None
    owner: Callable[[], DistributedDataParallel | None] | None = _owners.get(parameters[0])
    if owner is None or (owner is not _no_model and owner() is None):
        _owners[parameters[0]] = _no_model
        for model in _all_models():
            remember(model)
        owner = _owners[parameters[0]]
    return owner()


def check_size(model: DistributedDataParallel, workers: int) -> None:
    replicas = model.process_group.size()
    if replicas != workers:
        raise ValueError(
            f"the model has {replicas} replicas, but pslite's job has {workers} workers, "
            "over whom it would average"
        )


def divides_by_active_ranks(model: DistributedDataParallel) -> bool:
    """Returns whether the model runs under join(divide_by_initial_world_size=False)."""
    join = model._join_config
    return bool(join.enable and join.is_first_joinable and not model._divide_by_initial_world_size)


def has_no_more_batches() -> bool:
    """Returns whether this rank has no more batches. join() then calls the hook with zeros."""
    calls = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_name == "_match_all_reduce_for_bwd_pass" for frame, _ in calls)


def _device_types(group: dist.ProcessGroup) -> list[torch.device]:
    if hasattr(group, "_device_types"):
        return group._device_types
    # PyTorch 2.0 does not list them.
    return [torch.device("cuda" if dist.get_backend(group) == "nccl" else "cpu")]


def gpu_for(group: dist.ProcessGroup, device: torch.device | None) -> torch.device | None:
    """Returns the GPU for the collectives of a group that has no CPU backend, or None for other
    groups. PyTorch would use the current GPU, which is GPU 0 in every rank unless the program
    selects one."""
    if {kind.type for kind in _device_types(group)} != {"cuda"}:
        return None
    device = device or getattr(group, "bound_device_id", None)
    device = device or next((model.device for model in _all_models()), None)
    if device is not None and device.type == "cuda":
        return device
    local_rank = int(os.environ.get("LOCAL_RANK", dist.get_rank()))
    index = torch.cuda.current_device() or local_rank % torch.cuda.device_count()
    return torch.device("cuda", index)


def store_of(group: dist.ProcessGroup) -> Any:
    return dist.distributed_c10d._world.pg_map[group][1]


def timeout_of(group: dist.ProcessGroup, device: torch.device | None = None) -> float:
    """Returns the group's timeout in seconds. A program may change it at any time, so do not cache
    it."""
    devices = _device_types(group)
    for kind in sorted(devices, key=lambda kind: device is None or kind.type != device.type):
        backend = group._get_backend(kind)
        options = getattr(getattr(backend, "wrapped_pg", backend), "options", None)
        if seconds := options and options._timeout.total_seconds():
            return float(seconds)
    return float(dist.constants.default_pg_timeout.total_seconds())
