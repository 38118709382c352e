"""Measures for how long the machine has kept the tests from running, so that a limit that the
manual states can be asserted as it stands."""

import functools
import threading
import time

_STEP = 0.01
_NOTICEABLE = 0.05
_stalls = []  # (end, length)


def _watch():
    while True:
        before = time.monotonic()
        time.sleep(_STEP)
        now = time.monotonic()
        if now - before > _NOTICEABLE:
            _stalls.append((now, now - before - _STEP))


@functools.cache
def start_watching():
    threading.Thread(target=_watch, daemon=True).start()


class Deadline:
    """A time that moves back by each stall since `start`. Compare it with `event <= deadline`."""

    def __init__(self, start, seconds):
        self._start, self._seconds = start, seconds

    def __ge__(self, when):
        time.sleep(2 * _STEP)  # for a stall that has only just ended
        stalled = sum(length for end, length in list(_stalls) if end > self._start)
        return when <= self._start + self._seconds + stalled

    def __rsub__(self, when):
        return when - self._start - self._seconds
