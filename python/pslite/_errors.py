class Error(RuntimeError):
    """A failure in the library. Its text says what was tried, the cause and the fix."""

    __module__ = "pslite"

    def __init__(self, message: str, status: str = "INVALID") -> None:
        super().__init__(message)
        self.status = status
        """The C status without its prefix, such as "PEER_LOST"."""


def c_text(text: str) -> bytes:
    """Any text as a message for the library."""
    return text.replace("\0", "\\0").encode(errors="backslashreplace")
