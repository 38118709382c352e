"""The package's exception, and the reporting of errors in the program's functions."""

import logging
from typing import Literal, TypeAlias

Fate: TypeAlias = Literal["not_handled", "unknown", "handled"]

log = logging.getLogger("pslite")


class Error(RuntimeError):
    """A failure in the library. The message says what was tried, why it failed and how to fix
    it."""

    __module__ = "pslite"

    def __init__(self, message: str, status: str = "INVALID") -> None:
        super().__init__(message)
        self.status = status
        """The name of the C status without its prefix, such as "PEER_LOST"."""
        self.fates: tuple[Fate, ...] | None = None
        """For a push or a pull that failed after it was issued, whether it reached the handler of
        each server, indexed by the server's rank. It is None for other errors."""


def c_text(text: str) -> bytes:
    """Encodes any text as a C string, with escapes for zero bytes and lone surrogates."""
    return text.replace("\0", "\\0").encode(errors="backslashreplace")


def check_callable(function: object, argument: str) -> None:
    if not callable(function):
        raise TypeError(f"`{argument}` is a {type(function).__name__}, not a function")


def log_failure(function_name: str, error: BaseException) -> None:
    """Logs an exception that a function of the program has raised on one of the node's threads.
    The status FINISHED is not logged, since a node may end while such a function runs."""
    if not (isinstance(error, Error) and error.status == "FINISHED"):
        log.error("%s failed", function_name, exc_info=error)
