"""The life of a control socket in Python: opening it, authenticating it, and handing it to C.

The dialler calls `connect` and then `auth.authenticate_as_dialler`. The acceptor gets an
authenticated handshake from the listener, and calls `welcome`. Both ends then call `start_link`.
"""

import socket

from ctrlplane._schema.models import ConnectionSpec
from meshrdma._base.network import is_numeric
from meshrdma._errors import PeerUnavailable
from meshrdma._links.context import Context
from meshrdma._links.link import Link
from meshrdma._links.peer import Peer
from meshrdma._wireup import same_host
from meshrdma._wireup.auth import Handshake
from meshrdma._wireup.channel import SetupSocket
from meshrdma._wireup.contacts import Record
from meshrdma._wireup.negotiation import Setup
from meshrdma._wireup.protocol import LinkRequest, PeerGone, Welcome

_CONNECT_TIMEOUT = 3.0  # Dialling again is faster than the kernel's growing pauses between SYNs.
_LEAST_STEP_TIMEOUT = 10.0  # An RDMA probe takes seconds to fail, however short `timeout` is.
_HEARTBEATS_PER_TIMEOUT = 8
_LONGEST_HEARTBEAT_PERIOD = 2.0


def make_request(
    context: Context,
    spec: ConnectionSpec,
    *,
    dial_count: int = 0,
    current_transport: str | None = None,
) -> LinkRequest:
    params, unusable = context.transports.params(), context.transports.unusable()
    timeout, interface = context.settings.timeout, context.interface
    return LinkRequest(dial_count, timeout, interface, spec, params, unusable, current_transport)


async def connect(context: Context, record: Record, spec: ConnectionSpec) -> SetupSocket:
    """Open a control socket to the agent that `record` describes. It is not yet authenticated."""
    may_be_local = spec.transport in (None, "local") and not context.transports.why_not("local")
    if may_be_local and (sock := same_host.connect(record.run)) is not None:
        return SetupSocket(sock, _step_timeout(context))
    host, port = record.contact.address, record.contact.port

    def resolve() -> list[tuple[int, object]]:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        return [(family, address) for family, _, _, _, address in found]

    if not is_numeric(host):
        addresses = await context.event_loop.offload(resolve)
    else:  # An IPv6 address may name a zone, which only the resolver reads.
        addresses = resolve() if ":" in host else [(socket.AF_INET, (host, port))]
    failures = []
    for family, address in addresses:
        try:
            channel = await SetupSocket.connect(family, address, _CONNECT_TIMEOUT)
        except OSError as error:
            failures.append(error)
        else:
            channel.timeout = _step_timeout(context)
            return channel
    if all(isinstance(error, ConnectionRefusedError) for error in failures):
        raise PeerGone(f"nothing listens at {host} port {port}; its process has probably exited")
    raise PeerUnavailable(
        f"{host} port {port} cannot be reached ({str(failures[0]) or 'timed out'}); "
        "check the firewall, or give the peer an advertise= address"
    )


async def welcome(context: Context, handshake: Handshake, mine: LinkRequest) -> None:
    """Finish the acceptor's half of a handshake, by sending this end's link request."""
    handshake.channel.timeout = _step_timeout(context)
    await handshake.channel.send(Welcome(mine))


async def start_link(context: Context, handshake: Handshake, mine: LinkRequest, peer: Peer) -> Link:
    """Choose a transport, build its lanes, and hand the control socket over to C."""
    setup = Setup(handshake, mine, peer.core, context.event_loop, context.listener)
    choice = await context.transports.negotiate(setup)
    shorter_timeout = min(mine.timeout, handshake.request.timeout)
    period = min(shorter_timeout / _HEARTBEATS_PER_TIMEOUT, _LONGEST_HEARTBEAT_PERIOD)
    link = Link(context, peer, choice, mine.spec, handshake.request.dial_count, period)
    try:
        # C gets the bare descriptor and owns it from here on. Python never touches it again.
        link.core.start(handshake.channel.detach(), period)
    except BaseException:
        link.close("it could not be started", "it could not start the link")
        raise
    return link


def _step_timeout(context: Context) -> float:
    return max(context.settings.timeout, _LEAST_STEP_TIMEOUT)
