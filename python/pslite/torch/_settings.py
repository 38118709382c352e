"""Works out a node's settings from a process group. What the user has set comes first."""

import contextlib
import os
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from pslite import _core
from pslite._errors import Error
from pslite._node import encode
from pslite.torch import _address, _models

Settings = dict[str, object]

# The port that `pslite status` derives from MASTER_PORT.
_FIRST_PORT, _PORT_COUNT = 20000, 9000
# A short timeout in the process group is for its collectives, not for a start or a silence.
_LEAST_TIMEOUT, _MOST_TIMEOUT = 60.0, 3650 * 86400.0


class Given:
    """The user's own settings: keywords, and then the environment."""

    def __init__(self, keywords: Mapping[str, object]) -> None:
        self.keywords = {name: value for name, value in keywords.items() if value is not None}

    def text(self, *names: str) -> str:
        """The first of `names` that is set, as the library reads it, or ""."""
        values = (str(self.keywords.get(name, os.environ.get(name, ""))) for name in names)
        return next(filter(None, (value.strip().strip("\"'").strip() for value in values)), "")

    def number(self, name: str, default: int) -> int:
        """A wrong value is left for the library to refuse."""
        text = self.text(name).removeprefix("+")
        return int(text) if text.isdecimal() else default

    def unless_set(self, **defaults: object) -> Settings:
        return {name: value for name, value in defaults.items() if not self.text(name)}


class _Member(NamedTuple):
    """What each rank tells the others."""

    network: str
    fingerprint: str | None  # "" for an open job, and None where no token can be had
    has_chosen_token: bool


class _Offer(NamedTuple):
    """What rank 0 tells the others."""

    job: str
    token: str | None
    port: int
    host: str | None  # None: each rank finds its own way there
    addresses: list[str]


def complete(
    keywords: Settings,
    group: dist.ProcessGroup | None,
    device: torch.device | None,
    holds: contextlib.ExitStack,
) -> Settings:
    """Every rank of `group` must call it. Keep `holds` open until the node has started."""
    given = Given(keywords)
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

    is_whole = workers == size and servers <= size and role in ("", "joint")
    timeout = min(max(_models.timeout_of(group, device), _LEAST_TIMEOUT), _MOST_TIMEOUT)
    found["PSLITE_EMBED_SCHEDULER"] = 1
    if is_whole:
        found |= given.unless_set(PSLITE_START_TIMEOUT=f"{timeout:.3f}")
    if is_whole and not given.text("PSLITE_PEER_TIMEOUT", "PS_HEARTBEAT_TIMEOUT"):
        found["PSLITE_PEER_TIMEOUT"] = f"{timeout:.3f}"
    gpu = _models.gpu_for(group, device)
    with contextlib.nullcontext() if gpu is None else torch.cuda.device(gpu):
        return given.keywords | found | _meet(given, group, is_whole, holds)


def _from_launcher(given: Given) -> Settings:
    """Before there is a process group. Where there are fewer servers, the first ranks have them."""
    tasks = given.number("WORLD_SIZE", 0)
    if not given.text("DMLC_ROLE") and given.number("DMLC_NUM_SERVER", tasks) < tasks:
        return given.unless_set(DMLC_NUM_WORKER=tasks)
    return given.unless_set(DMLC_ROLE="joint")


def _embeds_scheduler(given: Given, role: str, has_fewer_servers: bool, has_all: bool) -> bool:
    """Settings that describe a whole job mean that the user has started its scheduler."""
    if choice := given.text("PSLITE_EMBED_SCHEDULER"):
        return choice.lower() in ("1", "true", "on", "yes")
    job = "DMLC_NUM_SERVER", "DMLC_NUM_WORKER", "DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT"
    is_described = all(map(given.text, job)) and (bool(role) or not has_fewer_servers)
    return role in ("", "joint") and has_all and not is_described


def _gather(group: dist.ProcessGroup, own: object) -> list[Any]:
    """Not through the group's store, which keeps what it is given and shows it to anyone."""
    gathered: list[Any] = [None] * group.size()
    dist.all_gather_object(gathered, own, group)
    return gathered


