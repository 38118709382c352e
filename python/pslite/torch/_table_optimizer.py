"""An optimiser that delays the pushes of EmbeddingBags from backward() until step()."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import pslite
from pslite.torch import _row_gradients
from pslite.torch._embedding_bag import bags_in, let_zero_grad_reach_bags
from pslite.torch._row_gradients import RowGradients


class TableOptimizer(torch.optim.Optimizer):
    """Makes the EmbeddingBags of `model` keep their gradients until step() pushes them.

    Use it to accumulate gradients, with a GradScaler, or with a scheduler of the learning rate.
    The servers still apply each table's own optimiser. There is one parameter group for each table.

    With a GradScaler, the ranks of `process_group` agree in each step on whether it is skipped. The
    default is the group of all ranks, if there is one.
    """

    # GradScaler then calls step() in every case, and sets `grad_scale` and `found_inf` for it.
    _step_supports_amp_scaling = True

    def __init__(self, model: nn.Module, process_group: dist.ProcessGroup | None = None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"`model` is a {type(model).__name__}, but must be the module itself")
        self._bags = bags_in(model)
        if not self._bags:
            raise ValueError("`model` contains no pslite.torch.EmbeddingBag")
        for holder in filter(bags_in, model.modules()):
            let_zero_grad_reach_bags(holder)
        parameters: dict[pslite.Table, list[torch.Tensor]] = {}
        for bag in self._bags:
            bag._gradients.has_optimizer = True
            parameters.setdefault(bag.table, []).append(bag._gradients.parameter)
        # For each table, the learning rate that its group had in the last step.
        self._rates = {table: table.lr for table in parameters}
        self._process_group = process_group
        self._scaler: Any = None
        groups = [{"params": same, "lr": table.lr} for table, same in parameters.items()]
        super().__init__(groups, {})

    def zero_grad(self, set_to_none: bool = True) -> None:
        for bag in self._bags:
            bag.zero_grad()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Pushes the gradients, waits until the servers have applied them, and forgets them."""
        with torch.enable_grad():
            loss = closure and closure()
        for table, group in zip(self._rates, self.param_groups, strict=True):
            if group["lr"] != self._rates[table]:
                table.lr = self._rates[table] = float(group["lr"])
        bags = [bag._gradients for bag in self._bags if not bag.freeze]
        with torch.no_grad():
            if not hasattr(self, "found_inf") or self._unscale(bags):
                _row_gradients.push(bags)
        return loss

    def _unscale(self, bags: list[RowGradients]) -> bool:
        """Unscales the gradients, or drops them after an overflow. Returns False if all ranks skip
        the step."""
        found_inf, scale = vars(self)["found_inf"], vars(self)["grad_scale"]
        is_agreed = dist.is_available() and dist.is_initialized()
        if self._any_rank_overflowed(found_inf) if is_agreed else found_inf:
            self.zero_grad()
            return not is_agreed and not _row_gradients.is_only_worker(self._bags[0].table)
        for bag in bags:
            if scale is not None and bag.parameter.grad is not None:
                bag.parameter.grad /= scale.to(bag.parameter.device)
        return True

    def _any_rank_overflowed(self, found_inf: torch.Tensor) -> bool:
        """Only this rank has the gradients of its rows. If it alone lowered its scale,
        DistributedDataParallel would average dense gradients that have different scales."""
        anywhere = found_inf.clone()
        dist.all_reduce(anywhere, group=self._process_group)
        if anywhere and not found_inf:
            self._scaler = self._scaler or next(
                scaler
                for scaler in _row_gradients.scalers_in_use()
                if id(self) in scaler._per_optimizer_states
            )
            self._scaler._found_inf_per_device(self)[anywhere.device] = anywhere
        return bool(anywhere)
