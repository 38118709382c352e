"""The job that carries the operations of process groups."""

import collections
import contextlib
import hashlib
import re
from collections.abc import Mapping
from typing import Any

import pslite
from pslite.torch import _meeting, _settings

# A rank that ends waits this many seconds for the others, which may still need its last answers.
# The limit is needed because they may work alone for hours.
_DEPARTURE_TIMEOUT = 5.0
# A node can't depart while a frozen rank owes it an answer. It then leaves, this much later.
_LEAVING_TIMEOUT = 1.0


class Job:
    """A joint node, in a job whose workers are the global `ranks`. The node ends when the last of
    its communicators is closed."""

    def __init__(
        self, store: Any, rank: int, ranks: list[int], timeout: float, given: Mapping[str, object]
    ) -> None:
        meeting = _meeting.InStore(store, rank, ranks, timeout)
        with contextlib.ExitStack() as reservations:
            self.node = pslite.start(**_settings.for_backend(given, meeting, timeout, reservations))
        self.node._depart_after_at_exit = _DEPARTURE_TIMEOUT
        self._ranks = ranks
        self._open: set[pslite.Communicator] = set()
        self._opened: collections.Counter[str] = collections.Counter()

    def open(self, ranks: list[int]) -> pslite.Communicator:
        """Opens a communicator for some of the global ranks. PyTorch's name for their group will
        not do, because it gives a name again after a group has been destroyed."""
        workers = {rank: worker for worker, rank in enumerate(self._ranks)}
        digest = hashlib.sha256(str(ranks).encode()).hexdigest()[:16]
        self._opened[digest] += 1
        members = [workers[rank] for rank in ranks]
        communicator = self.node.communicator(members, name=f"{digest}-{self._opened[digest]}")
        self._open.add(communicator)
        return communicator

    def close(self, communicator: pslite.Communicator, waits_for_others: bool) -> None:
        communicator.close()
        self._open.discard(communicator)
        if not self._open:
            patience = _DEPARTURE_TIMEOUT if waits_for_others else 0
            # A lost or frozen rank has already failed the operations that needed it.
            with contextlib.suppress(pslite.Error):
                self.node._finish(patience + _LEAVING_TIMEOUT, patience)

    def in_global_ranks(self, ranks: list[int], message: str) -> str:
        """Rewrites the library's message about the communicator of `ranks`. There, a rank is one of
        the communicator, and a worker or a server is a node of the job."""

        def rename(match: re.Match[str]) -> str:
            word, number = match[1], int(match[2])
            is_node = word in ("worker", "server")
            known = self._ranks if is_node else ranks
            if number >= len(known):
                return match[0]
            return f"{'rank' if is_node else word} {known[number]}"

        # What a rank said when it left is the program's own text.
        own, *quoted = re.split("(it left the job)", message, maxsplit=1)
        own = re.sub(r" on the communicator \S+", "", own)
        own = re.sub(r"server (\d+) and (?=worker \1\b)|worker (\d+) and (?=server \2\b)", "", own)
        own = re.sub(r"(?<=\d \()worker \d+ ", "", own)
        own = re.sub(r"\b([Rr]ank|root|worker|server) (\d+)\b", rename, own)
        return "".join([own, *quoted])