def _meet(
    given: Given, group: dist.ProcessGroup, is_whole: bool, holds: contextlib.ExitStack
) -> Settings:
    """A job with nodes outside the group keeps the identity, token and port that those know."""
    has_chosen = bool(given.text("PSLITE_TOKEN", "PSLITE_TOKEN_FILE"))
    fingerprint = _fingerprint(given, has_chosen)
    own = _Member(_address.network_identity(), fingerprint, has_chosen or fingerprint == "")
    members: list[_Member] = _gather(group, own)
    _check_chosen_tokens(group, members)
    with contextlib.ExitStack() as greeting:
        made: _Offer | OSError | None = None
        if group.rank() == 0:
            try:
                made = _make_offer(given, group, members, is_whole, holds)
                if made.host is None:
                    greeting.enter_context(_address.greeting(made.port, made.job))
            except OSError as error:
                made = error
        offer: _Offer | OSError = _gather(group, made)[0]
        if isinstance(offer, OSError):
            raise Error(
                f"rank 0 can't open a port for pslite's scheduler: {offer}. Set DMLC_PS_ROOT_PORT "
                "to a free one",
                "SYSTEM",
            )
        host = offer.host or _find_host(given, group, offer, own.network == members[0].network)
    found = given.unless_set(DMLC_PS_ROOT_URI=host, DMLC_PS_ROOT_PORT=offer.port)
    if is_whole:
        found |= given.unless_set(PSLITE_JOB_ID=offer.job, PSLITE_TOKEN=offer.token)
    return found


def _fingerprint(given: Given, has_chosen: bool) -> str | None:
    try:
        return _core.token_fingerprint(encode(given.keywords))
    except Error:
        if has_chosen:
            raise
        return None


def _check_chosen_tokens(group: dist.ProcessGroup, members: list[_Member]) -> None:
    """Otherwise the ranks that the scheduler admits would wait for the ones that it refuses."""
    ranks = dist.get_process_group_ranks(group)
    for rank, member in zip(ranks, members, strict=True):
        if member.fingerprint != members[0].fingerprint and any(
            each.has_chosen_token for each in members
        ):
            raise Error(
                f"rank {rank} has another token than rank {ranks[0]}. Give every rank the same "
                "PSLITE_TOKEN, PSLITE_TOKEN_FILE or PSLITE_ALLOW_ANYONE, or set none of them",
                "BAD_SETTING",
            )


def _new_token(members: list[_Member]) -> str | None:
    """None where the ranks have a token in common, with which `pslite status` then works too."""
    fingerprints = {member.fingerprint for member in members}
    is_shared = len(fingerprints) == 1 and None not in fingerprints
    return None if is_shared else secrets.token_urlsafe(32)


def _store_address(group: dist.ProcessGroup) -> tuple[str | None, int | None]:
    """Where this rank reaches the group's store. One in a file has no address."""
    store = _models.store_of(group)
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", None), getattr(store, "port", None)


def _make_offer(
    given: Given,
    group: dist.ProcessGroup,
    members: list[_Member],
    is_whole: bool,
    holds: contextlib.ExitStack,
) -> _Offer:
    is_on_one_host = len({member.network for member in members}) == 1
    store_host, store_port = _store_address(group)
    host = given.text("DMLC_PS_ROOT_URI") or None
    if host is None and is_on_one_host:
        host = _address.LOOPBACK if is_whole else store_host or _address.LOOPBACK
    port = given.number("DMLC_PS_ROOT_PORT", 0)
    usual = _FIRST_PORT + store_port % _PORT_COUNT if store_port else 0
    if not port and not is_whole:
        port = usual
    if not port:
        try:
            port = _address.reserve(_address.wildcard(), usual, holds)
        except OSError:
            port = _address.reserve(_address.wildcard(), 0, holds)
    interfaces = given.text("DMLC_INTERFACE", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    addresses = _address.own_addresses(interfaces.removeprefix("=").split(","))
    return _Offer(f"torch-{secrets.token_hex(8)}", _new_token(members), port, host, addresses)


def _find_host(given: Given, group: dist.ProcessGroup, offer: _Offer, is_beside: bool) -> str:
    """The store's host comes first, as the network that the user chose. It need not be rank 0's."""
    host = given.text("DMLC_PS_ROOT_URI") or (
        _address.wildcard()
        if is_beside
        else _address.reach(_store_address(group)[0], offer.addresses, offer.port, offer.job)
    )
    hosts = zip(dist.get_process_group_ranks(group), _gather(group, host), strict=True)
    cut_off = ", ".join(f"rank {rank}" for rank, found in hosts if not found)
    if cut_off or not host:
        raise Error(
            f"{cut_off} can't reach port {offer.port} on the host of the group's first rank, at "
            f"any of its addresses ({', '.join(offer.addresses)}). Let TCP pass between the hosts, "
            "or set DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT to a way that is open",
            "UNAVAILABLE",
        )
    return host
