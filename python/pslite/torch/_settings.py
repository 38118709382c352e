"""Derives a node's settings from a process group. The user's own settings take precedence."""

import contextlib
import os
import secrets
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist

from pslite import _core
from pslite._errors import Error
from pslite._node import encode_settings
from pslite.torch import _address, _models
from pslite.torch._meeting import InGroup, Meeting

Settings = dict[str, object]

# The default port is _FIRST_PORT + MASTER_PORT % _PORT_COUNT. `pslite status` looks there too.
_FIRST_PORT, _PORT_COUNT = 20000, 9000
# The timeouts for the start and for a silent peer follow the process group's timeout, within these
# bounds. A short group timeout is meant for collectives, and would be too short for them.
_MIN_TIMEOUT, _MAX_TIMEOUT = 60.0, 3650 * 86400.0
# In the environment, these settings describe the program's own job, such as one with servers for
# embedding tables. The backend's job must not take them.
_OF_ANOTHER_JOB = (
    "BYTEPS_ORDERED_HOSTS",
    "DMLC_PS_ROOT_PORT",
    "DMLC_PS_ROOT_URI",
    "DMLC_USE_KUBERNETES",
    "PSLITE_JOB_ID",
    "PSLITE_LISTEN_HOST",
    "PSLITE_REJOIN_TIMEOUT",
)


class UserSettings:
    """The settings that the user has given. Keywords take precedence over the environment."""

    def __init__(self, keywords: Mapping[str, object]) -> None:
        self.keywords = {name: value for name, value in keywords.items() if value is not None}

    def text(self, *names: str) -> str:
        """Returns the value of the first of `names` that is set, or "". Like the library, it strips
        spaces and quotes."""
        values = (str(self.keywords.get(name, os.environ.get(name, ""))) for name in names)
        return next(filter(None, (value.strip().strip("\"'").strip() for value in values)), "")

    def number(self, name: str, default: int) -> int:
        """Returns `default` if the setting is not a number. The library reports a wrong value
        later."""
        text = self.text(name).removeprefix("+")
        return int(text) if text.isdecimal() else default

    def unless_set(self, **defaults: object) -> Settings:
        """Returns those of `defaults` that the user has not set."""
        return {name: value for name, value in defaults.items() if not self.text(name)}


class _RankInfo(NamedTuple):
    """What each rank sends to all others before the job starts."""

    network: str
    # The digest of the rank's token. It is "" for a job that is open to anyone, and None if the
    # rank has no token and cannot create one.
    fingerprint: str | None
    has_chosen_token: bool


class _JobInfo(NamedTuple):
    """What rank 0 sends to all others: how to reach the scheduler and join its job."""

    job: str
    port: int
    # If `host` is None, each rank probes `addresses` for one that it can reach.
    host: str | None
    addresses: list[str]


def for_this_rank(
    keywords: Settings,
    group: dist.ProcessGroup | None,
    device: torch.device | None,
    reservations: contextlib.ExitStack,
) -> Settings:
    """Returns all settings for this rank's node. Every rank of `group` must call it. `reservations`
    keeps the scheduler's port reserved, so keep it open until the node has started."""
    given = UserSettings(keywords)
    if group is None:
        return given.keywords | _from_launcher(given)
    rank, size = group.rank(), group.size()
    role = given.text("DMLC_ROLE").lower()
    servers, workers = given.number("DMLC_NUM_SERVER", size), given.number("DMLC_NUM_WORKER", size)
    found = given.unless_set(
        DMLC_ROLE="joint" if rank < servers else "worker", DMLC_NUM_WORKER=size
    )
    if role in ("", "joint"):
        found |= given.unless_set(DMLC_NUM_SERVER=size)
    if workers == size and not given.text("PSLITE_RANK", "DMLC_WORKER_ID", "DMLC_RANK"):
        found["PSLITE_RANK"] = rank
    if not _embeds_scheduler(given, role, servers < size, workers == size):
        return given.keywords | found

    group_is_whole_job = workers == size and servers <= size and role in ("", "joint")
    found["PSLITE_EMBED_SCHEDULER"] = 1
    if group_is_whole_job:
        found |= _timeouts(given, _models.timeout_of(group, device))
    meeting = InGroup(group)
    _, store_port = _store_address(meeting)
    port = _FIRST_PORT + store_port % _PORT_COUNT if store_port else 0
    gpu = _models.gpu_for(group, device)
    with contextlib.nullcontext() if gpu is None else torch.cuda.device(gpu):
        agreed = _agree_on_job(given, meeting, group_is_whole_job, port, reservations)
    return given.keywords | found | agreed


