"""The state that a node shares with its workers, groups and tickets."""

import collections
import threading
from collections.abc import Callable

from pslite import _core
from pslite._errors import Error


class NodeContext:
    """Holds the node of _core, and the Python thread that runs its callbacks. That thread starts
    when it is first needed."""

    def __init__(self) -> None:
        self.node = _core.new_node()
        self.table_writes: collections.Counter[str | None] = collections.Counter()
        """How many calls that change rows the node has issued, by the table's name. None counts the
        calls that change all tables."""
        self.table_loads: dict[str, Callable[[], None]] = {}
        """For a table's name, a function that waits for the latest Table.load()."""
        self.has_fetched = False
        """Whether finish() must end the waits for versions before it waits for callbacks."""
        self._lock = threading.Lock()
        self._callbacks: threading.Thread | None = None

    def start_callbacks(self) -> None:
        if self._callbacks:
            return
        with self._lock:
            if not self._callbacks:
                thread = threading.Thread(
                    target=_core.run_callbacks, args=[self.node], name="pslite", daemon=True
                )
                thread.start()
                self._callbacks = thread

    def check_outside_callback(self, call: str) -> None:
        if threading.current_thread() is self._callbacks:
            raise Error(f"a callback can't call {call}, which waits for callbacks", "DEADLOCK")

    def join_callbacks(self) -> None:
        if self._callbacks and threading.current_thread() is not self._callbacks:
            self._callbacks.join()
