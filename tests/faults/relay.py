"""Stands between our own nodes on loopback, as a firewall would."""

import contextlib
import selectors
import socket
import struct
import threading


def _reset(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


class Relay:
    """Passes the connections that come to `address` on to `target`."""

    def __init__(self, job, address, target, hold_until=0):
        """No byte passes until `hold_until` connections have come."""
        self.accepted = 0
        self.swallowed = 0
        self._target = target
        self._hold_until = hold_until
        self._partners = {}  # None for one whose partner has been reset
        self._callers = set()
        self._doomed = set()
        self._lock = threading.Lock()
        self._stopping = False
        self._selector = selectors.DefaultSelector()
        self._listener = socket.create_server(address, backlog=1024)
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._run)
        self._thread.start()
        job.cleanup.callback(self._stop)

    def swallow(self):
        """What the open connections carry from now on is lost."""
        with self._lock:
            self._doomed = set(self._partners)

    def reset(self, caller=True, callee=True):
        """Resets the open connections. An end that is not told finds out when it next sends."""
        with self._lock:
            for end in list(self._partners):
                if caller if end in self._callers else callee:
                    self._drop(end)

    def alter(self, data, is_from_caller):
        """A subclass may change the bytes that pass."""
        return data

    def _drop(self, end):
        partner = self._partners.pop(end)
        if partner:
            self._partners[partner] = None
        with contextlib.suppress(KeyError):
            self._selector.unregister(end)
        _reset(end)

    def _accept(self):
        caller, _ = self._listener.accept()
        try:
            callee = socket.create_connection(self._target)
        except OSError:
            _reset(caller)
            return
        self._partners |= {caller: callee, callee: caller}
        self._callers.add(caller)
        self.accepted += 1
        if self.accepted >= self._hold_until:
            for end in self._partners.keys() - {
                key.fileobj for key in self._selector.get_map().values()
            }:
                self._selector.register(end, selectors.EVENT_READ)

    def _pass_on(self, end):
        partner = self._partners[end]
        with contextlib.suppress(OSError):
            data = end.recv(1 << 16)
            if data and partner:
                if end in self._doomed:
                    self.swallowed += len(data)
                else:
                    partner.sendall(self.alter(data, end in self._callers))
                return
        self._drop(end)
        if partner:
            with contextlib.suppress(OSError):
                partner.shutdown(socket.SHUT_WR)

    def _run(self):
        while not self._stopping:
            ready = self._selector.select(0.05)
            with self._lock:
                for key, _ in ready:
                    if key.fileobj is self._listener:
                        self._accept()
                    elif key.fileobj in self._partners:
                        self._pass_on(key.fileobj)

    def _stop(self):
        self._stopping = True
        self._thread.join()
        self.reset()
        self._listener.close()
        self._selector.close()
