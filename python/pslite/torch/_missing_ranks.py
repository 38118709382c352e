"""Finds the ranks that did not join an all-reduce which timed out.

When one worker gives up an all-reduce, it fails on every worker that has started it. Each of those
writes its waiting time to the process group's store. A rank that writes nothing is missing.
"""

import contextlib
import threading
import time
from typing import Any

import torch.distributed as dist

from pslite.torch._models import store_of

_COLLECT_TIMEOUT = 2.0
_POLL_INTERVAL = 0.05


def _collect(
    store: Any, key: str, ranks: list[int], own_wait: float, waits: dict[int, float]
) -> None:
    """Writes this rank's waiting time to the store, and reads those of all ranks into `waits`."""
    deadline = time.monotonic() + _COLLECT_TIMEOUT
    # The store raises RuntimeError if its host has exited.
    with contextlib.suppress(RuntimeError):
        store.set(f"{key}/{dist.get_rank()}", str(1 + round(1000 * own_wait)))
        while len(waits) < len(ranks) and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL)
            for rank in ranks:
                # Adding 0 reads an absent key as 0. Old versions of PyTorch have no check().
                if rank not in waits and (milliseconds := store.add(f"{key}/{rank}", 0)):
                    waits[rank] = milliseconds / 1000


def explain(group: dist.ProcessGroup, call: str, waited: float, timeout: float) -> str | None:
    """Returns an error message that names the missing ranks, or None if no rank timed out. `call`
    identifies the failed all-reduce, and must be the same on all ranks."""
    ranks = dist.get_process_group_ranks(group)
    found: dict[int, float] = {}
    # The store is read on another thread, because a store on a frozen host never answers.
    arguments = store_of(group), f"pslite/{call}", ranks, waited, found
    thread = threading.Thread(target=_collect, args=arguments, daemon=True)
    thread.start()
    thread.join(2 * _COLLECT_TIMEOUT)
    waits = found.copy()
    if max([waited, *waits.values()]) < timeout:
        return None
    summary = f"the gradients were not averaged within the process group's timeout of {timeout:g} s"
    if not waits:
        return (
            f"{summary}, and the group's store doesn't answer. It usually runs in rank 0 or beside "
            "it, so check whether rank 0 is frozen or cut off"
        )
    missing = [rank for rank in ranks if rank not in waits]
    late = [
        rank for rank in ranks if rank in waits and waits[rank] < _COLLECT_TIMEOUT <= timeout / 2
    ]
    if not missing and not late:
        return f"{summary}, though every rank sent them. Check the network, or raise the timeout"
    return (
        f"{summary}: {', '.join(f'rank {rank}' for rank in missing or late)} did not send them. "
        "Every rank must run the same steps; for uneven inputs use model.join(), and for a slow "
        "rank raise the `timeout` of init_process_group"
    )
