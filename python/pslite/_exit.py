"""Detects how the program ends, while the interpreter can still run handlers and callbacks.

Python has no public hook for that. An atexit function is not told the exit status, and a forked
child of multiprocessing does not run it. The on_exit function of libc is told the status, but by
then a server's Python handlers can no longer run. So this module watches the places where the
interpreter itself learns the status.
"""

import atexit
import contextlib
import dis
import gc
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType

from pslite import _core

# The search in _can_recover does not continue to the next instruction after these. They raise, jump
# unconditionally, or run the exit of a `with` block.
_NO_FALL_THROUGH = "RERAISE", "RAISE_VARARGS", "JUMP_FORWARD", "JUMP_BACKWARD", "WITH_EXCEPT_START"


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def failure_of(error: BaseException | None) -> str | None:
    """Returns the reason why a program that ends with `error` has failed, or None if it
    succeeded."""
    if not isinstance(error, SystemExit):
        return None if error is None else describe(error)
    code = error.code
    if code is None or (isinstance(code, int) and code == 0):
        return None
    cause = f", after {describe(error.__context__)}" if error.__context__ else ""
    return f"SystemExit: {code}{cause}"


def propagating_failure() -> str | None:
    """Returns the failure that is propagating while the caller runs, as in a `finally` block.
    Returns None inside an `except` block that can end without raising, because the program has
    handled that exception."""
    error = sys.exc_info()[1]
    if error is None or error.__traceback__ is None or isinstance(error, GeneratorExit):
        return None
    return None if _can_recover(error.__traceback__.tb_frame) else failure_of(error)


def _can_recover(frame: FrameType) -> bool:
    """Returns whether `frame` can end its handling of the current exception without raising it.

    sys.exc_info() is the same in an `except` block and in a `finally` block. Only the bytecode that
    follows tells them apart: `except` drops the exception, and `finally` raises it again.
    """
    code = list(dis.get_instructions(frame.f_code))
    index_by_offset = {instruction.offset: index for index, instruction in enumerate(code)}
    to_visit = [max(index for offset, index in index_by_offset.items() if offset <= frame.f_lasti)]
    seen: set[int] = set()
    while to_visit:
        index = to_visit.pop()
        if index in seen or index == len(code):
            continue
        seen.add(index)
        name = code[index].opname
        if name == "POP_EXCEPT":
            return True
        if code[index].opcode in dis.hasjrel:
            to_visit.append(index_by_offset[code[index].argval])
        if not name.startswith(_NO_FALL_THROUGH):
            to_visit.append(index + 1)
    return False


class ExitWatcher:
    """Calls `leave(reason)` as soon as the program has failed. If the program succeeds, it calls
    `finish()` once the program's threads have ended. If `finish()` returns False, the exit status
    becomes 1."""

    def __init__(self, leave: Callable[[str], None], finish: Callable[[], bool]) -> None:
        self._leave, self._finish = leave, finish
        self._has_exit_code = False
        self._failure: str | None = None
        self._process: int | None = None
        atexit.register(self._after_threads)
        # The registration raises RuntimeError if the main thread has already ended.
        with contextlib.suppress(RuntimeError):
            threading._register_atexit(self._before_threads)  # type: ignore[attr-defined]

    def begin(self) -> None:
        """Starts watching the exit status. Call it before a node starts. SystemExit is not changed
        until the first call."""
        earlier, self._process = self._process, os.getpid()
        if earlier is None:
            _watch_system_exit(self._note_exit)
        process = sys.modules.get("multiprocessing.process")
        if earlier != self._process and process and process.parent_process():
            from multiprocessing.util import Finalize

            Finalize(None, self._after_target, exitpriority=sys.maxsize)

    def _note_exit(self, error: SystemExit) -> None:
        self._has_exit_code, self._failure = True, failure_of(error)

    def _after_target(self) -> None:
        """Runs after the target function of a multiprocessing child. Before Python 3.12.4, the
        exception of the child is still propagating at that point."""
        if failure := failure_of(sys.exc_info()[1]):
            self._leave(failure)

    def _main_failure(self) -> str | None:
        if self._has_exit_code or hasattr(sys, "ps1"):
            return self._failure
        return failure_of(getattr(sys, "last_value", None))

    def _before_threads(self) -> None:
        """Runs just before Python joins the program's threads. Those may be waiting for a node, so
        after a failure the nodes must leave now."""
        child = _child_frame()
        if child is None:
            failure = self._main_failure()
        else:
            status = child.f_locals.get("exitcode")
            failure = f"the process exits with status {status}" if status else None
        if failure:
            self._leave(failure)
        elif child and self._process == os.getpid() and not _is_spawned(child):
            threading.Thread(target=self._finish_forked_child, name="pslite-exit").start()

    def _after_threads(self) -> None:
        if failure := self._main_failure():
            self._leave(failure)
        elif not self._finish() and not _core.fail_at_exit():
            _fail_now()

    def _finish_forked_child(self) -> None:
        own = threading.current_thread(), threading.main_thread()
        while others := [t for t in threading.enumerate() if not t.daemon and t not in own]:
            others[0].join()
        if not self._finish():
            _fail_now()


def _fail_now() -> None:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(1)


def _child_frame() -> FrameType | None:
    """Returns the frame in which multiprocessing runs this process, or None if it does not."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_qualname == "BaseProcess._bootstrap":
            return frame
    return None


def _is_spawned(child: FrameType) -> bool:
    """Returns whether the child was started with the method "spawn". Such a child exits normally. A
    forked child calls os._exit, and so runs no atexit functions."""
    starter = child.f_back and child.f_back.f_back
    return starter is not None and starter.f_code.co_name == "spawn_main"


def _watch_system_exit(on_exit: Callable[[SystemExit], None]) -> None:
    """Calls `on_exit` with the SystemExit that ends the program.

    The interpreter reads the `code` of that exception while no Python frame is on the stack. The
    `code` of a SystemExit that the program catches is only read from a Python frame.
    """
    (attributes,) = gc.get_referents(SystemExit.__dict__)
    original = attributes["code"]

    def read(error: SystemExit) -> object:
        if sys._getframe().f_back is None:
            with contextlib.suppress(Exception):
                on_exit(error)
        return original.__get__(error)

    attributes["code"] = property(read, original.__set__, original.__delete__)
    _core.watch_exit_code(sys)
