"""Two ways in which the ranks of a group exchange what they need to start a job."""

import json
import secrets
import time
from typing import Any, Protocol

import torch.distributed as dist

from pslite import _core
from pslite._errors import Error
from pslite.torch import _models

_PREFIX = "pslite"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1


class Meeting(Protocol):
    """Every rank of the group must make the same calls."""

    # This process's rank in the group, and the global rank of each member.
    rank: int
    ranks: list[int]
    store: Any

    def gather(self, own: object) -> list[Any]:
        """Returns `own` from every rank. It is anything that JSON can hold, and no secret."""

    def share_secret(self, secret: str) -> str:
        """Returns the `secret` of rank 0."""


class InGroup:
    """Meets through a process group that already works."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self.rank, self.ranks = group.rank(), dist.get_process_group_ranks(group)
        self.store = _models.store_of(group)

    def gather(self, own: object) -> list[Any]:
        gathered: list[Any] = [None] * len(self.ranks)
        dist.all_gather_object(gathered, own, self._group)
        return gathered

    def share_secret(self, secret: str) -> str:
        return str(self.gather(secret if self.rank == 0 else None)[0])


class InStore:
    """Meets through a store, which shows its contents to any client.

    The store may hold the keys of an earlier meeting, even of one that broke off: torchrun can keep
    its store when it restarts the ranks. So the ranks first agree on a new prefix for their keys.
    """

    def __init__(self, store: Any, rank: int, ranks: list[int], timeout: float) -> None:
        self.store, self.rank, self.ranks = store, rank, ranks
        self._timeout, self._deadline = timeout, time.monotonic() + timeout
        self._pause = _FIRST_PAUSE
        self._round = 0
        self._prefix = self._announce_prefix() if rank == 0 else self._ask_for_prefix()

    def _ask_for_prefix(self) -> str:
        """Asks under a new random name, so that no earlier answer can match."""
        name = secrets.token_hex(16)
        self.store.set(f"{_PREFIX}/asks/{self.rank}", name)
        prefix = self._get(f"{_PREFIX}/answer/{name}", 0)
        self.store.set(f"{prefix}/knows/{self.rank}", name)
        return prefix

    def _announce_prefix(self) -> str:
        """Answers whatever name each rank has in the store, until the rank has confirmed."""
        prefix = f"{_PREFIX}/{secrets.token_hex(16)}"
        answered: set[str] = set()
        waiting = list(range(1, len(self.ranks)))
        while waiting:
            for rank in waiting:
                question = f"{_PREFIX}/asks/{rank}"
                name = self.store.get(question).decode() if self.store.check([question]) else None
                if name and name not in answered:
                    answered.add(name)
                    self.store.set(f"{_PREFIX}/answer/{name}", prefix)
            self._pause_for(waiting)
            waiting = [rank for rank in waiting if not self.store.check([f"{prefix}/knows/{rank}"])]
        return prefix

    def _pause_for(self, missing: list[int]) -> None:
        if time.monotonic() > self._deadline:
            names = ", ".join(f"rank {self.ranks[rank]}" for rank in missing)
            raise Error(
                f"the process group did not start within its timeout of {self._timeout:g} s: "
                f"rank {self.ranks[self.rank]} was still waiting for {names}",
                "TIMED_OUT",
            )
        time.sleep(self._pause)
        self._pause = min(1.2 * self._pause, _LONGEST_PAUSE)

    def _get(self, key: str, writer: int) -> str:
        """Polls, because the store's own wait ignores Ctrl-C and does not say who is late."""
        while not self.store.check([key]):
            self._pause_for([writer])
        self._pause = _FIRST_PAUSE
        return str(self.store.get(key).decode())

    def gather(self, own: object) -> list[Any]:
        self._round += 1
        key = f"{self._prefix}/{self._round}"
        self.store.set(f"{key}/{self.rank}", json.dumps(own))
        if self.rank == 0:
            texts = (self._get(f"{key}/{rank}", rank) for rank in range(len(self.ranks)))
            self.store.set(key, f"[{','.join(texts)}]")
        return list(json.loads(self._get(key, 0)))

    def share_secret(self, secret: str) -> str:
        """Rank 0 encrypts the secret for each rank, with a public key that the rank has made."""
        public_key, secret_key = _core.new_key_pair()
        keys = [bytes.fromhex(key) for key in self.gather(public_key.hex())]
        boxes = [_core.seal(secret.encode(), key).hex() for key in keys if self.rank == 0]
        box = bytes.fromhex(self.gather(boxes)[0][self.rank])
        return _core.unseal(box, public_key, secret_key).decode()
