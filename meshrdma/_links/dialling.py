"""From a peer's record, or a meeting that it asked for, to a started link."""

import socket

from ctrlplane._schema.models import AgentRecord, ConnectionSpec
from meshrdma._base.network import is_numeric
from meshrdma._errors import PeerUnavailable
from meshrdma._links.context import Context
from meshrdma._links.link import Link
from meshrdma._links.peer import Peer
from meshrdma._wireup.auth import Handshake
from meshrdma._wireup.channel import Channel, tune
from meshrdma._wireup.negotiation import Setup
from meshrdma._wireup.protocol import LinkRequest, PeerGone

_CONNECT_TIMEOUT = 3.0  # dialling again beats the kernel's ever longer pauses between SYNs
_LEAST_STEP_TIMEOUT = 10.0  # an RDMA probe takes seconds to fail, however short `timeout` is
_HEARTBEATS_PER_TIMEOUT = 8
_LONGEST_HEARTBEAT_PERIOD = 2.0


def step_timeout(context: Context) -> float:
    return max(context.settings.timeout, _LEAST_STEP_TIMEOUT)


def make_request(
    context: Context, spec: ConnectionSpec, *, dials: int = 0, current_transport: str | None = None
) -> LinkRequest:
    params_by_transport, unusable = context.transports.params_by_transport()
    return LinkRequest(
        dials,
        context.settings.timeout,
        context.interface,
        spec,
        params_by_transport,
        unusable,
        current_transport,
    )


async def connect(context: Context, peer: AgentRecord) -> Channel:
    host, port = peer.contact.address, peer.contact.port

    def resolve() -> list[tuple[int, object]]:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        return [(family, address) for family, _, _, _, address in found]

    failures = []
    for family, address in (
        resolve() if is_numeric(host) else await context.event_loop.offload(resolve)
    ):
        try:
            channel = await Channel.connect(family, address, _CONNECT_TIMEOUT)
        except OSError as error:
            failures.append(error)
        else:
            channel.timeout = step_timeout(context)
            tune(channel.socket)
            return channel
    if all(isinstance(error, ConnectionRefusedError) for error in failures):
        raise PeerGone(f"nothing listens at {host} port {port}; its process has probably exited")
    raise PeerUnavailable(
        f"{host} port {port} cannot be reached ({str(failures[0]) or 'timed out'}); "
        "check the firewall, or give the peer an advertise= address"
    )


async def start_link(context: Context, handshake: Handshake, mine: LinkRequest, run: Peer) -> Link:
    """On success the link owns the meeting's socket."""
    setup = Setup(handshake, mine, run.core, context.event_loop, context.listener)
    choice = await context.transports.negotiate(setup)
    shorter_timeout = min(mine.timeout, handshake.request.timeout)
    period = min(shorter_timeout / _HEARTBEATS_PER_TIMEOUT, _LONGEST_HEARTBEAT_PERIOD)
    link = Link(context, run, choice, mine.spec, handshake.request.dials, period)
    try:
        link.core.start(handshake.channel.socket.detach(), period)
    except BaseException:
        link.close("it could not be started", "it could not start the link")
        raise
    return link
