"""Turns the arguments of `start_peer_agent` and `start_direct_agent` into a running agent."""

import dataclasses
import os
from collections.abc import Mapping, Sequence

from ctrlplane import Client
from ctrlplane._schema.addresses import canonical
from ctrlplane._schema.arguments import (
    check_integer,
    check_labels,
    check_name,
    check_scope,
    check_seconds,
    check_token,
)
from ctrlplane._schema.protocol import DEFAULT_SCOPE
from ctrlplane._schema.tokens import grant_of
from meshrdma._api.agent import PeerAgent
from meshrdma._base import network
from meshrdma._base.settings import (
    Settings,
    check_encrypt,
    check_names,
    polls_busily,
    progress_threads,
    unread_bytes,
)
from meshrdma._control.direct import Direct
from meshrdma._control.member import Member
from meshrdma._errors import AuthError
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
    insecure: bool = False,
    encrypt: bool | None = None,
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
        scope: A namespace. An agent sees only the agents of its own scope. The default is that of
            a scoped token, or else "default".
        labels: Names and values by which `list_agents`, topologies and commands select agents.
        transports: The transports that it may use, best first. The default is MESHRDMA_TRANSPORTS,
            or else `["local", "rdma", "tcp"]`.
        host: The address on which it listens for peers. The default is MESHRDMA_HOST, or else the
            address that routes to the control plane. If that is loopback, the agent listens on
            every address, but without a token only once it has a peer on another host.
        port: The port on which it listens. By default it takes any free one.
        advertise: The "HOST" or "HOST:PORT" that peers should dial, if that is not where it
            listens.
        token: The control plane's token, or a scoped one. The default is MESHRDMA_TOKEN.
        insecure: Whether links by `contact` may go beyond loopback without a token.
        encrypt: Whether its links use TLS. The default is MESHRDMA_ENCRYPT, or else all links but
            those over loopback do. False takes effect only if the peer says it too, and True covers
            tcp over loopback as well.
        replace: Whether to take the alias from a live agent, instead of raising `AliasInUse`.
        timeout: The seconds after which a silent peer has failed. This call also waits that long
            for the control plane.
        nanoctrl_url: Another name for `ctrl_url`.

    Example:
        >>> with meshrdma.start_peer_agent(ctrl.url, "worker-0") as worker:
        ...     worker.list_agents()
        ['decode', 'prefill', 'worker-0']
    """
    if None not in (ctrl_url, nanoctrl_url) and ctrl_url != nanoctrl_url:
        raise ValueError("ctrl_url and nanoctrl_url are synonyms; pass one of them")
    settings = _settings(
        device, scope, labels, transports, host, port, advertise, token, insecure, encrypt, timeout
    )
    alias = "" if alias is None else check_name("alias", alias)
    client = Client(nanoctrl_url if ctrl_url is None else ctrl_url, scope, settings.token or "")
    try:
        return PeerAgent._of(
            Runtime(settings, Member(client, settings.timeout), alias, bool(replace))
        )
    except BaseException:
        client.close()
        raise


def start_direct_agent(
    alias: str | None = None,
    *,
    device: str | Sequence[str] | None = None,
    scope: str | None = None,
    labels: Mapping[str, object] | None = None,
    transports: Sequence[str] | None = None,
    host: str | None = None,
    port: int = 0,
    advertise: str | None = None,
    token: str | None = None,
    insecure: bool = False,
    encrypt: bool | None = None,
    timeout: float = 30.0,
) -> PeerAgent:
    """Start an agent that needs no control plane. Peers reach it by its `contact`.

    The calls that need a control plane raise `MeshError`. The arguments that are not
    described here are those of `start_peer_agent`.

    Args:
        alias: The name by which peers know this agent. By default it makes up a unique one.
        host: The address on which it listens for peers. The default is MESHRDMA_HOST, or else
            this host's address on its default route if there is a token, or else loopback.
        token: The secret that it shares with its peers. The default is MESHRDMA_TOKEN.
        insecure: Whether it may listen and dial beyond loopback without a token. Anyone who has
            its contact can then read and write its regions.

    Example:
        >>> with meshrdma.start_direct_agent() as one, meshrdma.start_direct_agent() as two:
        ...     _ = two.register_tensor("x", np.arange(3))
        ...     peer = one.connect_to(two.contact).peer_alias
        ...     one.remote(peer, "x").read().wait().tolist()
        [0, 1, 2]
    """
    settings = _settings(
        device, scope, labels, transports, host, port, advertise, token, insecure, encrypt, timeout
    )
    alias = "" if alias is None else check_name("alias", alias)
    if settings.token is None:
        settings = _without_token(settings)
    return PeerAgent._of(Runtime(settings, Direct(), alias, False))


def _without_token(settings: Settings) -> Settings:
    """Keep a direct agent on loopback, unless it was told otherwise and may be insecure."""
    advertised = settings.advertise and network.split_address(settings.advertise)[0]
    outside = [it for it in (settings.host, advertised) if it and not network.is_loopback(it)]
    if outside and not settings.insecure:
        raise ValueError(
            f"at {outside[0]} and without a token, anyone with the agent's contact could read and "
            "write its memory; set token= or MESHRDMA_TOKEN, or pass insecure=True"
        )
    if outside or settings.host:
        return settings
    return dataclasses.replace(settings, host=advertised or network.LOOPBACK)


def _settings(
    device: str | Sequence[str] | None,
    scope: str | None,
    labels: Mapping[str, object] | None,
    transports: Sequence[str] | None,
    host: str | None,
    port: int,
    advertise: str | None,
    token: str | None,
    insecure: bool,
    encrypt: bool | None,
    timeout: float,
) -> Settings:
    if not isinstance(insecure, bool):  # The text "false" must not turn it on.
        raise TypeError(f"insecure must be a bool, not {type(insecure).__name__}")
    if host is None:
        host = os.environ.get("MESHRDMA_HOST", "").strip() or None
    token = check_token(os.environ.get("MESHRDMA_TOKEN") if token is None else token)
    if (grant := grant_of(token)) and grant.is_read_only:
        raise AuthError(
            f"the token for scope {grant.scope!r} is read-only, so it cannot start an agent; use "
            "one that `ctrlplane token` made without --read-only"
        )
    return Settings(
        scope=check_scope(scope, token) or DEFAULT_SCOPE,
        labels=check_labels(labels),
        devices=None if device is None else check_names("device", device),
        transports=allowed_transports(transports),
        host=None if host is None else canonical(check_name("host", host)),
        port=check_integer("port", port, 0, 65535),
        advertise=None if advertise is None else check_name("advertise", advertise),
        token=token,
        insecure=insecure,
        encrypt=check_encrypt(encrypt),
        timeout=check_seconds("timeout", timeout, allow_zero=False),
        progress_threads=progress_threads(),
        polls_busily=polls_busily(),
        unread_bytes=unread_bytes(),
    )
