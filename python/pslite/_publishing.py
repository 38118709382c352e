"""Publishing and fetching whole versions of a set of tensors."""

import array
import contextlib
import functools
import importlib
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from pslite import _core
from pslite._buffers import Tensor, index_of_choice, span_of
from pslite._context import NodeContext
from pslite._ticket import Callback, Ticket, new_ticket
from pslite._worker import deadline_seconds

T = TypeVar("T")
Framework: TypeAlias = Literal["numpy", "torch"]
_NO_STREAM = -1


class Fetched(dict[str, Tensor]):
    """The tensors that a fetch without `out` has allocated, by name."""

    version: int
    """The number of the version that they belong to."""


@functools.lru_cache(maxsize=4096)
def _encode_shape(shape: tuple[int, ...]) -> bytes:
    return array.array("q", shape).tobytes()


@functools.cache
def _name_of_torch_dtype(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def _name_of_numpy_dtype(dtype: np.dtype[Any]) -> str | None:
    """Returns None unless the dtype is of numbers, such as those that ml_dtypes adds."""
    is_number = dtype.kind in "biufc" or (dtype.kind == "V" and "void" not in dtype.name)
    return dtype.name if is_number and dtype.isnative else None


class _TensorList:
    """The tensors of one call, as the library takes them. Those that are not contiguous get a
    contiguous stand-in."""

    def __init__(self, tensors: Mapping[str, Tensor], is_out: bool, stream: int | None) -> None:
        self._argument, self._is_out, self._stream = "out" if is_out else "tensors", is_out, stream
        self._torch: Any = sys.modules.get("torch")
        self._current_streams: dict[object, int] = {}
        self.entries: list[tuple[str, str, bytes, int, int, int]] = []
        self.owners: list[object] = []
        # Each tensor of `out` that has a stand-in, with that stand-in.
        self.stand_ins: list[tuple[Tensor, Tensor]] = []
        if not isinstance(tensors, Mapping):
            raise TypeError(f"`{self._argument}` is a {type(tensors).__name__}, but must be a dict")
        for name, tensor in tensors.items():
            if not isinstance(name, str):
                raise TypeError(f"`{self._argument}` has the key {name!r}, which is not a str")
            if self._torch and isinstance(tensor, self._torch.Tensor):
                self._add_torch(name, tensor)
            elif hasattr(tensor, "__dlpack__") and not isinstance(tensor, np.ndarray):
                span = span_of(tensor, self._label(name), stream, is_out)
                self._add(name, span.dtype, tuple(tensor.shape), span.address, span.size, 0)
                self.owners.append(span)
            else:
                self._add_numpy(name, tensor)

    def _label(self, name: str) -> str:
        return f"{self._argument}[{name!r}]"

    def _add(
        self, name: str, dtype: str, shape: tuple[int, ...], address: int, size: int, stream: int
    ) -> None:
        stream = stream if self._stream is None else self._stream
        self.entries.append((name, dtype, _encode_shape(shape), address, size, stream))

    def _add_stand_in(self, name: str, tensor: Tensor, strides: Any, stand_in: Tensor) -> Tensor:
        if any(size > 1 and not step for size, step in zip(tensor.shape, strides, strict=True)):
            raise ValueError(f"`{self._label(name)}` is expanded, so its elements share memory")
        self.stand_ins.append((tensor, stand_in))
        return stand_in

    def _add_numpy(self, name: str, tensor: Tensor) -> None:
        if not self._is_out and isinstance(tensor, np.generic | int | float | complex):
            tensor = np.asarray(tensor)
        if not isinstance(tensor, np.ndarray) or hasattr(tensor, "mask"):
            raise TypeError(
                f"`{self._label(name)}` is a {type(tensor).__name__}, but must be a plain array or "
                "a tensor"
            )
        dtype, flags = _name_of_numpy_dtype(tensor.dtype), tensor.flags
        if dtype is None:
            raise TypeError(
                f"`{self._label(name)}` has dtype {tensor.dtype}, but must hold numbers in this "
                "machine's byte order"
            )
        if self._is_out and not flags.writeable:
            raise ValueError(f"`{self._label(name)}` is read-only, but a fetch must write to it")
        if not flags.c_contiguous and self._is_out:
            stand_in = np.empty(tensor.shape, tensor.dtype)
            tensor = self._add_stand_in(name, tensor, tensor.strides, stand_in)
        elif not flags.c_contiguous:
            tensor = tensor.copy("C")
        self._add(name, dtype, tensor.shape, _core.address_of(tensor), tensor.nbytes, 0)
        self.owners.append(tensor)

    def _check_torch(self, name: str, tensor: Tensor) -> None:
        torch = self._torch
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            problem = f"is a {type(tensor).__name__}. For a DTensor, use .full_tensor()"
        elif tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            problem = "is sparse, quantized or nested. Convert it to a plain tensor"
        elif not (tensor.is_cpu or tensor.is_cuda):
            problem = f"is on {tensor.device}, not on the CPU or a CUDA or ROCm GPU"
        else:
            return
        raise TypeError(f"`{self._label(name)}` {problem}")

    def _add_torch(self, name: str, tensor: Tensor) -> None:
        self._check_torch(name, tensor)
        tensor, stream = tensor.detach(), 0
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            with self._use_stream(tensor):
                if self._is_out:
                    stand_in = tensor.new_empty(tensor.shape)
                    tensor = self._add_stand_in(name, tensor, tensor.stride(), stand_in)
                else:
                    tensor = tensor.resolve_conj().resolve_neg().contiguous()
        if tensor.is_cuda:
            device = tensor.get_device()
            if device not in self._current_streams:
                self._current_streams[device] = self._torch.cuda.current_stream(device).cuda_stream
            stream = self._current_streams[device]
        dtype = _name_of_torch_dtype(tensor.dtype)
        self._add(name, dtype, tensor.shape, tensor.data_ptr(), tensor.nbytes, stream)
        self.owners.append(tensor)

    @contextlib.contextmanager
    def _use_stream(self, tensor: Tensor) -> Iterator[None]:
        """A stand-in must be made on the stream that the call waits for."""
        if not tensor.is_cuda or self._stream is None:
            yield
            return
        cuda = self._torch.cuda
        if self._stream in (0, 1, _NO_STREAM):
            stream = cuda.default_stream(tensor.device)
        else:
            stream = cuda.ExternalStream(self._stream, tensor.device)
        with cuda.stream(stream):
            yield
        if self._stream == _NO_STREAM:
            stream.synchronize()


def _copy_back(stand_ins: list[tuple[Tensor, Tensor]]) -> None:
    while stand_ins:
        tensor, stand_in = stand_ins[-1]
        if isinstance(tensor, np.ndarray):
            tensor[...] = stand_in
        else:
            torch = sys.modules["torch"]
            with torch.inference_mode():
                tensor.copy_(stand_in)
            if tensor.is_cuda:
                torch.cuda.current_stream(tensor.device).synchronize()
        stand_ins.pop()


def _as_numpy(dtype: str, shape: list[int], data: Any) -> Tensor:
    try:
        return data.view(dtype).reshape(shape)
    except TypeError:
        count = int(np.prod(shape))
        element_size = data.size // count if count else 2 if dtype == "bfloat16" else 1
        return data.view(f"u{element_size}").reshape(shape)


def _as_torch(dtype: str, shape: list[int], data: Any) -> Tensor:
    torch = sys.modules["torch"]
    found = getattr(torch, dtype, None)
    if not isinstance(found, torch.dtype):
        raise TypeError(f"the version has the dtype {dtype!r}, which PyTorch lacks")
    if not data.size:
        return torch.empty(shape, dtype=found)
    return torch.frombuffer(data, dtype=found).reshape(shape)


class _VersionTicket(Ticket[T]):
    """A ticket whose call has a last step in Python. That step runs once, as soon as the program
    learns that the call has succeeded."""

    __slots__ = ("_finish", "_lock")

    def __init__(
        self,
        context: NodeContext,
        buffers: object,
        finish: Callable[[_core.Ticket], T],
        callback: Callback | None,
    ) -> None:
        def relay(_: object) -> None:
            with contextlib.suppress(Exception):  # wait() raises it again
                self.done()
            if callback is not None:
                callback(self)

        handle = new_ticket(context, buffers, None, relay if callable(callback) else callback)
        super().__init__(handle._handle, None)  # type: ignore[arg-type]
        self._finish: Callable[[_core.Ticket], T] | None = finish
        self._lock = threading.Lock()

    def _finish_once(self) -> None:
        with self._lock:
            if self._finish is not None:
                self._result = self._finish(self._handle)
                self._finish = None

    def wait(self, timeout: float | None = None) -> T:
        super().wait(timeout)
        self._finish_once()
        result: T = self._result
        return result

    def done(self) -> bool:
        outcome = _core.wait(self._handle, 0)
        if outcome is None:
            self._finish_once()
        return outcome is not False


def publish(
    context: NodeContext,
    name: str,
    tensors: Mapping[str, Tensor],
    deadline: float | None,
    stream: int | None,
    callback: Callback | None,
) -> Ticket[int]:
    listed, version = _TensorList(tensors, False, stream), np.zeros(1, np.uint64)
    ticket = _VersionTicket(context, (listed.owners, version), lambda _: int(version[0]), callback)
    address = _core.address_of(version)
    _core.publish(ticket._handle, name, listed.entries, address, deadline_seconds(deadline))
    return ticket


def fetch(
    context: NodeContext,
    name: str,
    out: Mapping[str, Tensor] | None,
    newer_than: int | None,
    framework: Framework,
    deadline: float | None,
    stream: int | None,
    callback: Callback | None,
) -> Ticket[Any]:
    known = 0 if newer_than is None else operator.index(newer_than)
    if not 0 <= known < 2**64:
        raise ValueError(f"`newer_than` is {newer_than}, but must be a version, 0 or None")
    convert = (_as_numpy, _as_torch)[index_of_choice(framework, "framework", ("numpy", "torch"))]
    if out is None:
        importlib.import_module(framework)
    listed, version = _TensorList({} if out is None else out, True, stream), np.zeros(1, np.uint64)
    stand_ins, has_out = listed.stand_ins, out is not None
    # The library hands its allocation over only once, and a conversion may fail.
    allocation: list[Any] = []

    def finish(handle: _core.Ticket) -> int | Fetched:
        if has_out:
            _copy_back(stand_ins)
            return int(version[0])
        if not allocation:
            allocation.extend([_core.list_fetched(handle), _core.outcome(handle)])
        fetched, data = Fetched(), np.frombuffer(allocation[1], np.uint8)
        fetched.version = int(version[0])
        for key, dtype, shape, offset, size in allocation[0]:
            lengths = list(array.array("q", shape))
            try:
                fetched[key] = convert(dtype, lengths, data[offset:][:size])
            except (ValueError, RuntimeError) as error:
                raise ValueError(
                    f"the tensor {key!r} was published as {dtype}{lengths}, but with {size} bytes"
                ) from error
        return fetched

    ticket = _VersionTicket(context, (listed.owners, version), finish, callback)
    entries, address = listed.entries if has_out else None, _core.address_of(version)
    context.has_fetched = True
    _core.fetch(ticket._handle, name, entries, known, address, deadline_seconds(deadline))
    return ticket
