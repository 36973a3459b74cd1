"""The life of a control socket in Python: opening it, authenticating it, and handing it to C.

The dialler calls `connect` and then `auth.authenticate_as_dialler`. The acceptor gets an
authenticated handshake from the listener, and calls `welcome`. Both ends then call `start_link`.
"""

import contextlib
from collections.abc import AsyncIterator

from ctrlplane._schema.models import ConnectionSpec
from meshrdma._base.network import is_loopback
from meshrdma._errors import PeerUnavailable
from meshrdma._links import exposure
from meshrdma._links.context import Context
from meshrdma._links.link import Link
from meshrdma._links.peer import Peer
from meshrdma._wireup import auth, dial, same_host
from meshrdma._wireup.auth import Handshake
from meshrdma._wireup.channel import SetupSocket
from meshrdma._wireup.contacts import Record
from meshrdma._wireup.negotiation import Setup
from meshrdma._wireup.protocol import LinkRequest, PeerGone, Welcome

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
    if is_elsewhere := exposure.is_elsewhere(context, record):
        exposure.expose(context)
    host = record.contact.address
    try:
        channel = await dial.connect(context.event_loop, record.contact, context.interface)
    except PeerGone:
        if is_elsewhere and is_loopback(host):  # The dial was not futile, as a tunnel may be there.
            raise PeerUnavailable(
                f"it is on another host, and advertises the loopback address {host}; "
                "give it a host= or an advertise= that this host can reach"
            ) from None
        raise
    channel.timeout = _step_timeout(context)
    return channel


@contextlib.asynccontextmanager
async def without_link(
    context: Context, record: Record, request: LinkRequest
) -> AsyncIterator[Handshake]:
    """Dial and authenticate, for a request that makes no link. The socket closes with the block."""
    with contextlib.closing(await connect(context, record, request.spec)) as channel:
        yield await auth.authenticate_as_dialler(channel, context.identity, record, request)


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
    link = Link(context, peer, choice, mine.spec, handshake, period)
    try:
        # C owns the descriptor and its TLS session from here on.
        link.core.start(handshake.channel.detach(), period)
    except BaseException:
        link.close("it could not be started", "it could not start the link")
        raise
    return link


def _step_timeout(context: Context) -> float:
    return max(context.settings.timeout, _LEAST_STEP_TIMEOUT)
