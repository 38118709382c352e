"""The initialisers and optimisers of embedding tables."""

from dataclasses import KW_ONLY, dataclass
from typing import SupportsFloat, TypeAlias

from pslite._buffers import as_int


@dataclass(frozen=True)
class Zeros:
    """New rows are zeros."""


@dataclass(frozen=True, kw_only=True)
class Normal:
    """New rows are normally distributed. Without a `seed`, the table's name gives the seed."""

    mean: float = 0.0
    std: float = 1.0
    seed: int | None = None


@dataclass(frozen=True)
class Uniform:
    """New rows are uniformly distributed. Without a `seed`, the table's name gives the seed."""

    low: float = 0.0
    high: float = 1.0
    seed: int | None = None


@dataclass(frozen=True)
class SGD:
    """Computes what torch.optim.SGD computes, without momentum."""

    lr: float = 1e-3


@dataclass(frozen=True)
class Adagrad:
    """Computes what torch.optim.Adagrad computes for sparse gradients."""

    lr: float = 1e-2
    lr_decay: float = 0.0
    _: KW_ONLY
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10


@dataclass(frozen=True)
class RowwiseAdagrad(Adagrad):
    """Adagrad with one accumulator for each row, which sums the means of the squared gradients."""


@dataclass(frozen=True)
class Adam:
    """Computes what torch.optim.SparseAdam computes."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8


Initializer: TypeAlias = Zeros | Normal | Uniform
Optimizer: TypeAlias = SGD | Adagrad | Adam


def _encode_seed(seed: int | None) -> tuple[bool, int]:
    return seed is not None, 0 if seed is None else as_int(seed, "seed") % 2**64


def _floats(**numbers: float) -> list[float]:
    for name, number in numbers.items():
        if not isinstance(number, SupportsFloat):
            raise TypeError(f"`{name}` is {number!r}, but must be a number")
    return [float(number) for number in numbers.values()]


def encode_initializer(init: Initializer) -> tuple[int, float, float, float, float, bool, int]:
    """Returns the fields of pslite_table_options from `init` to `seed`."""
    if isinstance(init, Zeros):
        return 0, 0, 0, 0, 0, False, 0
    if isinstance(init, Normal):
        mean, std = _floats(mean=init.mean, std=init.std)
        return 1, mean, std, 0, 0, *_encode_seed(init.seed)
    if isinstance(init, Uniform):
        low, high = _floats(low=init.low, high=init.high)
        return 2, 0, 0, low, high, *_encode_seed(init.seed)
    raise TypeError(f"`init` is {init!r}, but must be a pslite.Zeros, Normal or Uniform")


def encode_optimizer(given: Optimizer) -> tuple[int, float, float, float, float, float, float]:
    """Returns the fields of pslite_table_options from `optimizer` to `eps`."""
    if isinstance(given, SGD):
        (lr,) = _floats(lr=given.lr)
        return 0, lr, 0, 0, 0, 0, 0
    if isinstance(given, Adagrad):
        code = 2 if isinstance(given, RowwiseAdagrad) else 1
        lr, decay, initial, eps = _floats(
            lr=given.lr,
            lr_decay=given.lr_decay,
            initial_accumulator_value=given.initial_accumulator_value,
            eps=given.eps,
        )
        return code, lr, decay, initial, 0, 0, eps
    if isinstance(given, Adam):
        try:
            beta1, beta2 = given.betas
        except (TypeError, ValueError):
            raise TypeError(f"`betas` is {given.betas!r}, but must be two numbers") from None
        lr, beta1, beta2, eps = _floats(lr=given.lr, beta1=beta1, beta2=beta2, eps=given.eps)
        return 3, lr, 0, 0, beta1, beta2, eps
    raise TypeError(
        f"`optimizer` is {given!r}, but must be a pslite.SGD, Adagrad, RowwiseAdagrad or Adam"
    )
