"""A replacement for torch.nn.EmbeddingBag whose rows are in a table on the servers."""

import copy
import functools
import operator
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, Self, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _find_tensors

import pslite
from pslite import _core
from pslite._buffers import index_of_choice
from pslite.torch import _row_gradients
from pslite.torch._row_gradients import RowGradients
from pslite.torch._row_pulls import RowPuller, dtype_of

Function = TypeVar("Function", bound=Callable[..., Any])


def _not_compiled(function: Function) -> Function:
    """torch.compiler.disable would load the compiler when this module is imported."""
    disable: Callable[[Function], Function] = getattr(torch, "_disable_dynamo", lambda same: same)
    return disable(function)


class EmbeddingBag(nn.Module):
    """Computes what torch.nn.EmbeddingBag computes, from the rows of `table`.

    The forward pass pulls the rows. The backward pass pushes their gradients, and returns when the
    servers have applied the table's optimiser. With `synchronous`, every backward pass is a round
    of all workers, whose gradients are averaged as DistributedDataParallel averages them.

    The bag neither creates nor trains rows under no_grad or with `freeze`. In eval mode it creates
    none, and trains only through a TableOptimizer.
    `padding_idx` is an id like any other, so a negative one does not count from the end. `device`
    and `dtype` are those of the output.
    """

    def __init__(
        self,
        table: pslite.Table,
        mode: str = "mean",
        *,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        synchronous: bool = False,
        freeze: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(table, pslite.Table):
            raise TypeError(
                f"`table` is a {type(table).__name__}, but must be a table from node.table()"
            )
        index_of_choice(mode, "mode", ("sum", "mean", "max"))
        self.mode = mode
        self.include_last_offset = include_last_offset
        self.freeze = freeze
        self.embedding_dim = table.dim
        self._padding_idx = padding_idx
        # An empty tensor with the device and the dtype of the output. It is no buffer, because
        # DistributedDataParallel would broadcast a buffer in every step.
        self._like = torch.empty(0, device=device, dtype=dtype or dtype_of(table))
        self._use(table, synchronous)
        _watch_for_parents()

    def _use(self, table: pslite.Table, synchronous: bool) -> None:
        self._puller = RowPuller(table, _as_signed(self._padding_idx))
        self._gradients = RowGradients(table, synchronous, self._puller)

    @classmethod
    def from_pretrained(
        cls, table: pslite.Table, embeddings: torch.Tensor, freeze: bool = True, **options: Any
    ) -> Self:
        """Makes row i of `embeddings` the row of the id i, and returns a bag. Every worker must
        call it. Worker 0 sends its `embeddings`, and the others wait for that."""
        bag = cls(table, freeze=freeze, **options)
        if embeddings.shape[1:] != (table.dim,) or embeddings.dtype != dtype_of(table):
            raise ValueError(
                f"`embeddings` has the shape {tuple(embeddings.shape)} and {embeddings.dtype}, but "
                f"the table {table.name!r} has rows of width {table.dim} and {table.dtype}"
            )
        if _core.rank_and_count(table._context.node, pslite.Role.WORKER)[0] == 0:
            table.fill(None, embeddings.detach().contiguous()).wait()
        _core.barrier(table._context.node, pslite.Role.WORKER)
        return bag

    @property
    def table(self) -> pslite.Table:
        return self._gradients.table

    @property
    def synchronous(self) -> bool:
        return self._gradients.synchronous

    @property
    def padding_idx(self) -> int | None:
        return self._padding_idx

    def _is_learning(self) -> bool:
        return (self.training or self._gradients.has_optimizer) and not self.freeze

    def _tracks_gradients(self) -> bool:
        return self._is_learning() and torch.is_grad_enabled()

    def _creates_rows(self) -> bool:
        return self.training and self._tracks_gradients()

    def _device_for(self, ids: torch.Tensor) -> torch.device:
        return self._like.device if ids.is_cpu else ids.device

    @_not_compiled
    def prefetch(self, input: torch.Tensor, *, allow_stale: bool = False) -> None:
        """Starts to pull the rows for a later forward pass with the same ids.

        Rows that this bag's updates change meanwhile are pulled again, unless `allow_stale` is set.
        A forward pass with other ids pulls its own rows.
        """
        _check_tensor(input)
        ids = input.values() if input.is_nested else input
        is_for_gpu = self._device_for(ids).type == "cuda"
        self._puller.prefetch(ids, self._creates_rows(), is_for_gpu, allow_stale)

    @_not_compiled
    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        _check_tensor(input)
        include_last_offset = self.include_last_offset
        if input.is_nested:
            input, offsets, include_last_offset = input.values(), input.offsets(), True  # type: ignore[attr-defined]
            if per_sample_weights is not None:
                per_sample_weights = per_sample_weights.values()
        device = self._device_for(input)
        pull = self._puller.pull(input, self._creates_rows(), device.type == "cuda")
        rows = pull.wait().to(device, non_blocking=device.type == "cuda")
        if self._tracks_gradients():
            rows = _row_gradients.track(self._gradients, pull.ids, rows)
        return nn.functional.embedding_bag(
            pull.places.to(device).view(input.shape),
            rows.to(self._like.dtype),
            None if offsets is None else offsets.to(device),
            mode=self.mode,
            per_sample_weights=None
            if per_sample_weights is None
            else per_sample_weights.to(device),
            include_last_offset=include_last_offset,
            padding_idx=None if self._padding_idx is None else len(pull.ids),
        )

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._gradients.clear()

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.freeze = not requires_grad
        return self

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], *more: Any, **named: Any) -> Self:
        """Module.to(), cuda(), half() and their like call this."""
        self._like = fn(self._like)
        return self

    def extra_repr(self) -> str:
        padding = "" if self._padding_idx is None else f", padding_idx={self._padding_idx}"
        kind = f"mode={self.mode!r}{padding}, synchronous={self.synchronous}"
        return f"{self.table.name!r}, {self.embedding_dim}, {kind}"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        warnings.warn(
            f"the copy of an EmbeddingBag shares the table {self.table.name!r} with the original. "
            "To keep the present rows, use table.save()",
            stacklevel=2,
        )
        twin = memo[id(self)] = type(self).__new__(type(self))
        own = {k: v for k, v in vars(self).items() if k not in ("_puller", "_gradients")}
        vars(twin).update(copy.deepcopy(own, memo))
        twin._use(self.table, self.synchronous)
        return twin

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"an EmbeddingBag can't be pickled, because the rows of {self.table.name!r} are on the "
            "servers. Save the model's state_dict(), and the rows with table.save()"
        )


