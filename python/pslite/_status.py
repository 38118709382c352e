"""Where a running job has its shards."""

from typing import Literal, NamedTuple

from pslite import _core
from pslite._node import encode_settings

ServerState = Literal["serving", "joining", "draining", "vacant", "lost"]

# The order matches pslite_server_state.
_STATES: tuple[ServerState, ...] = ("serving", "joining", "draining", "vacant")


class ServerStatus(NamedTuple):
    """One rank of the job's servers."""

    rank: int
    state: ServerState
    shards: int
    followed_shards: int
    """The shards of which the server holds a replica, or is receiving a copy."""


class Move(NamedTuple):
    """Shards that are on their way from one server to another."""

    source: int
    target: int
    shards: int
    makes_replicas: bool
    """Whether `source` stays the owner, and `target` will hold the replicas."""


class JobStatus(NamedTuple):
    """What status() returns."""

    epoch: int
    """It rises whenever shards get new owners."""
    shards: int
    replicas: int
    unreplicated_shards: int
    """The shards that have only one complete copy, although `replicas` is 2."""
    lost_shards: int
    servers: list[ServerStatus]
    moves: list[Move]


def _server(rank: int, code: int, is_lost: int, shards: int, followed: int) -> ServerStatus:
    state = _STATES[code]
    return ServerStatus(rank, "lost" if is_lost and state != "vacant" else state, shards, followed)


def status(timeout: float = 10, **settings: object) -> JobStatus:
    """Asks a job's scheduler where the shards are. The caller need not be a node. The settings are
    those of connect()."""
    given = {name: value for name, value in settings.items() if value is not None}
    totals, servers, moves = _core.inspect_job(encode_settings(given), timeout)
    return JobStatus(*totals, sorted(_server(*row) for row in servers), [Move(*m) for m in moves])
