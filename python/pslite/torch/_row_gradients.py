"""Collects the gradients of rows, and pushes them.

The servers make one optimiser step for each push. All gradients that a backward pass makes for a
table therefore travel in one push, at the end of that pass.
"""

import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

import pslite
from pslite import _core
from pslite.torch._row_pulls import RowPuller, dtype_of

# Ids on the CPU, and one row of gradients for each.
Part = tuple[torch.Tensor, torch.Tensor]


def _joined(parts: list[Part]) -> Part:
    parts = [part for part in parts if len(part[0])] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    ids, values = zip(*parts, strict=True)
    return torch.cat(ids), torch.cat([each.to(values[0].device) for each in values])


class RowGradients:
    """The gradients that one bag has not pushed yet."""

    def __init__(self, table: pslite.Table, synchronous: bool, puller: RowPuller) -> None:
        self.table = table
        self.synchronous = synchronous
        self.puller = puller
        self.parameter = torch.nn.Parameter(torch.empty(0, device="cpu"))
        """Its `grad` holds the gradients, where a GradScaler can find them."""
        self.has_optimizer = False
        self.is_under_no_sync = False
        self.may_be_scaled = True
        self.clear()

    def _set(self, ids: torch.Tensor, values: torch.Tensor) -> None:
        self._ids = ids
        self.parameter.grad = None
        self.parameter.data = values
        self.parameter.grad = values

    def _get(self) -> Part:
        assert self.parameter.grad is not None
        return self._ids, self.parameter.grad

    def clear(self) -> None:
        self.is_used = False
        no_values = torch.empty(0, self.table.dim, dtype=dtype_of(self.table), device="cpu")
        self._set(torch.empty(0, dtype=torch.int64, device="cpu"), no_values)

    def add(self, parts: list[Part]) -> None:
        self.is_used |= bool(parts)
        self._set(*_joined([self._get(), *parts]))

    def take(self) -> Part:
        part = self._get()
        self.clear()
        return part


def is_only_worker(table: pslite.Table) -> bool:
    return _core.rank_and_count(table._context.node, pslite.Role.WORKER)[1] == 1


def _on_host(values: torch.Tensor) -> torch.Tensor:
    if values.is_cpu:
        return values.contiguous()
    pinned = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(values)


def push(bags: Iterable[RowGradients]) -> None:
    """Makes one push for each table of the bags, and waits for all of them. A synchronous table
    gets its share of the round even if there are no gradients."""
    by_table: dict[tuple[pslite.Table, bool], list[RowGradients]] = {}
    for bag in bags:
        if bag.is_used or bag.synchronous:
            by_table.setdefault((bag.table, bag.synchronous), []).append(bag)
    shares = {key: _joined([bag.take() for bag in same]) for key, same in by_table.items()}
    failures: list[Exception] = []
    pushes = []
    for (table, synchronous), (ids, values) in shares.items():
        if not values.sum(dtype=torch.promote_types(values.dtype, torch.float32)).isfinite():
            failures.append(_not_finite(table))
            if not synchronous:
                continue
            ids, values = ids[:0], values[:0]
        if synchronous:
            ticket = table.push_round(ids, _on_host(values), average=True)
            changed = ids if is_only_worker(table) else None
            pushes.append((ticket, changed, by_table[table, True]))
        else:
            pushes.append((table.push(ids, _on_host(values)), ids, by_table[table, False]))
    for _, changed, same in pushes:
        for bag in same:
            bag.puller.note_update(changed)
    for ticket, _, _ in pushes:
        try:
            ticket.wait()
        except pslite.Error as error:
            failures.append(error)
    if failures:
        raise failures[0]


def _not_finite(table: pslite.Table) -> FloatingPointError:
    return FloatingPointError(
        f"the gradients for the table {table.name!r} contain an infinity or a NaN. They were not "
        "pushed, because they would spoil the rows for every worker"
    )


def scalers_in_use() -> list[Any]:
    """Returns the GradScalers that have scaled a loss. PyTorch keeps no list of them, and a
    gradient does not show whether it is scaled, so this searches all objects."""
    kind = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
    scalers = (each for each in gc.get_objects() if issubclass(type(each), kind))
    return [scaler for scaler in scalers if getattr(scaler, "_scale", None) is not None]


def _refuse_scaled_gradients(bags: list[RowGradients]) -> None:
    """Searches only before the first push of a bag, because a search takes long."""
    if any(bag.may_be_scaled for bag in bags) and scalers_in_use():
        gc.collect()
        if scalers_in_use():
            for bag in bags:
                bag.clear()
            raise RuntimeError(
                "the program uses a GradScaler, so backward() would push scaled gradients to the "
                f"table {bags[0].table.name!r}. Make a pslite.torch.TableOptimizer(model), and "
                "give it to scaler.step() like any other optimiser"
            )
    for bag in bags:
        bag.may_be_scaled = False


class _BackwardPass:
    """The gradients of the running backward pass. Only PyTorch's engine keeps this object alive, so
    the gradients of a pass that fails are dropped with it."""

    def __init__(self) -> None:
        self.parts: dict[RowGradients, list[Part]] = {}

    def end(self) -> None:
        global _running
        with _lock:
            _running = None
        with torch.no_grad():
            for bag, parts in self.parts.items():
                bag.add(parts)
            due = [bag for bag in self.parts if not (bag.has_optimizer or bag.is_under_no_sync)]
            try:
                _refuse_scaled_gradients(due)
                push(due)
            except Exception as error:
                # The engine runs no callback after one that raises. DistributedDataParallel has
                # queued one, without which it would refuse the next step.
                _queue_callback(functools.partial(_raise, error))


def _raise(error: Exception) -> None:
    raise error


def _queue_callback(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# PyTorch runs the backward pass of each device on a thread of its own.
_lock = threading.Lock()
_running: weakref.ref[_BackwardPass] | None = None


def join_backward(bag: RowGradients, *parts: Part) -> None:
    """Makes the running backward pass update the bag's table at its end, with these gradients."""
    global _running
    with _lock:
        running = _running() if _running else None
        if running is None:
            running = _BackwardPass()
            _running = weakref.ref(running)
            _queue_callback(running.end)
        running.parts.setdefault(bag, []).extend(parts)


class _TrackedRows(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, rows: torch.Tensor, ids: torch.Tensor, bag: RowGradients
    ) -> torch.Tensor:
        context.ids, context.bag = ids, bag
        return rows.view_as(rows)

    @staticmethod
    def backward(context: Any, gradients: torch.Tensor) -> tuple[None, None, None]:
        join_backward(context.bag, (context.ids, gradients.detach()[: len(context.ids)]))
        return None, None, None


def track(bag: RowGradients, ids: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Returns `rows` as a tensor whose gradients go to the rows of `ids`."""
    # A reentrant checkpoint repeats the forward pass inside the backward pass, and then runs an
    # inner backward pass. The push must wait for the end of the outer one.
    if torch._C._current_graph_task_id() != -1:
        join_backward(bag)
    rows.requires_grad_()
    tracked: torch.Tensor = _TrackedRows.apply(rows, ids, bag)  # type: ignore[no-untyped-call]
    return tracked
