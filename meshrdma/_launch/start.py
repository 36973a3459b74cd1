"""Starts an agent on each rank of a job, and on rank 0 a control plane for them."""

import atexit
import contextlib
import ipaddress
import logging
import os
import secrets
import socket
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import psutil

import ctrlplane
from ctrlplane._schema.arguments import check_labels, check_scope, check_seconds, check_token
from ctrlplane._schema.tokens import grant_of, make_scoped
from meshrdma._api.agent import PeerAgent
from meshrdma._api.start import start_peer_agent
from meshrdma._base import file_limit, network
from meshrdma._errors import AliasInUse, AuthError, ControlPlaneError
from meshrdma._launch import rendezvous
from meshrdma._launch.ranks import Launch, current_launch
from meshrdma._runtime import at_exit
from meshrdma._runtime.runtime import Runtime

_log = logging.getLogger("meshrdma")

_POLL_SECONDS = 0.05
_ALIAS_RETRY_SECONDS = 0.5
_SOCKETS_PER_RANK = 2  # One is the agent's watch, and the other carries its requests.

_launched: list[str] = []  # the URL of the control plane of each launch that has worked
_scopes_served: dict[str, set[str]] = {}  # by the URL of each control plane that rank 0 runs


def start_rank_agent(
    alias: str | None = None,
    *,
    labels: Mapping[str, object] | None = None,
    timeout: float = 30.0,
    launch_timeout: float = 300.0,
    **options: Any,
) -> PeerAgent:
    """Start this rank's agent in a `torchrun` or Slurm job. Every rank must call it.

    The agent is named `rank-N`, and has the labels `rank`, `local_rank` and `world_size`. Unless
    `ctrl_url` or MESHRDMA_CTRL_URL names a control plane, rank 0 runs one until it exits, and every
    rank gets MESHRDMA_CTRL_URL and MESHRDMA_TOKEN in its environment. The ranks wait
    `launch_timeout` seconds for each other. Give all ranks the same token, or give none and rank 0
    makes one up. The other arguments are those of `start_peer_agent`.

    Example:
        >>> os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")  # as torchrun does
        >>> with meshrdma.start_rank_agent(ctrl_url=ctrl.url) as rank:
        ...     rank.alias
        'rank-0'
    """
    launch_timeout = check_seconds("launch_timeout", launch_timeout, allow_zero=False)
    launch = current_launch(launch_timeout, len(_launched))
    ranks = {"rank": launch.rank, "local_rank": launch.local_rank, "world_size": launch.world_size}
    options |= {
        "alias": f"rank-{launch.rank}" if alias is None else alias,
        "labels": check_labels(ranks) | check_labels(labels),
        "timeout": check_seconds("timeout", timeout, allow_zero=False),
    }
    deadline = time.monotonic() + launch.timeout
    if url := (
        options.get("ctrl_url")
        or options.get("nanoctrl_url")
        or os.environ.get("MESHRDMA_CTRL_URL")
    ):
        if url in _launched:
            _stay_on_loopback(url, options)
        agent = _start_once_alias_is_free(deadline, options)
    else:
        start = _start_rank_zero if launch.rank == 0 else _start_other_rank
        agent = start(launch, deadline, options)
    client = agent._runtime.presence.client
    if client.url in _scopes_served:
        _scopes_served[client.url].add(client.scope)
    return agent


def _start_once_alias_is_free(deadline: float, options: dict[str, Any]) -> PeerAgent:
    """After torchrun has lost a node, the ranks that ran there keep their aliases for a lease."""
    deadline = min(deadline, time.monotonic() + options["timeout"])
    while True:
        try:
            return start_peer_agent(**options)
        except AliasInUse as error:
            is_ours = any(it.alias == options["alias"] for it in _own_members())
            if is_ours or "TORCHELASTIC_RUN_ID" not in os.environ or time.monotonic() > deadline:
                raise
            _log.info("waiting for a rank of an earlier attempt to expire: %s", error)
        time.sleep(_ALIAS_RETRY_SECONDS)


def _start_other_rank(launch: Launch, deadline: float, options: dict[str, Any]) -> PeerAgent:
    given = _given_token(options)
    invitation = rendezvous.await_invitation(launch, given, deadline)
    token = invitation.token or given
    assert token is not None
    with contextlib.ExitStack() as undo:
        agent = _join(invitation.url, token, options, undo)
        rendezvous.confirm(launch, invitation)
        _keep(invitation.url, token, undo)
    return agent


