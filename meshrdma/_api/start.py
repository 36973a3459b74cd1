"""Turns the arguments of `start_peer_agent` into settings, and starts the agent."""

import os
from collections.abc import Mapping, Sequence

from ctrlplane import Client
from ctrlplane._schema.arguments import (
    check_integer,
    check_labels,
    check_name,
    check_seconds,
    check_token,
)
from meshrdma._api.agent import PeerAgent
from meshrdma._base.settings import Settings, check_names, progress_threads, unread_bytes
from meshrdma._runtime.runtime import Runtime
from meshrdma._transports.selection import allowed_transports


def start_peer_agent(
    ctrl_url: str | None = None,
    alias: str | None = None,
    device: str | Sequence[str] | None = None,
    scope: str | None = None,
    *,
    labels: Mapping[str, object] | None = None,
    transports: Sequence[str] | None = None,
    host: str | None = None,
    port: int = 0,
    advertise: str | None = None,
    token: str | None = None,
    replace: bool = False,
    timeout: float = 30.0,
    nanoctrl_url: str | None = None,
) -> PeerAgent:
    """Start an agent, which is this process's member of a mesh.

    The agent is serving when this returns. Use it in a `with` block, or call `shutdown`.

    Args:
        ctrl_url: The control plane's URL, or its replicas' URLs between commas. The default is
            MESHRDMA_CTRL_URL, or else http://127.0.0.1:3000.
        alias: The name by which peers know this agent. By default the control plane picks one.
        device: The RDMA device, or a list of them. By default the agent uses every usable one.
        scope: A namespace. An agent sees only the agents of its own scope.
        labels: Names and values by which `list_agents`, topologies and commands select agents.
        transports: The transports that it may use, best first. The default is MESHRDMA_TRANSPORTS,
            or else `["local", "rdma", "tcp"]`.
        host: The address on which it listens for peers. The default is the address that routes to
            the control plane.
        port: The port on which it listens. By default it takes any free one.
        advertise: The "HOST" or "HOST:PORT" that peers should dial, if that is not where it
            listens.
        token: The control plane's token. The default is MESHRDMA_TOKEN.
        replace: Whether to take the alias from a live agent, instead of raising `AliasInUse`.
        timeout: The seconds after which a silent peer has failed. This call also waits that long
            for the control plane.
        nanoctrl_url: DLSlime's name for `ctrl_url`.

    Example:
        >>> with meshrdma.start_peer_agent(ctrl.url, "worker-0") as worker:
        ...     worker.list_agents()
        ['decode', 'prefill', 'worker-0']
    """
    if None not in (ctrl_url, nanoctrl_url) and ctrl_url != nanoctrl_url:
        raise ValueError("ctrl_url and nanoctrl_url are synonyms; pass one of them")
    token = check_token(os.environ.get("MESHRDMA_TOKEN") if token is None else token)
    client = Client(nanoctrl_url if ctrl_url is None else ctrl_url, scope, token or "")
    settings = Settings(
        scope=client.scope,
        labels=check_labels(labels),
        devices=None if device is None else check_names("device", device),
        transports=allowed_transports(transports),
        host=None if host is None else check_name("host", host),
        port=check_integer("port", port, 0, 65535),
        advertise=None if advertise is None else check_name("advertise", advertise),
        token=token,
        timeout=check_seconds("timeout", timeout, allow_zero=False),
        progress_threads=progress_threads(),
        unread_bytes=unread_bytes(),
    )
    alias = "" if alias is None else check_name("alias", alias)
    return PeerAgent(Runtime(settings, client, alias, bool(replace)))
