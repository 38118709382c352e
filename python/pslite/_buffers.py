"""Finds the memory of arrays and tensors, and refuses those that the library would misread."""

import array
import functools
import numbers
import operator
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pslite import _core

# A Tensor is any object that has the buffer protocol or DLPack.
Tensor: TypeAlias = Any
# A DType is a name such as "float32", a NumPy dtype or a PyTorch dtype.
DType: TypeAlias = Any
Numbers: TypeAlias = int | Iterable[int] | NDArray[Any]

_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DLPACK_BOOL = 6
_DLPACK_HOST = (1, 3, 11)  # kDLCPU, kDLCUDAHost and kDLROCMHost
# For kDLCUDA, kDLROCM and kDLCUDAManaged, the number by which __dlpack__ knows the default stream.
_DLPACK_GPUS = {2: 1, 10: 0, 13: 1}


class Span(NamedTuple):
    """The contiguous memory of an array or a tensor. Its size is in bytes."""

    address: int
    size: int
    dtype: str
    # For memory on a GPU, the stream that writes it. None for memory on the host.
    stream: int | None
    # The object that keeps the memory alive.
    owner: object


EMPTY_SPAN = Span(0, 0, "", None, None)


@functools.cache
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name if dtype.isnative else f"byte-swapped {dtype.name}"


class ElementType(NamedTuple):
    """The type of an application's values."""

    name: str
    # The NumPy dtype of arrays of this type. NumPy has no bfloat16, so it uses uint16 for that.
    numpy_dtype: np.dtype[Any]

    @staticmethod
    def of(dtype: DType) -> "ElementType":
        if type(dtype).__module__ == "torch":
            dtype = str(dtype).removeprefix("torch.")
        if isinstance(dtype, str) and dtype == "bfloat16":
            return ElementType(dtype, np.dtype(np.uint16))
        found = np.dtype(dtype)
        if not found.isnative or (found.kind not in "biufc" and found.name != "bfloat16"):
            raise TypeError(f"`dtype` is {_name_of(found)}, but must be a type of number")
        return ElementType(found.name, found)

    def span(
        self, tensor: Tensor, argument: str, stream: int | None, writable: bool = False
    ) -> Span:
        """Like span_of(), but also checks that the tensor has this type."""
        span = span_of(tensor, argument, stream, writable)
        if span.dtype != self.name and span.dtype != _name_of(self.numpy_dtype):
            raise TypeError(
                f"`{argument}` has dtype {span.dtype}, but this application's is {self.name}. "
                f"Convert it, or give the worker and the server dtype={span.dtype!r}"
            )
        return span

    def lengths(self, lengths: Numbers | None, argument: str, key_count: int, span: Span) -> Span:
        """Checks that `lengths` has one entry for each key and adds up to the size of `span`.
        Returns the lengths in bytes, or an empty span if none were given."""
        count = span.size // self.numpy_dtype.itemsize
        if lengths is None:
            if count % key_count if key_count else count:
                raise ValueError(
                    f"{count} elements can't be shared equally among {key_count} keys. "
                    f"Give `{argument}` for values that differ"
                )
            return EMPTY_SPAN
        given = as_uint64(lengths, argument)
        if given.size != key_count:
            raise ValueError(f"there are {given.size} `{argument}` for {key_count} keys")
        if given.max(initial=0) > count or given.sum() != count:
            raise ValueError(
                f"the `{argument}` add up to {sum(given.tolist())} elements, not {count}"
            )
        return span_of(given * np.uint64(self.numpy_dtype.itemsize), argument)


def _not_contiguous(argument: str, tensor: Tensor) -> ValueError:
    shape = tuple(getattr(tensor, "shape", ()))
    return ValueError(
        f"`{argument}`, of shape {shape}, is not contiguous in row-major order. "
        "Make it so with numpy.ascontiguousarray() or .contiguous()"
    )


def _read_only(argument: str) -> ValueError:
    return ValueError(f"`{argument}` is read-only, but the answer must be written to it")


def _from_array(given: NDArray[Any], argument: str, writable: bool) -> Span:
    if given.dtype.hasobject:
        raise TypeError(f"`{argument}` holds Python objects, not numbers")
    if hasattr(given, "mask"):
        raise TypeError(f"`{argument}` is a masked array, whose mask can't travel. Use .filled()")
    if not given.flags.c_contiguous:
        raise _not_contiguous(argument, given)
    if not given.flags.aligned:
        raise ValueError(f"`{argument}` is not aligned for {given.dtype.name}. Use .copy()")
    if writable and not given.flags.writeable:
        raise _read_only(argument)
    return Span(_core.address_of(given), given.nbytes, _name_of(given.dtype), None, given)


def _from_capsule(
    capsule: object, tensor: Tensor, argument: str, stream: int, writable: bool
) -> Span:
    address, count, device, code, bits, lanes, contiguous, mutable = _core.read_capsule(capsule)
    if device not in _DLPACK_HOST and device not in _DLPACK_GPUS:
        raise TypeError(
            f"`{argument}` is on DLPack's device {device}, not on the CPU or a CUDA or ROCm GPU"
        )
    if lanes != 1 or bits % 8:
        raise TypeError(f"`{argument}` has packed elements, {lanes} of {bits} bits")
    if not contiguous:
        raise _not_contiguous(argument, tensor)
    if writable and not mutable:
        raise _read_only(argument)
    kind = _DLPACK_KINDS.get(code, f"DLPack's type {code} of width ")
    dtype = "bool" if code == _DLPACK_BOOL else f"{kind}{bits}"
    return Span(
        address, count * bits // 8, dtype, stream if device in _DLPACK_GPUS else None, capsule
    )


