"""Starts an agent on each rank of a job, and on rank 0 a control plane for them."""

import atexit
import ipaddress
import logging
import os
import secrets
import socket
import time
from collections.abc import Mapping
from typing import Any

import msgspec
import psutil

import ctrlplane
from ctrlplane._schema.arguments import check_labels, check_seconds
from meshrdma._api.agent import PeerAgent
from meshrdma._api.start import start_peer_agent
from meshrdma._base import network
from meshrdma._errors import ControlPlaneError
from meshrdma._launch.ranks import Launch, current_launch
from meshrdma._runtime import at_exit

_log = logging.getLogger("meshrdma")

_POLL_SECONDS = 0.05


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
    `launch_timeout` seconds for each other. The other arguments are those of `start_peer_agent`.

    Example:
        >>> os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")  # as torchrun does
        >>> with meshrdma.start_rank_agent(ctrl_url=ctrl.url) as rank:
        ...     rank.alias
        'rank-0'
    """
    launch = current_launch(check_seconds("launch_timeout", launch_timeout, allow_zero=False))
    ranks = {"rank": launch.rank, "local_rank": launch.local_rank, "world_size": launch.world_size}
    options |= {
        "alias": f"rank-{launch.rank}" if alias is None else alias,
        "labels": check_labels(ranks) | check_labels(labels),
        "timeout": check_seconds("timeout", timeout, allow_zero=False),
    }
    if (
        options.get("ctrl_url")
        or options.get("nanoctrl_url")
        or os.environ.get("MESHRDMA_CTRL_URL")
    ):
        return start_peer_agent(**options)
    deadline = time.monotonic() + launch.timeout
    if launch.rank == 0:
        return _start_rank_zero(launch, deadline, options)
    if (address := launch.get("control-plane", deadline)) is None:
        raise ControlPlaneError(
            f"rank {launch.rank} heard nothing from rank 0 in {launch.timeout:g} s; every rank "
            "must call start_rank_agent, and under Slurm share a home or MESHRDMA_SHARED_DIR"
        )
    agent = _join(*msgspec.json.decode(address, type=tuple[str, str]), options)
    launch.put(f"joined-{launch.rank}", b"1")
    return agent


def _start_rank_zero(launch: Launch, deadline: float, options: dict[str, Any]) -> PeerAgent:
    token = options.get("token") or os.environ.get("MESHRDMA_TOKEN") or secrets.token_hex(32)
    server = ctrlplane.embedded(options.get("host") or _own_address(launch.own_host()), token=token)
    agent = None
    try:
        launch.put("control-plane", msgspec.json.encode((server.url, token)))
        agent = _join(server.url, token, options)
        for rank in range(1, launch.world_size):
            if launch.get(f"joined-{rank}", deadline) is None:
                raise ControlPlaneError(
                    f"rank {rank} did not join {server.url} in {launch.timeout:g} s; every rank "
                    "must call start_rank_agent, and be able to reach that address"
                )
    except BaseException:
        if agent is not None:
            agent.shutdown()
        server.close()
        raise
    finally:
        launch.clean_up()
    client = ctrlplane.Client(server.url, options.get("scope"), token)
    atexit.register(_wait_for_other_ranks, os.getpid(), agent, client, options["timeout"])
    return agent


def _join(url: str, token: str, options: dict[str, Any]) -> PeerAgent:
    options.update(ctrl_url=url, token=token)
    agent = start_peer_agent(**options)
    os.environ.update(MESHRDMA_CTRL_URL=url, MESHRDMA_TOKEN=token)
    return agent


def _wait_for_other_ranks(
    pid: int, agent: PeerAgent, client: ctrlplane.Client, timeout: float
) -> None:
    """Keep the control plane up at exit, since slower ranks may still need to find each other."""
    if pid != os.getpid() or at_exit.has_crashed():  # A crash should end the job at once.
        return
    at_exit.shut_down({agent._runtime})
    deadline = time.monotonic() + timeout
    while (others := client.list_agents()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    if others:
        _log.warning("rank 0 exits with its control plane, and %d agents remain", len(others))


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
