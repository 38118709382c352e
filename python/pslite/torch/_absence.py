"""Names the ranks for which an all-reduce waited in vain.

When one worker gives up, the call fails on all that have made it. Each then says so in the process
group's store, and whoever doesn't is missing.
"""

import contextlib
import threading
import time
from typing import Any

import torch.distributed as dist

from pslite.torch._models import store_of

_PATIENCE = 2.0
_PAUSE = 0.05


def _collect(store: Any, key: str, ranks: list[int], own: float, waits: dict[int, float]) -> None:
    deadline = time.monotonic() + _PATIENCE
    with contextlib.suppress(RuntimeError):  # the store's host has gone
        store.set(f"{key}/{dist.get_rank()}", str(own))
        while len(waits) < len(ranks) and time.monotonic() < deadline:
            time.sleep(_PAUSE)
            for rank in ranks:
                if rank not in waits and store.check([f"{key}/{rank}"]):
                    waits[rank] = float(store.get(f"{key}/{rank}"))


def explain(group: dist.ProcessGroup, call: str, waited: float, timeout: float) -> str | None:
    """`call` names the failed call alike on all ranks. Returns None unless a rank timed out."""
    ranks = dist.get_process_group_ranks(group)
    found: dict[int, float] = {}
    # On a thread, because a store whose host is frozen never answers.
    arguments = store_of(group), f"pslite/{call}", ranks, waited, found
    thread = threading.Thread(target=_collect, args=arguments, daemon=True)
    thread.start()
    thread.join(2 * _PATIENCE)
    waits = found.copy()
    if max([waited, *waits.values()]) < timeout:
        return None
    opening = f"the gradients were not averaged within the process group's timeout of {timeout:g} s"
    if not waits:
        return (
            f"{opening}, and the group's store doesn't answer. It usually runs in rank 0 or beside "
            "it, so check whether rank 0 is frozen or cut off"
        )
    missing = [rank for rank in ranks if rank not in waits]
    late = [rank for rank in ranks if rank in waits and waits[rank] < _PATIENCE <= timeout / 2]
    if not missing and not late:
        return f"{opening}, though every rank sent them. Check the network, or raise the timeout"
    return (
        f"{opening}: {', '.join(f'rank {rank}' for rank in missing or late)} did not send them. "
        "Every rank must run the same steps; for uneven inputs use model.join(), and for a slow "
        "rank raise the `timeout` of init_process_group"
    )