def for_backend(
    keywords: Mapping[str, object],
    meeting: Meeting,
    timeout: float,
    reservations: contextlib.ExitStack,
) -> Settings:
    """Returns the settings of a job in which every rank of the meeting is a joint node. The job
    takes any free ports, because the program's own job may need the default ones."""
    given = UserSettings(dict.fromkeys(_OF_ANOTHER_JOB, "") | {"PSLITE_PORT": 0, **keywords})
    layout = {
        "DMLC_ROLE": "joint",
        "DMLC_NUM_SERVER": len(meeting.ranks),
        "DMLC_NUM_WORKER": len(meeting.ranks),
        "PSLITE_RANK": meeting.rank,
        "PSLITE_EMBED_SCHEDULER": 1,
    }
    agreed = _agree_on_job(given, meeting, True, 0, reservations)
    return given.keywords | layout | _timeouts(given, timeout) | agreed


def _timeouts(given: UserSettings, group_timeout: float) -> Settings:
    timeout = f"{min(max(group_timeout, _MIN_TIMEOUT), _MAX_TIMEOUT):.3f}"
    found = given.unless_set(PSLITE_START_TIMEOUT=timeout)
    if not given.text("PSLITE_PEER_TIMEOUT", "PS_HEARTBEAT_TIMEOUT"):
        found["PSLITE_PEER_TIMEOUT"] = timeout
    return found


def _from_launcher(given: UserSettings) -> Settings:
    """Derives settings from the launcher's variables, for a program that has no process group yet.
    If there are fewer servers than ranks, the first ranks have the servers."""
    tasks = given.number("WORLD_SIZE", 0)
    if not given.text("DMLC_ROLE") and given.number("DMLC_NUM_SERVER", tasks) < tasks:
        return given.unless_set(DMLC_NUM_WORKER=tasks)
    return given.unless_set(DMLC_ROLE="joint")


def _embeds_scheduler(
    given: UserSettings, role: str, has_fewer_servers: bool, has_all_workers: bool
) -> bool:
    """Returns whether rank 0 runs the scheduler. If the user's settings describe a whole job, the
    user is taken to have started its scheduler."""
    if choice := given.text("PSLITE_EMBED_SCHEDULER"):
        return choice.lower() in ("1", "true", "on", "yes")
    job = "DMLC_NUM_SERVER", "DMLC_NUM_WORKER", "DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT"
    is_described = all(map(given.text, job)) and (bool(role) or not has_fewer_servers)
    return role in ("", "joint") and has_all_workers and not is_described


def _agree_on_job(
    given: UserSettings,
    meeting: Meeting,
    group_is_whole_job: bool,
    default_port: int,
    reservations: contextlib.ExitStack,
) -> Settings:
    """Agrees with the other ranks on the scheduler's address, the job id and the token.

    `group_is_whole_job` says that all nodes of the job are ranks of the group. Otherwise no job id,
    token or random port is chosen, because the nodes outside the group could not learn them.
    """
    has_chosen = bool(given.text("PSLITE_TOKEN", "PSLITE_TOKEN_FILE"))
    fingerprint = _fingerprint(given, has_chosen)
    own = _RankInfo(_address.network_identity(), fingerprint, has_chosen or fingerprint == "")
    members = [_RankInfo(*member) for member in meeting.gather(own)]
    # Otherwise someone who can write to the store could replace the token that the user has chosen.
    members[meeting.rank] = own
    _check_chosen_tokens(meeting.ranks, members)
    with contextlib.ExitStack() as probe_listener:
        made: _JobInfo | str | None = None
        if meeting.rank == 0:
            try:
                port = _choose_port(given, group_is_whole_job, default_port, reservations)
                made = _make_job_info(given, meeting, members, group_is_whole_job, port)
                if made.host is None:
                    probe_listener.enter_context(_address.answer_probes(made.port, made.job))
            except OSError as error:
                made = str(error)
        if isinstance(shared := meeting.gather(made)[0], str):
            raise Error(
                f"rank 0 can't open a port for pslite's scheduler: {shared}. "
                "Set DMLC_PS_ROOT_PORT to a free one",
                "SYSTEM",
            )
        job_info = _JobInfo(*shared)
        host = job_info.host or _find_host(
            given, meeting, job_info, own.network == members[0].network
        )
    found = given.unless_set(DMLC_PS_ROOT_URI=host, DMLC_PS_ROOT_PORT=job_info.port)
    if group_is_whole_job:
        token = _new_token(meeting, members)
        found |= given.unless_set(PSLITE_JOB_ID=job_info.job, PSLITE_TOKEN=token)
    return found