def _check_tensor(input: object) -> None:
    if not isinstance(input, torch.Tensor):
        raise TypeError(f"`input` is a {type(input).__name__}, but must be a tensor of ids")


def _as_signed(number: int | None) -> int | None:
    """Returns the int64 that has the same 64 bits."""
    if number is None:
        return None
    if not -(2**63) <= operator.index(number) < 2**64:
        raise ValueError(f"`padding_idx` is {number}, but must fit in 64 bits")
    return (operator.index(number) + 2**63) % 2**64 - 2**63


def bags_in(module: nn.Module) -> list[EmbeddingBag]:
    return [each for each in module.modules() if isinstance(each, EmbeddingBag)]


class _ZeroGrad:
    """Takes the place of one module's zero_grad(), which otherwise reaches only parameters."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        if (module := self._module()) is not None:
            type(module).zero_grad(module, *arguments, **keywords)
            for bag in bags_in(module):
                bag.zero_grad()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._module(),)


def let_zero_grad_reach_bags(module: nn.Module) -> None:
    if not isinstance(module, EmbeddingBag):
        vars(module).setdefault("zero_grad", _ZeroGrad(module))


@functools.cache
def _watch_for_parents() -> None:
    """A bag has no parameters, so zero_grad() and DistributedDataParallel overlook it. This hook
    sees a module take a part that holds a bag."""

    def note_submodule(parent: nn.Module, name: str, module: nn.Module | None) -> None:
        if module is None or not (bags := bags_in(module)):
            return
        let_zero_grad_reach_bags(parent)
        if isinstance(parent, DistributedDataParallel):
            parent.register_forward_hook(functools.partial(_follow_ddp, bags))

    nn.modules.module.register_module_module_registration_hook(note_submodule)


@_not_compiled
def _follow_ddp(
    bags: list[EmbeddingBag], model: DistributedDataParallel, inputs: object, output: object
) -> None:
    """Makes the tables of a model follow its dense parameters. They are updated in each backward
    pass outside no_sync(), even if this rank's batch did not use them."""
    learning = [bag._gradients for bag in bags if bag._is_learning()]
    if not learning or not torch.is_grad_enabled():
        return
    if model._join_config.enable and any(bag.synchronous for bag in learning):
        raise RuntimeError(
            "a synchronous EmbeddingBag can't run under join(), because a rank that has no more "
            "batches would miss the rounds. Give every rank the same number of batches"
        )
    for bag in learning:
        bag.is_under_no_sync = not model.require_backward_grad_sync

    def join_backward(gradient: torch.Tensor) -> None:
        for bag in learning:
            _row_gradients.join_backward(bag)

    for tensor in _find_tensors(output):
        if tensor.grad_fn is not None:
            tensor.register_hook(join_backward)
