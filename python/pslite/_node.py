"""A node, which is one member of a job, and the ending of all nodes when the program exits."""

import contextlib
import math
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import NDArray

from pslite import _commands, _core, _exit, _publishing, _server, _snapshot
from pslite._buffers import (
    DType,
    ElementType,
    Span,
    Tensor,
    as_uint32,
    index_of_choice,
    span_of,
    summing_type,
)
from pslite._commands import Body, Command
from pslite._communicator import Communicator
from pslite._context import NodeContext
from pslite._errors import Error, c_text, check_callable
from pslite._group import Group
from pslite._peers import Peer, Role, make_watcher, without_guests
from pslite._publishing import Fetched, Framework
from pslite._server import Request, Round
from pslite._snapshot import Folder, Progress, ShardCalls, ShardOperations
from pslite._table import Table
from pslite._table_options import SGD, Initializer, Normal, Optimizer
from pslite._ticket import Callback, Reply, Ticket
from pslite._worker import PlacementCode, Worker

Placement = Literal["hash", "range", "range32"]


def encode_settings(settings: Mapping[str, object]) -> tuple[bytes, ...]:
    """Converts settings to the "NAME=value" strings that the library takes."""
    return tuple(os.fsencode(f"{name}={value}") for name, value in settings.items())


class Registration:
    """Registered memory, which RDMA transfers without a copy. Node.register() returns it. It keeps
    the memory alive until close() is called or the node ends."""

    def __init__(self, node: "Node", span: Span) -> None:
        self._node, self._address, self._size = node, span.address, span.size
        node._registered[self] = span

    def close(self) -> None:
        """Deregisters the memory. No request may still be using it."""
        if self in self._node._registered:
            _core.set_registered(self._node._handle, self._address, self._size, False)
            del self._node._registered[self]

    def __enter__(self) -> "Registration":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Node:
    """One member of a job, or a guest. start() or connect() returns it.

    As a context manager, the node calls finish() at the end of the block, or leave() if the block
    ends with an exception.
    """

    def __init__(self, settings: Mapping[str, object], is_guest: bool = False) -> None:
        self._context = NodeContext()
        self._handle = self._context.node
        self._process = os.getpid()
        self._registered: dict[Registration, Span] = {}
        # At exit, the node waits this many seconds for the other nodes and then departs. None means
        # no limit. Only pslite.torch sets it.
        self._depart_after_at_exit: float | None = None
        # The functions that run at exit, before the node finishes. Only pslite.torch adds any.
        self._before_finish_at_exit: list[Callable[[], None]] = []
        self._job_id = settings.get("PSLITE_JOB_ID", "")
        _exit_watcher.begin()
        try:
            _running[self] = None
            _core.start(self._handle, encode_settings(settings), is_guest)
            self._rank_and_count = {role: _core.rank_and_count(self._handle, role) for role in Role}
        except BaseException as error:
            self._leave_because_of(error)
            raise

    @property
    def _first_server_count(self) -> int:
        return self._rank_and_count[Role.SERVER][1]

    @property
    def roles(self) -> Role:
        return Role(sum(role for role, (rank, _) in self._rank_and_count.items() if rank >= 0))

    @property
    def is_server(self) -> bool:
        return Role.SERVER in self.roles

    @property
    def is_worker(self) -> bool:
        return Role.WORKER in self.roles

    @property
    def is_guest(self) -> bool:
        return Role.GUEST in self.roles

    def rank(self, role: Role = Role.WORKER) -> int:
        """Returns this node's rank in `role`. Ranks start at 0."""
        if role not in self._rank_and_count or self._rank_and_count[role][0] < 0:
            own = " or ".join(f"Role.{each.name}" for each in Role if each in self.roles)
            raise ValueError(f"this node has no rank as {role!r}. Give rank() the role {own}")
        return self._rank_and_count[role][0]

    def count(self, role: Role = Role.WORKER) -> int:
        """Returns how many nodes of the job have `role`. Only a server counts the guests that are
        present. For servers it counts the ranks, including vacant ones, and so can grow."""
        if role == Role.GUEST:
            return _core.rank_and_count(self._handle, role)[1]
        if role == Role.SERVER:
            with contextlib.suppress(Error):  # a node that has ended gives the count at its start
                return _core.rank_and_count(self._handle, role)[1]
        return self._rank_and_count[role][1]

    def peer(self, role: Role, rank: int) -> Peer:
        """Returns the address and the current state of any node of the job, including this one."""
        return Peer(*_core.peer(self._handle, role, rank))

    def watch_peers(self, peer_changed: Callable[[Role, int, str], object]) -> None:
        """From now on, calls `peer_changed(role, rank, state)` on the callback thread when a node
        is "lost", and when its replacement is "alive". A joint node is reported once for each role.
        peer() tells what happened before this call."""
        watcher = make_watcher(self._context, peer_changed, "peer_changed")
        _core.watch_peers(self._handle, lambda role, rank, state: watcher(Role(role), rank, state))

    def _watcher_or_none(
        self, callback: Callable[[int, str], object] | None, argument: str
    ) -> Callable[[int, str], None] | None:
        return None if callback is None else make_watcher(self._context, callback, argument)

    def stats(self) -> dict[str, int]:
        """Returns the counters of requests, bytes and memory. Their names are those in
        pslite_stats."""
        return _core.stats(self._handle)

    # On a worker

    def worker(
        self,
        app: int = 0,
        *,
        dtype: DType = "float32",
        placement: Placement = "hash",
        server_changed: Callable[[int, str], object] | None = None,
    ) -> Worker:
        """Opens an application, which is a table of keys whose values have the type `dtype`. Its
        servers must use the same `dtype`, and its other workers the same `placement`.

        `server_changed(rank, state)` is called on the callback thread when a server is "lost", and
        when its replacement is "alive". It may issue requests and wait for them.
        """
        return Worker(
            self._context,
            as_uint32(app, "app"),
            ElementType.of(dtype),
            PlacementCode.of(placement),
            self._first_server_count,
            self._watcher_or_none(server_changed, "server_changed"),
        )

    def group(
        self, app: int = 0, *, dtype: DType = "float32", placement: Placement = "hash"
    ) -> Group:
        """Joins the group of all workers, for all-reduce, broadcast and rounds. Call it once for
        each `app`. The servers must call aggregate(). `dtype` and `placement` apply only to rounds;
        an all-reduce uses the dtype of its values."""
        element, placement_code = ElementType.of(dtype), PlacementCode.of(placement)
        handle = _core.open(
            self._handle, True, as_uint32(app, "app"), placement_code, element.name, None
        )
        return Group(self._context, handle, element, placement_code, self._first_server_count)

    def table(
        self,
        name: str,
        dim: int,
        *,
        dtype: DType = "float32",
        init: Initializer | None = None,
        optimizer: Optimizer | None = None,
        expire_after: int | None = None,
    ) -> Table:
        """Declares an embedding table with rows of `dim` numbers, or opens the one that has this
        name and the same declaration. The servers must call aggregate(), or be `pslite serve`.

        The defaults are Normal() and SGD(). With `expire_after`, a row is deleted when it has not
        been used for that many pushes or rounds.
        """
        init, optimizer = init or Normal(), optimizer or SGD()
        return Table(self._context, name, dim, dtype, init, optimizer, expire_after)

    def publish(
        self,
        name: str,
        tensors: Mapping[str, Tensor],
        *,
        deadline: float | None = None,
        stream: int | None = None,
        callback: Callback | None = None,
    ) -> Ticket[int]:
        """Makes `tensors`, such as a state_dict, the newest version of `name`. The result is the
        version's number. Do not change the tensors until the call has completed. The servers must
        call aggregate(), or be `pslite serve`."""
        return _publishing.publish(self._context, name, tensors, deadline, stream, callback)

    @overload
    def fetch(
        self,
        name: str,
        out: Mapping[str, Tensor],
        *,
        newer_than: int | None = None,
        deadline: float | None = None,
        stream: int | None = None,
        callback: Callback | None = None,
    ) -> Ticket[int]: ...

    @overload
    def fetch(
        self,
        name: str,
        out: None = None,
        *,
        newer_than: int | None = None,
        framework: Framework = "numpy",
        deadline: float | None = None,
        callback: Callback | None = None,
    ) -> Ticket[Fetched]: ...

    def fetch(
        self,
        name: str,
        out: Mapping[str, Tensor] | None = None,
        *,
        newer_than: int | None = None,
        framework: Framework = "numpy",
        deadline: float | None = None,
        stream: int | None = None,
        callback: Callback | None = None,
    ) -> Ticket[int] | Ticket[Fetched]:
        """Fills `out` with the newest version of `name`, whose number is the result. The call waits
        until there is a version, or one above `newer_than`. `out` must have the version's names,
        shapes and dtypes. Without `out`, the result is a dict of new tensors of `framework` in host
        memory, and its attribute `version` is the number."""
        return _publishing.fetch(
            self._context, name, out, newer_than, framework, deadline, stream, callback
        )

    def communicator(
        self, members: Sequence[int] | None = None, *, name: str = "", timeout: float | None = None
    ) -> Communicator:
        """Opens a communicator among the joint nodes whose worker ranks are `members`, or among all
        workers. Only the members call it, all with the same `members` and `name`. A node cannot use
        a name twice. An operation without a deadline fails after `timeout` seconds."""
        members = range(self.count()) if members is None else members
        return Communicator(self._context, name, members, self.rank(), timeout or 0)

    # On a server

    def serve(
        self,
        handler: Callable[[Request], object],
        app: int = 0,
        *,
        dtype: DType = "float32",
        worker_changed: Callable[[int, str], object] | None = None,
        guests: bool | None = None,
        shards: ShardOperations | None = None,
        accept_loss: bool = False,
        snapshot: Folder | None = None,
    ) -> None:
        """Sets the handler of an application, and returns. Handlers run one at a time on the node's
        handler thread, and may block. If a handler raises an exception, the request is rejected.

        `worker_changed(rank, state)` is called on the callback thread when a worker has "finished"
        or is "lost", and when its replacement is "alive". It runs even while a handler blocks.

        The handler also gets the requests of guests, whose ranks follow those of the workers,
        unless `guests` is False. If it is True, `worker_changed` also reports each guest that has
        gone, after its last request.

        `shards` lets the handler's state move between servers, have replicas, and be saved and
        loaded. With the folder of a `snapshot`, the server loads its own keys from there before it
        serves any request. A server that replaces a lost one refuses saves until it has loaded,
        unless it has `accept_loss`.
        """
        check_callable(handler, "handler")
        watcher = self._watcher_or_none(worker_changed, "worker_changed")
        app, element = as_uint32(app, "app"), ElementType.of(dtype)
        if shards is not None:
            calls, declaration = ShardCalls(shards, element), getattr(shards, "declaration", None)
            _core.serve_shards(self._handle, app, element.name, declaration, accept_loss, calls)
        if snapshot is not None:
            if shards is None:
                raise TypeError("loading a `snapshot` needs the operations in `shards`")
            self.load_own_shards(snapshot, app=app)
        if guests is None and watcher is not None:
            watcher = without_guests(watcher, self.count())
        _server.serve(self._handle, app, element, handler, watcher, guests is None or guests)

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
        snapshot: Folder | None = None,
    ) -> None:
        """Serves an application with the built-in summing server, which runs without the GIL.

        `update` is an optimiser. It is called at the end of each round in place of `rule`, and must
        not call the node. With `accept_loss`, a server that replaces a lost one starts with zeros
        for the lost values. With the folder of a `snapshot`, the server first loads its own keys of
        this application and of every table.
        """
        name = ElementType.of(dtype).name
        _core.aggregate(
            self._handle,
            as_uint32(app, "app"),
            summing_type(name, "`dtype` is"),
            index_of_choice(rule, "rule", ("add", "average", "assign")),
            fixed_order,
            apply_in_pieces,
            accept_loss,
            None if update is None else _server.wrap_update(update, name),
            None if snapshot is None else os.fsencode(snapshot),
        )

    # Snapshots

    def save(
        self,
        path: Folder,
        *,
        app: int | None = None,
        progress: Progress | None = None,
        callback: Callback | None = None,
    ) -> Ticket[None]:
        """Saves everything that the servers hold, or only the application `app`, to the folder
        `path`. One worker calls it. It returns when the servers have fixed the state to be written,
        and the ticket completes when that is on disk.

        `progress(done, total)` gets numbers of bytes, on a thread of the library.
        """
        what = _snapshot.subject(path, app=app)
        return _snapshot.start(self._context, True, what, progress, callback)

    def load(
        self,
        path: Folder,
        *,
        app: int | None = None,
        placement: Placement | None = None,
        progress: Progress | None = None,
        callback: Callback | None = None,
    ) -> Ticket[None]:
        """Replaces what the servers hold by the snapshot in `path`, or by its application `app`.
        One worker calls it. Keys go to the servers by `placement`. The default is the placement
        with which this node has opened an application, or else the one that was saved."""
        what = _snapshot.subject(path, app=app, placement=placement)
        return _snapshot.start(self._context, False, what, progress, callback)

    def load_own_shards(
        self,
        path: Folder,
        *,
        table: str | None = None,
        app: int | None = None,
        placement: Placement | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Makes this server alone load its keys from a snapshot, and returns when it has."""
        if progress is not None:
            check_callable(progress, "progress")
        _core.load_own_shards(
            self._handle, _snapshot.subject(path, table, app, placement), progress
        )

    # Commands

    def send_command(
        self,
        command: int,
        body: Body = b"",
        *,
        roles: Role = Role.SERVER,
        rank: int | None = None,
        app: int = 0,
        callback: Callback | None = None,
    ) -> Ticket[list[Reply]]:
        """Sends the number `command` and a copy of `body` to every node that has one of `roles`.
        With a `rank`, it goes only to the node of that rank in one role.

        The ticket completes when every addressed node has answered or been lost. Its wait() returns
        the replies, sorted by role and rank, or raises the first failure.
        """
        app = as_uint32(app, "app")
        return _commands.send(self._context, roles, rank, app, command, body, callback)

    def serve_commands(self, handler: Callable[[Command], object], app: int = 0) -> None:
        """Sets the handler of an application's commands, and returns. The handler runs on the same
        thread as those of serve(). If it raises an exception, the command is rejected."""
        check_callable(handler, "handler")
        _commands.serve(self._handle, as_uint32(app, "app"), handler)

    # Memory

    def empty(self, shape: int | Sequence[int], dtype: DType = "float32") -> NDArray[Any]:
        """Returns an uninitialised array that travels without a copy, both to peers on this host
        and over RDMA. The array may outlive the node. A forked child shares it with its parent."""
        numpy_dtype = ElementType.of(dtype).numpy_dtype
        dimensions = np.broadcast_shapes(shape)
        block = _core.allocate(self._handle, math.prod(dimensions) * numpy_dtype.itemsize)
        return np.frombuffer(block, numpy_dtype).reshape(dimensions)

    def register(self, tensor: Tensor) -> Registration:
        """Registers a long-lived array or tensor, so that RDMA transfers it without a copy."""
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
        """Returns when every node that has one of `roles` has called barrier(). A node cannot
        withdraw from a barrier, so a KeyboardInterrupt makes the node leave the job."""
        with self._leaving_if_interrupted():
            _core.barrier(self._handle, roles)

    @contextlib.contextmanager
    def _leaving_if_interrupted(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if isinstance(error, Error) and error.status != "CANCELLED":
                raise
            self._leave_because_of(error)
            raise

    def drain(self, rank: int | None = None) -> None:
        """Moves the shards of the server `rank` to the other servers, and returns when that server
        has left the job. Its finish() then returns. It raises an Error with the status REFUSED if
        the server cannot be drained.

        Without `rank`, a server drains itself. It may do so while it waits in finish(), from a
        signal handler or from another thread. A KeyboardInterrupt makes this node leave the job.
        """
        if rank is None and not self.is_server:
            raise ValueError("this node is not a server, so drain() needs the rank of one")
        rank = self.rank(Role.SERVER) if rank is None else operator.index(rank)
        with self._leaving_if_interrupted():
            _core.drain(self._handle, rank)

    def finish(self, timeout: float | None = None) -> None:
        """Waits for this node's requests and callbacks, and then serves until every node has
        finished.

        It raises an Error if a node was lost, or if a request failed and its error was never
        raised. The node leaves the job instead of finishing after `timeout` seconds, on a
        KeyboardInterrupt, or when this is called in a `finally` block while a failure propagates.
        It does nothing if the node has already ended.
        """
        if failure := _exit.propagating_failure():
            self._context.check_outside_callback("finish()")
            with contextlib.suppress(Error):
                self.leave(failure)
        else:
            self._finish(timeout, depart_after=None)

    def _finish(self, timeout: float | None, depart_after: float | None) -> None:
        """Finishes the node. After `depart_after` seconds the node stops waiting for the others,
        and departs as a finished node."""
        self._context.check_outside_callback("finish()")
        try:
            if self._context.has_fetched:
                _core.stop_awaiting_versions(self._handle)
            _core.finish(self._handle, timeout, depart_after)
            self._context.join_callbacks()
            _core.raise_unreported(self._handle, 0)
        finally:
            self._after_end()

    def leave(self, reason: str = "") -> None:
        """Leaves the job at once. The others see this node as lost, and are told `reason`."""
        _core.leave(self._handle, c_text(reason))
        self._after_end()

    def _leave_because_of(self, error: BaseException) -> None:
        with contextlib.suppress(Error):
            self.leave(_exit.describe(error))

    def _after_end(self) -> None:
        if _core.has_ended(self._handle):
            self._context.join_callbacks()
            self._registered.clear()
            _running.pop(self, None)
            with contextlib.suppress(Error):
                _core.raise_unreported(self._handle, 0)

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
            self._finish(None, depart_after=None)


def start(**settings: object) -> Node:
    """Joins the job, and returns when every node has joined. Keywords such as DMLC_ROLE="joint"
    override the settings in the environment. With PSLITE_JOIN=True, a server joins a job that is
    already running."""
    return Node({name: value for name, value in settings.items() if value is not None})


def connect(**settings: object) -> Node:
    """Joins a running job as a guest, which pushes and pulls like a worker but may leave or die at
    any time. The settings need to give only the scheduler's address and the job's token."""
    return Node({name: value for name, value in settings.items() if value is not None}, True)


_running: dict[Node, None] = {}

# At exit, a node with a time limit gets this many more seconds for its own requests.
_OWN_REQUESTS_TIMEOUT = 30.0


def _own_nodes() -> list[Node]:
    return [node for node in _running.copy() if node._process == os.getpid()]


def _leave_all(reason: str) -> None:
    for node in _own_nodes():
        with contextlib.suppress(Error):
            node.leave(reason)


def _finish_all() -> bool:
    """Finishes every node of this process at exit. Returns False after a failure that the program
    has not seen.

    No node is running afterwards, because a thread of the library must not take the GIL while the
    interpreter shuts down.
    """
    nodes, has_raised_loss = _own_nodes(), _core.has_raised_loss()
    failed = {node for node in nodes if node._depart_after_at_exit is None}

    def finish(node: Node) -> None:
        try:
            for function in node._before_finish_at_exit[::-1]:
                function()
            depart_after = node._depart_after_at_exit
            node._finish(
                None if depart_after is None else depart_after + _OWN_REQUESTS_TIMEOUT, depart_after
            )
            failed.discard(node)
        except Error as error:
            print(f"pslite: at exit: {error}", file=sys.stderr)
            if has_raised_loss and error.status == "PEER_LOST":
                failed.discard(node)

    # The nodes finish in parallel, because each may wait for the others.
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


_exit_watcher = _exit.ExitWatcher(_leave_all, _finish_all)
