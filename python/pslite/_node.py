"""A node: one member of a job."""

import contextlib
import enum
import math
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pslite import _core, _exit, _server
from pslite._buffers import DType, Element, Span, Tensor, as_uint32, choice, span_of, summable
from pslite._errors import Error, c_text
from pslite._group import Group
from pslite._server import Request, Round
from pslite._ticket import Link
from pslite._worker import Spread, Worker

Placement = Literal["hash", "range"]


class Role(enum.IntFlag):
    """Roles are bits. A joint node is both a server and a worker."""

    SCHEDULER = 1
    SERVER = 2
    WORKER = 4


class Peer(NamedTuple):
    address: str
    van: str | None
    state: str
    """One of "alive", "lost" and "finished"."""
    incarnation: int


def encode(settings: Mapping[str, object]) -> tuple[bytes, ...]:
    return tuple(os.fsencode(f"{name}={value}") for name, value in settings.items())


class Registration:
    """Memory that RDMA moves directly, kept alive until close() or the node's end."""

    def __init__(self, node: "Node", span: Span) -> None:
        self._node, self._address, self._size = node, span.address, span.size
        node._registered[self] = span

    def close(self) -> None:
        """No request may still be using the memory."""
        if self in self._node._registered:
            _core.set_registered(self._node._handle, self._address, self._size, False)
            del self._node._registered[self]

    def __enter__(self) -> "Registration":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Node:
    """One member of a job; see start(). As a context manager it finishes at the end of the block,
    or leaves if that ends in an exception."""

    def __init__(self, settings: Mapping[str, object]) -> None:
        self._link = Link()
        self._handle = self._link.node
        self._process = os.getpid()
        self._registered: dict[Registration, Span] = {}
        self._exit_patience: float | None = None  # set for a node that only serves a PyTorch job
        self._job = settings.get("PSLITE_JOB_ID", "")
        _watch.begin()
        try:
            _running[self] = None
            _core.start(self._handle, encode(settings))
            self._places = {role: _core.place(self._handle, role) for role in Role}
        except BaseException as error:
            self._abandon(error)
            raise

    @property
    def roles(self) -> Role:
        return Role(sum(role for role, (rank, _) in self._places.items() if rank >= 0))

    @property
    def is_server(self) -> bool:
        return Role.SERVER in self.roles

    @property
    def is_worker(self) -> bool:
        return Role.WORKER in self.roles

    def rank(self, role: Role = Role.WORKER) -> int:
        """This node's rank in `role`, from 0."""
        if role not in self._places or self._places[role][0] < 0:
            raise ValueError(f"this node is {self.roles!r}, and has no rank as {role!r}")
        return self._places[role][0]

    def count(self, role: Role = Role.WORKER) -> int:
        """How many nodes of the job have `role`."""
        return self._places[role][1]

    def peer(self, role: Role, rank: int) -> Peer:
        """Describes any node of the job."""
        return Peer(*_core.peer(self._handle, role, rank))

    def stats(self) -> dict[str, int]:
        """Counters of requests, bytes and memory, named as in pslite_stats."""
        return _core.stats(self._handle)

    # On a worker

    def worker(
        self, app: int = 0, *, dtype: DType = "float32", placement: Placement = "hash"
    ) -> Worker:
        """Opens an application (a table of keys) whose values are of `dtype`. Its servers must
        have the same `dtype`, and its other workers the same `placement`."""
        app, servers = as_uint32(app, "app"), self.count(Role.SERVER)
        return Worker(self._link, app, Element.of(dtype), Spread.of(placement), servers)

    def group(
        self, app: int = 0, *, dtype: DType = "float32", placement: Placement = "hash"
    ) -> Group:
        """Joins the workers' group, once for each `app`. The servers call aggregate(). `dtype` and
        `placement` are those of rounds: an all-reduce brings its own."""
        element, spread = Element.of(dtype), Spread.of(placement)
        handle = _core.open(self._handle, True, as_uint32(app, "app"), spread, element.name)
        return Group(self._link, handle, element)

    # On a server

    def serve(
        self, handler: Callable[[Request], object], app: int = 0, *, dtype: DType = "float32"
    ) -> None:
        """Sets the handler of an application, and returns. Handlers run one at a time on a thread
        of the node's, and may block. An exception rejects the request."""
        if not callable(handler):
            raise TypeError(f"`handler` is a {type(handler).__name__}, not a function")
        _server.serve(self._handle, as_uint32(app, "app"), Element.of(dtype), handler)

    def aggregate(
        self,
        app: int = 0,
        *,
        dtype: DType = "float32",
        rule: Literal["add", "average", "assign"] = "add",
        fixed_order: bool = False,
        apply_in_pieces: bool = False,
        update: Callable[[Round], object] | None = None,
        accept_loss: bool = False,
    ) -> None:
        """Serves an application with the summing server, which runs without the GIL. `update` is
        an optimiser, which ends each round in place of the rule and must not call the node. With
        `accept_loss`, a server that replaces a lost one lets its values start from zero."""
        name = Element.of(dtype).name
        _core.aggregate(
            self._handle,
            as_uint32(app, "app"),
            summable(name, "`dtype` is"),
            choice(rule, "rule", ("add", "average", "assign")),
            fixed_order,
            apply_in_pieces,
            accept_loss,
            None if update is None else _server.optimiser(update, name),
        )

    # Memory

    def empty(self, shape: int | Sequence[int], dtype: DType = "float32") -> NDArray[Any]:
        """An array that peers on this host read in place, and that RDMA moves directly. It may
        outlive the node. A forked child shares it with its parent."""
        carrier = Element.of(dtype).carrier
        sides = np.broadcast_shapes(shape)
        block = _core.allocate(self._handle, math.prod(sides) * carrier.itemsize)
        return np.frombuffer(block, carrier).reshape(sides)

    def register(self, tensor: Tensor) -> Registration:
        """Lets RDMA move a long-lived array or tensor without a copy."""
        span = span_of(tensor, "tensor")
        registration = Registration(self, span)
        try:
            _core.set_registered(self._handle, span.address, span.size, True)
        except Error:
            del self._registered[registration]
            raise
        return registration

    # The job

    def barrier(self, roles: Role = Role.WORKER) -> None:
        """Returns when every node with one of `roles` has called it. Since an arrival can't be
        taken back, a KeyboardInterrupt makes the node leave the job."""
        try:
            _core.barrier(self._handle, roles)
        except BaseException as error:
            if isinstance(error, Error) and error.status != "CANCELLED":
                raise
            self._abandon(error)
            raise

    def finish(self, timeout: float | None = None) -> None:
        """Waits for this node's requests, then serves until every node has finished. Raises if a
        node was lost, or a request failed unseen. After `timeout` seconds, or a KeyboardInterrupt,
        the node leaves instead. So it does while a failure passes through a `finally` block. Does
        nothing once the node has ended."""
        if failure := _exit.passing_failure():
            self._link.check_outside_callback("finish()")
            with contextlib.suppress(Error):
                self.leave(failure)
        else:
            self._finish(timeout, patience=None)

    def _finish(self, timeout: float | None, patience: float | None) -> None:
        """After `patience` seconds it stops waiting for the others, and departs as finished."""
        self._link.check_outside_callback("finish()")
        try:
            _core.finish(self._handle, timeout, patience)
            self._link.join_callbacks()
            _core.raise_unseen(self._handle, 0)
        finally:
            self._after_end()

    def leave(self, reason: str = "") -> None:
        """Leaves the job at once. The others see this node as lost, and are told `reason`."""
        _core.leave(self._handle, c_text(reason))
        self._after_end()

    def _abandon(self, error: BaseException) -> None:
        with contextlib.suppress(Error):
            self.leave(_exit.describe(error))

    def _after_end(self) -> None:
        if _core.has_ended(self._handle):
            self._link.join_callbacks()
            self._registered.clear()
            _running.pop(self, None)
            with contextlib.suppress(Error):
                _core.raise_unseen(self._handle, 0)

    def __enter__(self) -> "Node":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._process != os.getpid():
            return
        if failure := _exit.failure_of(error):
            with contextlib.suppress(Error):
                self.leave(failure)
        else:
            self._finish(None, patience=None)