def _from_torch(torch: Any, tensor: Tensor, argument: str, writable: bool) -> Span:
    if tensor.layout != torch.strided:
        raise TypeError(f"`{argument}` has the layout {tensor.layout}. Use .to_dense()")
    if not (tensor.is_cuda or tensor.is_cpu):
        raise TypeError(f"`{argument}` is on {tensor.device}, not on the CPU or a CUDA or ROCm GPU")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError(f"`{argument}` is a lazy view. Use .resolve_conj() and .resolve_neg()")
    # PyTorch for ROCm calls its GPUs "cuda" too, and its `cuda_stream` is a hipStream_t.
    stream = torch.cuda.current_stream(tensor.device).cuda_stream if tensor.is_cuda else 0
    capsule = torch.utils.dlpack.to_dlpack(tensor.detach())
    return _from_capsule(capsule, tensor, argument, stream, writable)


def _from_dlpack(tensor: Tensor, argument: str, stream: int | None, writable: bool) -> Span:
    default = _DLPACK_GPUS.get(tensor.__dlpack_device__()[0])
    # The handles 0 and 1 both mean the default stream, but a producer accepts only one of them.
    ordering = {} if default is None else {"stream": default if stream in (None, 0, 1) else stream}
    try:
        capsule = tensor.__dlpack__(max_version=(1, 0), **ordering)
    except TypeError:
        capsule = tensor.__dlpack__(**ordering)
    return _from_capsule(capsule, tensor, argument, 0, writable)


def span_of(
    tensor: Tensor, argument: str, stream: int | None = None, writable: bool = False
) -> Span:
    """Finds the memory of `tensor`. Error messages call it by the name `argument`."""
    if isinstance(tensor, np.ndarray):
        return _from_array(tensor, argument, writable)
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor):
        return _from_torch(torch, tensor, argument, writable)
    try:
        view = memoryview(tensor)
    except (TypeError, BufferError):
        if hasattr(tensor, "__dlpack__"):
            return _from_dlpack(tensor, argument, stream, writable)
        raise TypeError(
            f"`{argument}` is a {type(tensor).__name__}, but must be an array, a tensor or a buffer"
        ) from None
    return _from_array(np.asarray(view), argument, writable)


def stream_for(given: int | None, *spans: Span) -> int:
    """Returns the GPU stream that a request waits for: `given`, or else the stream of the first
    span on a GPU, or else 0."""
    if given is not None:
        return given
    for span in spans:
        if span.stream is not None:
            return span.stream
    return 0


def as_uint64(given: Numbers, argument: str) -> NDArray[np.uint64]:
    """Converts non-negative integers to a flat array. An array of 64-bit integers is not copied."""
    if not hasattr(given, "__array__"):
        items: Any = [given] if isinstance(given, numbers.Number) else given
        try:
            return np.frombuffer(array.array("Q", iter(items)), np.uint64)
        except (TypeError, OverflowError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"`{argument}` must be whole numbers from 0 to 2**64 - 1: {error}") from None
    if getattr(given, "is_cuda", False):
        raise TypeError(f"`{argument}` is on a GPU, where only values may be. Use .cpu()")
    found = np.asarray(given).ravel()
    if found.dtype.kind not in "iu" and found.size:
        raise TypeError(f"`{argument}` has dtype {found.dtype.name}, but must be whole numbers")
    if found.dtype.kind == "i" and found.min(initial=0) < 0:
        raise ValueError(f"`{argument}` has {found.min()}, but must be whole numbers from 0")
    if found.dtype == np.int64:
        found = found.view(np.uint64)
    return np.require(found, np.uint64, "A")


def as_int(number: int, argument: str) -> int:
    try:
        return operator.index(number)
    except TypeError:
        raise TypeError(f"`{argument}` is {number!r}, but must be an int") from None


def as_uint32(number: int, argument: str) -> int:
    if not 0 <= as_int(number, argument) < 2**32:
        raise ValueError(f"`{argument}` is {number}, but must be from 0 to 2**32 - 1")
    return operator.index(number)


def index_of_choice(given: str, argument: str, choices: tuple[str, ...]) -> int:
    """Returns the index of `given` in `choices`, or raises a ValueError that lists the choices."""
    if given not in choices:
        raise ValueError(f"`{argument}` is {given!r}, but must be one of {', '.join(choices)}")
    return choices.index(given)


def summing_type(dtype: str, message_start: str) -> int:
    """Returns the pslite_type of a dtype, or raises a TypeError if the server cannot sum that
    dtype."""
    types = ("float32", "float64", "float16", "bfloat16", "int32")
    if dtype not in types:
        raise TypeError(f"{message_start} {dtype}, but the server sums only {', '.join(types)}")
    return types.index(dtype)
