"""Tells how the program ends, while the interpreter can still run handlers and callbacks.

No public hook does that. atexit isn't told the status, and a forked child of multiprocessing skips
it. The C library's on_exit is told, but only when a server's handlers can no longer run. So this
module watches the places where Python itself learns the status.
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

# The instructions that raise, that jump whatever happens, or that run the exit of a `with` block.
_ENDS_OF_PATHS = "RERAISE", "RAISE_VARARGS", "JUMP_FORWARD", "JUMP_BACKWARD", "WITH_EXCEPT_START"


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def failure_of(error: BaseException | None) -> str | None:
    """Why a program that ends with `error` has failed, or None if it has not."""
    if not isinstance(error, SystemExit):
        return None if error is None else describe(error)
    code = error.code
    if code is None or (isinstance(code, int) and code == 0):
        return None
    cause = f", after {describe(error.__context__)}" if error.__context__ else ""
    return f"SystemExit: {code}{cause}"


def passing_failure() -> str | None:
    """The failure on whose way out the caller runs, as in a `finally` block. One that the program
    has caught, in an `except` block that can end without raising, is none."""
    error = sys.exc_info()[1]
    if error is None or error.__traceback__ is None or isinstance(error, GeneratorExit):
        return None
    return None if _can_recover(error.__traceback__.tb_frame) else failure_of(error)


def _can_recover(frame: FrameType) -> bool:
    """sys.exc_info() is the same in `except` and in `finally`. Only the code ahead tells them
    apart: the one drops the exception, and the other raises it again."""
    code = list(dis.get_instructions(frame.f_code))
    places = {instruction.offset: place for place, instruction in enumerate(code)}
    ahead = [max(place for offset, place in places.items() if offset <= frame.f_lasti)]
    seen: set[int] = set()
    while ahead:
        place = ahead.pop()
        if place in seen or place == len(code):
            continue
        seen.add(place)
        name = code[place].opname
        if name == "POP_EXCEPT":
            return True
        if code[place].opcode in dis.hasjrel:
            ahead.append(places[code[place].argval])
        if not name.startswith(_ENDS_OF_PATHS):
            ahead.append(place + 1)
    return False


class Watch:
    """Calls `leave(reason)` as soon as the program has failed. After a success it calls `finish()`
    once the program's threads have ended; if that returns False, the exit status becomes 1."""

    def __init__(self, leave: Callable[[str], None], finish: Callable[[], bool]) -> None:
        self._leave, self._finish = leave, finish
        self._has_exit_code = False
        self._failure: str | None = None
        self._process: int | None = None
        atexit.register(self._after_threads)
        with contextlib.suppress(RuntimeError):  # the main thread has ended already
            threading._register_atexit(self._before_threads)  # type: ignore[attr-defined]

    def begin(self) -> None:
        """Call it before a node starts. Until then, nothing of Python's has been changed."""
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
        """Before Python 3.12.4, multiprocessing calls it while the child's exception passes."""
        if failure := failure_of(sys.exc_info()[1]):
            self._leave(failure)

    def _main_failure(self) -> str | None:
        if self._has_exit_code or hasattr(sys, "ps1"):
            return self._failure
        return failure_of(getattr(sys, "last_value", None))

    def _before_threads(self) -> None:
        """Python is about to wait for threads, which may be waiting for a node."""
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
    """The call in which multiprocessing runs this process, if it does."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_qualname == "BaseProcess._bootstrap":
            return frame
    return None


def _is_spawned(child: FrameType) -> bool:
    """Such a child ends as any program does. The others end in os._exit."""
    starter = child.f_back and child.f_back.f_back
    return starter is not None and starter.f_code.co_name == "spawn_main"


def _watch_system_exit(note: Callable[[SystemExit], None]) -> None:
    """The interpreter reads `code` from the SystemExit that ends the program, with no Python code
    beneath it. One that the program catches is never read in that way."""
    (attributes,) = gc.get_referents(SystemExit.__dict__)
    plain = attributes["code"]

    def read(error: SystemExit) -> object:
        if sys._getframe().f_back is None:
            with contextlib.suppress(Exception):
                note(error)
        return plain.__get__(error)

    attributes["code"] = property(read, plain.__set__, plain.__delete__)
    _core.watch_exit_code(sys)