def _fingerprint(given: UserSettings, has_chosen: bool) -> str | None:
    try:
        return _core.token_fingerprint(encode_settings(given.keywords))
    except Error:
        if has_chosen:
            raise
        return None


def _check_chosen_tokens(ranks: list[int], members: list[_RankInfo]) -> None:
    """Raises on every rank if the user has given the ranks different tokens. Without this check,
    the ranks that the scheduler admits would wait for those that it refuses."""
    for rank, member in zip(ranks, members, strict=True):
        if member.fingerprint != members[0].fingerprint and any(
            each.has_chosen_token for each in members
        ):
            raise Error(
                f"rank {rank} has another token than rank {ranks[0]}. Give every rank the same "
                "PSLITE_TOKEN, PSLITE_TOKEN_FILE or PSLITE_ALLOW_ANYONE, or set none of them",
                "BAD_SETTING",
            )


def _new_token(meeting: Meeting, members: list[_RankInfo]) -> str | None:
    """Returns a new token for the job, or None if all ranks already have the same token. Keeping
    that token lets `pslite status` work."""
    fingerprints = {member.fingerprint for member in members}
    is_shared = len(fingerprints) == 1 and None not in fingerprints
    return None if is_shared else meeting.share_secret(secrets.token_urlsafe(32))


def _store_address(meeting: Meeting) -> tuple[str | None, int | None]:
    """Returns the host and port of the group's store, or (None, None) for a store in a file."""
    store = meeting.store
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", None), getattr(store, "port", None)


def _choose_port(
    given: UserSettings, may_move: bool, default_port: int, reservations: contextlib.ExitStack
) -> int:
    if port := given.number("DMLC_PS_ROOT_PORT", 0) or (0 if may_move else default_port):
        return port
    try:
        return _address.reserve(_address.wildcard(), default_port, reservations)
    except OSError:
        return _address.reserve(_address.wildcard(), 0, reservations)


def _make_job_info(
    given: UserSettings,
    meeting: Meeting,
    members: list[_RankInfo],
    group_is_whole_job: bool,
    port: int,
) -> _JobInfo:
    is_on_one_host = len({member.network for member in members}) == 1
    store_host, _ = _store_address(meeting)
    host = given.text("DMLC_PS_ROOT_URI") or None
    if host is None and is_on_one_host:
        host = _address.LOOPBACK if group_is_whole_job else store_host or _address.LOOPBACK
    interfaces = given.text("DMLC_INTERFACE", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    names = [name.strip() for name in interfaces.removeprefix("=").split(",")]
    addresses = _address.own_addresses(names)
    return _JobInfo(f"torch-{secrets.token_hex(8)}", port, host, addresses)


def _find_host(
    given: UserSettings, meeting: Meeting, job_info: _JobInfo, is_on_first_host: bool
) -> str:
    """Returns the address at which this rank reaches rank 0. The store's host is tried first,
    because it is on the network that the user chose. The store need not run on the host of rank
    0."""
    host = given.text("DMLC_PS_ROOT_URI") or (
        _address.wildcard()
        if is_on_first_host
        else _address.find_reachable(
            _store_address(meeting)[0], job_info.addresses, job_info.port, job_info.job
        )
    )
    hosts = zip(meeting.ranks, meeting.gather(host), strict=True)
    unreachable = ", ".join(f"rank {rank}" for rank, found in hosts if not found)
    if unreachable or not host:
        raise Error(
            f"{unreachable} can't reach port {job_info.port} on the host of the group's first "
            f"rank, at any of its addresses ({', '.join(job_info.addresses)}). Let TCP pass "
            "between the hosts, or set DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT to an address and "
            "a port that are open",
            "UNAVAILABLE",
        )
    return host
