"""What the hook must know of a model and its process group, and PyTorch doesn't pass to it."""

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

# For each parameter, a weak reference to its model.
_owners = WeakIdKeyDictionary()


def _nobody() -> None:
    return None


def remember(model: DistributedDataParallel) -> None:
    for parameter in model.parameters():
        _owners[parameter] = weakref.ref(model)


def _all_models() -> list[DistributedDataParallel]:
    found = (each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))
    return [model for model in found if hasattr(model, "reducer")]


def owner_of(bucket: Any) -> DistributedDataParallel | None:
    """A model that was given the hook without attach() is looked for, once."""
    parameters: list[torch.Tensor] = getattr(bucket, "parameters", list)()
    if not parameters:
        return None
    owner: Callable[[], DistributedDataParallel | None] | None = _owners.get(parameters[0])
    if owner is None or (owner is not _nobody and owner() is None):
        _owners[parameters[0]] = _nobody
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
    """Whether it is under join(divide_by_initial_world_size=False)."""
    join = model._join_config
    return bool(join.enable and join.is_first_joinable and not model._divide_by_initial_world_size)


def has_run_out() -> bool:
    """Whether the hook was called by join(), with zeros, for a rank that has no more batches."""
    calls = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_name == "_match_all_reduce_for_bwd_pass" for frame, _ in calls)


def gpu_for(group: dist.ProcessGroup, device: torch.device | None) -> torch.device | None:
    """The GPU through which a group without a CPU backend talks. PyTorch would take the current
    one, which is GPU 0 in every rank of a program that has not selected its own."""
    if {kind.type for kind in group._device_types} != {"cuda"}:
        return None
    device = device or getattr(group, "bound_device_id", None)
    device = device or next((model.device for model in _all_models()), None)
    if device is not None and device.type == "cuda":
        return device
    local_rank = int(os.environ.get("LOCAL_RANK", dist.get_rank()))
    index = torch.cuda.current_device() or local_rank % torch.cuda.device_count()
    return torch.device("cuda", index)


def store_of(group: dist.ProcessGroup) -> Any:
    return dist.distributed_c10d._get_process_group_store(group)


def timeout_of(group: dist.ProcessGroup, device: torch.device | None = None) -> float:
    """In seconds. A program may change it at any time."""
    devices = group._device_types
    for kind in sorted(devices, key=lambda kind: device is None or kind.type != device.type):
        backend = group._get_backend(kind)
        options = getattr(getattr(backend, "wrapped_pg", backend), "options", None)
        if seconds := options and options._timeout.total_seconds():
            return float(seconds)
    return float(dist.constants.default_pg_timeout.total_seconds())
