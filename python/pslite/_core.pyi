# The types of the C module in python/src. Addresses are ints, and sizes count bytes.

from collections.abc import Callable
from types import ModuleType
from typing import TypeAlias, final

version: str
RESTORE: int
EVERY_RANK: int

@final
class Node: ...

@final
class Ticket: ...

@final
class Request: ...

@final
class Command: ...

# A Block is only a buffer, but Python 3.11 has no type for that.
Block: TypeAlias = bytearray
# A name, a dtype, an int64 for each dimension, an address, a size and a stream.
TensorEntry: TypeAlias = tuple[str, str, bytes, int, int, int]

def new_node() -> Node: ...
def start(node: Node, settings: tuple[bytes, ...], is_guest: bool, /) -> None: ...
def finish(node: Node, timeout: float | None, depart_after: float | None, /) -> None: ...
def leave(node: Node, reason: bytes, /) -> None: ...
def has_ended(node: Node, /) -> bool: ...
def barrier(node: Node, roles: int, /) -> None: ...
def accept_loss(node: Node, app: int, server: int, /) -> None: ...
def drain(node: Node, rank: int, /) -> None: ...
def inspect_job(
    settings: tuple[bytes, ...], seconds: float, /
) -> tuple[
    tuple[int, int, int, int, int],
    list[tuple[int, int, int, int, int]],
    list[tuple[int, int, int, bool]],
]: ...
def rank_and_count(node: Node, role: int, /) -> tuple[int, int]: ...
def peer(node: Node, role: int, rank: int, /) -> tuple[str, str | None, str, int, bool]: ...
def watch_peers(node: Node, watcher: Callable[[int, int, str], None], /) -> None: ...
def stats(node: Node, /) -> dict[str, int]: ...
def new_ticket(node: Node, buffers: object, callback: Callable[[], object] | None, /) -> Ticket: ...
def queue_callback(ticket: Ticket, /) -> None: ...
def run_callbacks(node: Node, /) -> None: ...
def wait(ticket: Ticket, timeout: float | None, /) -> bool | None: ...
def outcome(ticket: Ticket, /) -> Block | None: ...
def raise_unreported(node: Node, issuer: int, /) -> None: ...
def cancel(ticket: Ticket, /) -> None: ...
def open(
    node: Node,
    is_group: bool,
    app: int,
    placement_code: int,
    type: str | None,
    server_changed: Callable[[int, str], None] | None,
    /,
) -> int: ...
def place_keys(
    placement_code: int, servers: int, keys: int, key_count: int, ranks: int, /
) -> None: ...
def wait_all(node: Node, worker: int, timeout: float | None, /) -> bool: ...
def transfer_arrays(
    node: Node,
    issuer: int,
    operation: int,
    dtype: object,
    keys: object,
    values: object,
    out: object,
    command: int,
    priority: int,
    deadline: float,
    /,
) -> Ticket | None: ...
def transfer(
    ticket: Ticket,
    issuer: int,
    operation: int,
    keys: int,
    key_count: int,
    values: int,
    values_size: int,
    lengths: int,
    out: int,
    out_size: int,
    out_lengths: int,
    allocates_answer: bool,
    command: int,
    priority: int,
    deadline: float,
    stream: int,
    /,
) -> None: ...
def collective(
    ticket: Ticket,
    group: int,
    values: int,
    out: int,
    size: int,
    type: int,
    rule: int,
    block_size: int,
    root: int,
    type_name: str | None,
    deadline: float,
    stream: int,
    /,
) -> None: ...
def open_table(
    ticket: Ticket,
    name: str,
    dim: int,
    type: int,
    init: tuple[int, float, float, float, float, bool, int],
    optimizer: tuple[int, float, float, float, float, float, float],
    expire_after: int,
    /,
) -> int: ...
def call_table(
    ticket: Ticket,
    table: int,
    call: int,
    flags: int,
    ids: int,
    id_count: int,
    rows: int,
    rows_size: int,
    found_count: int,
    deadline: float,
    stream: int,
    /,
) -> None: ...
def publish(
    ticket: Ticket, name: str, tensors: list[TensorEntry], version: int, deadline: float, /
) -> None: ...
def fetch(
    ticket: Ticket,
    name: str,
    out: list[TensorEntry] | None,
    newer_than: int,
    version: int,
    deadline: float,
    /,
) -> None: ...
def list_fetched(ticket: Ticket, /) -> list[tuple[str, str, bytes, int, int]]: ...
def stop_awaiting_versions(node: Node, /) -> None: ...
def table_lr(node: Node, table: int, lr: float | None, /) -> float: ...
def serve(
    node: Node,
    app: int,
    type: str,
    handler: Callable[[Request, int, int, int, int, bytes, bytes, Block, int], None],
    worker_changed: Callable[[int, str], None] | None,
    serves_guests: bool,
    /,
) -> None: ...
def reply(
    request: Request, values: int, size: int, lengths: int, stream: int, ticket: Ticket | None, /
) -> None: ...
def reject(request: Request, message: bytes, /) -> bool: ...
def aggregate(
    node: Node,
    app: int,
    type: int,
    rule: int,
    fixed_order: bool,
    in_pieces: bool,
    accept_loss: bool,
    update: Callable[[int, bytes, bytes, bytearray, bytearray], bool] | None,
    snapshot: bytes | None,
    /,
) -> None: ...
def start_snapshot(
    ticket: Ticket,
    is_save: bool,
    subject: tuple[bytes, str | None, int, int],
    progress: Callable[[int, int], object] | None,
    /,
) -> None: ...
def load_own_shards(
    node: Node,
    subject: tuple[bytes, str | None, int, int],
    progress: Callable[[int, int], object] | None,
    /,
) -> None: ...
def serve_shards(
    node: Node,
    app: int,
    type: str,
    declaration: str | None,
    accept_loss: bool,
    call: Callable[[int, int, bytes, bytes, bytearray], bool | bytes],
    /,
) -> None: ...
def shard_put(
    call: int, keys: int, count: int, values: int, size: int, lengths: int, /
) -> None: ...
def shard_has_keys(call: int, keys: int, count: int, answers: int, /) -> None: ...
def send_command(
    ticket: Ticket,
    roles: int,
    rank: int,
    app: int,
    command: int,
    body: bytes | bytearray | memoryview,
    store_reply: Callable[[int, int, bytes], None],
    /,
) -> None: ...
def serve_commands(
    node: Node, app: int, handler: Callable[[Command, int, int, int, bytes], None], /
) -> None: ...
def reply_command(command: Command, body: bytes | bytearray | memoryview, /) -> None: ...
def reject_command(command: Command, message: bytes, /) -> bool: ...
def allocate(node: Node, size: int, /) -> Block: ...
def set_registered(node: Node, address: int, size: int, is_registered: bool, /) -> None: ...
def address_of(buffer: object, /) -> int: ...
def read_capsule(capsule: object, /) -> tuple[int, int, int, int, int, int, bool, bool]: ...
def watch_exit_code(sys: ModuleType, /) -> None: ...
def has_raised_loss() -> bool: ...
def fail_at_exit() -> bool: ...
def addresses() -> list[tuple[str, str]]: ...
def token_fingerprint(settings: tuple[bytes, ...], /) -> str: ...
def new_key_pair() -> tuple[bytes, bytes]: ...
def seal(text: bytes, public_key: bytes, /) -> bytes: ...
def unseal(box: bytes, public_key: bytes, secret_key: bytes, /) -> bytes: ...
def open_communicator(
    node: Node, name: str, members: int, member_count: int, timeout: float, /
) -> int: ...
def close_communicator(node: Node, communicator: int, /) -> None: ...
def communicate(
    ticket: Ticket,
    communicator: int,
    kind: int,
    reduction: int,
    type: str | None,
    inputs: list[tuple[int, int]],
    outputs: list[tuple[int, int]],
    peer: int,
    tag: int,
    sender: int,
    deadline: float,
    stream: int,
    /,
) -> None: ...