def start(**settings: object) -> Node:
    """Joins the job, and returns when every node has. Keywords such as DMLC_ROLE="joint" override
    the settings in the environment."""
    return Node({name: value for name, value in settings.items() if value is not None})


_running: dict[Node, None] = {}

# Beyond its patience, a node at exit waits this long for what it has itself begun.
_OWN_REQUESTS_TIMEOUT = 30.0


def _own_nodes() -> list[Node]:
    return [node for node in _running.copy() if node._process == os.getpid()]


def _leave_all(reason: str) -> None:
    for node in _own_nodes():
        with contextlib.suppress(Error):
            node.leave(reason)


def _finish_all() -> bool:
    """Returns False after a failure that the program has not seen. It leaves no node running: no
    thread of the library's may ask for the GIL once the interpreter is being torn down."""
    nodes, knows_of_loss = _own_nodes(), _core.knows_of_loss()
    failed = {node for node in nodes if node._exit_patience is None}

    def finish(node: Node) -> None:
        try:
            patience = node._exit_patience
            node._finish(None if patience is None else patience + _OWN_REQUESTS_TIMEOUT, patience)
            failed.discard(node)
        except Error as error:
            print(f"pslite: at exit: {error}", file=sys.stderr)
            if knows_of_loss and error.status == "PEER_LOST":
                failed.discard(node)

    # Side by side, because each may wait for the others.
    threads = [threading.Thread(target=finish, args=[node], daemon=True) for node in nodes[1:]]
    try:
        for thread in threads:
            thread.start()
        if nodes:
            finish(nodes[0])
        for thread in threads:
            thread.join()
    except BaseException as error:
        print(f"pslite: at exit: {_exit.describe(error)}", file=sys.stderr)
        _leave_all(_exit.describe(error))
    return not failed


_watch = _exit.Watch(_leave_all, _finish_all)
