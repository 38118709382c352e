"""Pulls the rows that a batch needs, at once or ahead of time."""

import collections

import numpy as np
import torch

import pslite

# A prefetch that no forward pass has used is dropped after this many updates by its bag.
_MAX_UPDATES = 2
_MAX_PREFETCHES = 16


def dtype_of(table: pslite.Table) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, table.dtype)
    return dtype


def _as_int64(ids: torch.Tensor) -> torch.Tensor:
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"the ids have dtype {ids.dtype}, but must be whole numbers")
    return ids.reshape(-1).to(torch.int64)


class RowPull:
    """A pull of the distinct rows of a batch. The rows are followed by one row of zeros, which
    stands for the padding id."""

    def __init__(
        self,
        table: pslite.Table,
        batch: torch.Tensor,
        padding_id: int | None,
        create: bool,
        is_for_gpu: bool,
    ) -> None:
        if padding_id is None:
            ids, places = torch.unique(batch, return_inverse=True)
        else:
            is_real = batch != padding_id
            ids, real_places = torch.unique(batch[is_real], return_inverse=True)
            places = torch.full_like(batch, len(ids)).masked_scatter_(is_real, real_places)
        self.ids: torch.Tensor = ids.cpu()
        """The distinct ids, in ascending order."""
        self.places: torch.Tensor = places
        """For each id of the batch, the number of its row."""
        self.create = create
        self._table = table
        self._rows = self._new_rows(len(ids) + 1, is_for_gpu)
        self._rows[-1] = 0
        self._ticket = table.pull(self.ids, self._rows[:-1], create=create)
        self._repeats: list[tuple[torch.Tensor, pslite.Ticket[torch.Tensor]]] = []

    def _new_rows(self, count: int, is_pinned: bool) -> torch.Tensor:
        dtype = dtype_of(self._table)
        return torch.empty(count, self._table.dim, dtype=dtype, device="cpu", pin_memory=is_pinned)

    def repeat(self, changed: torch.Tensor | None) -> None:
        """Pulls those rows again whose ids are in `changed`, or all rows for None."""
        ids = self.ids.numpy()
        is_changed = np.full(len(ids), changed is None)
        if changed is not None and len(ids):
            # This takes a fraction of the time of isin(), which would sort both arrays.
            nearest = ids[:-1].searchsorted(changed.numpy())
            is_changed[nearest[ids[nearest] == changed.numpy()]] = True
        places = torch.from_numpy(np.flatnonzero(is_changed))
        out = self._new_rows(len(places), is_pinned=False)
        self._repeats.append((places, self._table.pull(self.ids[places], out, create=self.create)))

    def wait(self) -> torch.Tensor:
        self._ticket.wait()
        for places, ticket in self._repeats:
            self._rows.index_copy_(0, places, ticket.wait())
        return self._rows


class _Prefetch:
    def __init__(self, batch: torch.Tensor, pull: RowPull, allow_stale: bool, writes: int) -> None:
        self.batch = batch.clone()
        self.pull = pull
        self.allow_stale = allow_stale
        # The table's count of writes, as far as the pull has taken account of them.
        self.writes = writes
        self.updates = 0

    def has(self, batch: torch.Tensor) -> bool:
        return self.batch.shape == batch.shape and self.batch.to(batch.device).equal(batch)


class RowPuller:
    """Makes the pulls of one bag, and keeps its prefetches up to date."""

    def __init__(self, table: pslite.Table, padding_id: int | None) -> None:
        self._table = table
        self._padding_id = padding_id
        self._prefetches: collections.deque[_Prefetch] = collections.deque(maxlen=_MAX_PREFETCHES)

    def prefetch(
        self, ids: torch.Tensor, create: bool, is_for_gpu: bool, allow_stale: bool
    ) -> None:
        batch, writes = _as_int64(ids), self._table._write_count
        pull = RowPull(self._table, batch, self._padding_id, create, is_for_gpu)
        self._prefetches.append(_Prefetch(batch, pull, allow_stale, writes))

    def pull(self, ids: torch.Tensor, create: bool, is_for_gpu: bool) -> RowPull:
        """Takes the oldest prefetch of these ids that is still valid, or starts a new pull."""
        batch = _as_int64(ids)
        for each in self._prefetches:
            is_valid = each.writes == self._table._write_count and each.pull.create == create
            if is_valid and each.has(batch):
                self._prefetches.remove(each)
                return each.pull
        return RowPull(self._table, batch, self._padding_id, create, is_for_gpu)

    def note_update(self, changed: torch.Tensor | None) -> None:
        """Call this after issuing the bag's own push, which a later pull cannot overtake. `changed`
        has the ids whose rows the push changes, or is None if they are not known."""
        for each in list(self._prefetches):
            each.writes += 1
            each.updates += 1
            if each.writes != self._table._write_count or each.updates > _MAX_UPDATES:
                self._prefetches.remove(each)
            elif not each.allow_stale:
                each.pull.repeat(changed)
