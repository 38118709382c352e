"""Keeps torch.compile out of the classes that PyTorch expects to be written in C++."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch._compile

C = TypeVar("C", bound=type)


def _untraced(method: Callable[..., Any]) -> Callable[..., Any]:
    disabled = torch._compile._disable_dynamo(method)

    @functools.wraps(method)
    def call(*arguments: Any, **keywords: Any) -> Any:
        # `disabled` imports the compiler, which takes seconds. Nothing is compiled before that.
        return (disabled if "torch._dynamo" in sys.modules else method)(*arguments, **keywords)

    return call


def untraced(cls: C) -> C:
    """Hides the methods that override PyTorch's, and all that they call. Otherwise a compiled model
    that calls one of them would compile the method too, which handles addresses and streams."""
    for name, method in list(vars(cls).items()):
        if inspect.isfunction(method) and hasattr(cls.__mro__[1], name) and name[:2] != "__":
            setattr(cls, name, _untraced(method))
    return cls