def _start_rank_zero(launch: Launch, deadline: float, options: dict[str, Any]) -> PeerAgent:
    sockets = _SOCKETS_PER_RANK * launch.world_size
    # Ranks that make several requests at once take more, so there is room for those if possible.
    if not (file_limit.make_room(2 * sockets) or file_limit.make_room(sockets)):
        raise ControlPlaneError(
            f"rank 0 needs {_SOCKETS_PER_RANK} sockets for each of {launch.world_size} ranks, and "
            f"{file_limit.shortage()}, or run `ctrlplane serve` and set MESHRDMA_CTRL_URL"
        )
    given = _given_token(options)
    # A scoped token is for another control plane, so the job gets a new one for the same scope.
    grant = grant_of(given)
    admin_token = secrets.token_hex(32) if given is None or grant else given
    token = make_scoped(admin_token, grant.scope) if grant else admin_token
    host = options.get("host") or _own_address(launch.own_host())
    with contextlib.ExitStack() as undo:
        server = undo.enter_context(ctrlplane.embedded(host, token=admin_token))
        agent = _join(server.url, token, options, undo)
        rendezvous.invite_all(launch, given, server.url, token, deadline)
        _keep(server.url, token, undo)
    _scopes_served[server.url] = set()
    atexit.register(_wait_for_other_ranks, os.getpid(), server.url, token, options["timeout"])
    return agent


def _given_token(options: dict[str, Any]) -> str | None:
    token = check_token(options.get("token") or os.environ.get("MESHRDMA_TOKEN"))
    if (grant := grant_of(token)) and grant.is_read_only:
        raise AuthError("a read-only token cannot start a job; give the ranks another, or none")
    check_scope(options.get("scope"), token)
    return token


def _join(url: str, token: str, options: dict[str, Any], undo: contextlib.ExitStack) -> PeerAgent:
    options.update(ctrl_url=url, token=token)
    _stay_on_loopback(url, options)
    agent = start_peer_agent(**options)
    undo.callback(agent.shutdown)
    return agent


def _stay_on_loopback(url: str, options: dict[str, Any]) -> None:
    """A job whose own control plane is on loopback has one node, so it needs no open port."""
    chosen = options.get("host") or options.get("advertise") or os.environ.get("MESHRDMA_HOST")
    if not chosen and network.is_loopback(host := urlsplit(url).hostname or ""):
        options["host"] = host


def _keep(url: str, token: str, undo: contextlib.ExitStack) -> None:
    """Only a launch that has worked changes the environment, so a failed one can be repeated."""
    undo.pop_all()
    _launched.append(url)
    os.environ.update(MESHRDMA_CTRL_URL=url, MESHRDMA_TOKEN=token)


def _wait_for_other_ranks(pid: int, url: str, token: str, timeout: float) -> None:
    """Keep the control plane up at exit, since slower ranks may still need to find each other."""
    if pid != os.getpid() or at_exit.has_crashed():  # A crash should end the job at once.
        return
    at_exit.shut_down({it for it in _own_members() if it.presence.client.url == url})
    deadline = time.monotonic() + timeout
    for scope in _scopes_served[url]:
        with ctrlplane.Client(url, scope, token) as client:
            while (others := client.list_agents()) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        if others:
            _log.warning("rank 0 exits with its control plane, and %d agents remain", len(others))


def _own_members() -> list[Runtime]:
    """Return this process's running agents that have a control plane."""
    runtimes = [it for it in at_exit.running.copy() if isinstance(it, Runtime)]
    return [it for it in runtimes if it.presence.has_control_plane]


def _own_address(name: str | None) -> str:
    """Return an address of this host that other hosts can reach.

    Resolving `name` is not enough, because Debian resolves a host's own name to loopback.
    """
    if name is None:
        return "127.0.0.1"
    try:
        named = [str(info[4][0]) for info in socket.getaddrinfo(name, None)]
    except OSError as error:
        _log.info("cannot resolve %r, so using an interface's address: %s", name, error)
        named = []
    stats = psutil.net_if_stats()
    present = [
        entry.address
        for family in (socket.AF_INET, socket.AF_INET6)
        for interface, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == family and interface in stats and stats[interface].isup
    ]
    for address in [*named, *present]:
        parsed = ipaddress.ip_address(address)
        if not (parsed.is_loopback or parsed.is_link_local) and network.interface_with(address):
            return address
    return "127.0.0.1"
