"""Turns PyTorch's tensors and options into what a communicator takes."""

import functools
import itertools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from pslite._communicator import REDUCTIONS, Ranges

_OPERATIONS = "SUM", "AVG", "MIN", "MAX", "PRODUCT", "BAND", "BOR", "BXOR"
_SUM, _AVERAGE = REDUCTIONS.index("sum"), REDUCTIONS.index("average")
_COMPLEX_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


@functools.cache
def _reduction_of(operation: Any) -> int | None:
    return _OPERATIONS.index(operation.name) if operation.name in _OPERATIONS else None


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    """Returns the type of the numbers. A complex number is two real ones."""
    name = str(dtype).removeprefix("torch.")
    return _COMPLEX_PARTS.get(name, name)


class Options:
    """The arguments that follow the tensors of a collective. PyTorch gives either one object such
    as AllreduceOptions, or any of a root, an operation and a timeout. A `timeout` of 0 is none."""

    root, reduction, timeout, is_async = 0, _SUM, 0.0, True
    # For PREMUL_SUM, the factor by which this rank multiplies its inputs.
    factor: float | torch.Tensor | None = None

    def __init__(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        for given in (*arguments, *keywords.values()):
            if isinstance(given, int):
                self.root = given
                continue
            self.root = getattr(given, "rootRank", self.root)
            self.is_async = getattr(given, "asyncOp", self.is_async)
            timeout = getattr(given, "timeout", given)
            if isinstance(timeout, timedelta):
                self.timeout = max(timeout.total_seconds(), 0)
            operation = getattr(given, "reduceOp", given)
            if type(operation) in (dist.ReduceOp, dist.ReduceOp.RedOpType):
                self._read(operation)

    def _read(self, operation: Any) -> None:
        kind = getattr(operation, "op", operation)
        if (reduction := _reduction_of(kind)) is not None:
            self.reduction = reduction
        elif kind.name == "PREMUL_SUM":
            self.factor = operation.__getstate__()[1]
        else:
            raise ValueError(f"pslite has no reduction {kind.name}")


class Operands:
    """The memory of one operation. The library needs contiguous memory, so any other tensor gets a
    contiguous copy."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.inputs: Ranges = []
        self.outputs: Ranges = []
        self._uncopied: list[tuple[torch.Tensor, Sequence[int] | None]] = []
        # The tensors whose memory the library uses.
        self.owners: list[torch.Tensor] = []
        # What must be done after the operation, to bring the results to the program's tensors.
        self.steps: list[Callable[[], object]] = []

    def read(self, tensor: torch.Tensor, parts: Sequence[int] | None = None) -> "Operands":
        """Adds an input. With `parts`, it adds one input of that many elements for each."""
        tensor = _dense(tensor)
        if self.options.factor is not None:
            tensor = (tensor.detach() * self.options.factor).to(tensor.dtype).reshape(tensor.shape)
        if not _is_plain(tensor):
            tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
        self._uncopied.append((tensor, parts))
        self.inputs += self._ranges(tensor, parts)
        return self

    def copy_inputs(self) -> bool:
        """Replaces the inputs with copies. Returns False if there is nothing left to copy."""
        inputs, self._uncopied = self._uncopied, []
        if inputs:
            copies = (self._ranges(tensor.detach().clone(), parts) for tensor, parts in inputs)
            self.inputs = list(itertools.chain.from_iterable(copies))
        return bool(inputs)

    def write(self, tensor: torch.Tensor, parts: Sequence[int] | None = None) -> "Operands":
        """Adds an output, or one for each of `parts`."""
        tensor = _dense(tensor)
        if not _is_plain(tensor):
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            self.steps.append(functools.partial(assign, tensor.data, copy))
            tensor = copy
        self.outputs += self._ranges(tensor, parts)
        return self

    def read_each(self, tensors: Sequence[torch.Tensor]) -> "Operands":
        for tensor in tensors:
            self.read(tensor)
        return self

    def write_each(self, tensors: Sequence[torch.Tensor]) -> "Operands":
        for tensor in tensors:
            self.write(tensor)
        return self

    def _ranges(self, tensor: torch.Tensor, parts: Sequence[int] | None) -> Ranges:
        first = self.owners[0] if self.owners else tensor
        if first is not tensor and _name_of(first.dtype) != _name_of(tensor.dtype):
            raise ValueError(f"one operation has tensors of {first.dtype} and of {tensor.dtype}")
        if first is not tensor and first.device != tensor.device:
            raise ValueError(f"one operation has tensors on {first.device} and on {tensor.device}")
        if self.options.reduction not in (_SUM, _AVERAGE) and tensor.is_complex():
            raise ValueError("complex tensors can only be summed or averaged")
        # The program may resize its tensor or give it other data, but a view keeps the storage.
        self.owners.append(tensor.detach())
        address, size = tensor.data_ptr(), tensor.nbytes
        if size and not address:
            raise TypeError(f"this {type(tensor).__name__} has no memory of its own to transfer")
        if parts is None:
            return [(address, size)]
        sizes = [count * tensor.element_size() for count in parts]
        return list(zip(itertools.accumulate(sizes, initial=address), sizes, strict=False))

    def type_name(self) -> str | None:
        return _name_of(self.owners[0].dtype) if self.owners else None

    def stream(self) -> int:
        """Returns the stream whose queued work the operation must wait for."""
        if self.owners and self.owners[0].is_cuda:
            return int(torch.cuda.current_stream(self.owners[0].device).cuda_stream)
        return 0


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    # The result of a functional collective is a wrapper, which may still be in flight.
    if hasattr(type(tensor), "trigger_wait"):
        tensor = tensor.trigger_wait()  # type: ignore[attr-defined]
    if tensor.layout != torch.strided:
        raise TypeError(
            f"a tensor has the layout {tensor.layout}. Only all_reduce takes sparse_coo"
        )
    if not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(f"a tensor is on {tensor.device}, not on the CPU or a CUDA or ROCm GPU")
    return tensor


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def assign(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copies a result to the program's tensor. On a GPU it waits for the copy, because the program
    may read the tensor on any stream."""
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(source)
    if target.is_cuda:
        torch.cuda.current_stream(target.device).synchronize()


def equal_parts(whole: torch.Tensor, part: torch.Tensor, count: int) -> list[int]:
    """Returns the number of elements in each of the `count` parts of `whole`."""
    if whole.nbytes != count * part.nbytes:
        raise ValueError(
            f"{count} ranks with {part.numel()} elements each need a tensor of "
            f"{count * part.numel()} elements of {part.dtype}, not {whole.numel()} of {whole.dtype}"
        )
    return [whole.numel() // count] * count


def parts_by_rows(tensor: torch.Tensor, rows: Sequence[int], count: int) -> list[int]:
    """Returns the number of elements in each part, given its rows. No `rows` means equal parts."""
    total = len(tensor)
    rows = rows or [total // count] * count
    if len(rows) != count or sum(rows) != total or min(rows) < 0:
        raise ValueError(f"{total} rows can't be split as {list(rows)} among {count} ranks")
    return [each * (tensor.numel() // max(total, 1)) for each in rows]
