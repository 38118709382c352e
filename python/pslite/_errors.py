"""The package's exception, and the text of errors."""


class Error(RuntimeError):
    """A failure in the library. The message says what was tried, why it failed and how to fix
    it."""

    __module__ = "pslite"

    def __init__(self, message: str, status: str = "INVALID") -> None:
        super().__init__(message)
        self.status = status
        """The name of the C status without its prefix, such as "PEER_LOST"."""


def c_text(text: str) -> bytes:
    """Encodes any text as a C string, with escapes for zero bytes and lone surrogates."""
    return text.replace("\0", "\\0").encode(errors="backslashreplace")
