"""Sets up the tcp transport, by opening the sockets of its lanes and handing them to C.

Each lane is one socket. Lanes come in pairs, with one for each end's requests. The dialler opens
all of them to the acceptor's one port, and authenticates each with a lane token from the handshake.
On an encrypted link each socket then has a TLS session with a key of its own.
"""

import asyncio
import contextlib
from typing import Annotated

from msgspec import Meta

from meshrdma._base import file_limit
from meshrdma._transports import _tcp
from meshrdma._transports.base import Transport, TransportContext
from meshrdma._wireup.channel import SetupSocket
from meshrdma._wireup.negotiation import BuiltLink, Setup
from meshrdma._wireup.protocol import LaneHello

_MAX_PAIRS = 64
_FEWER_SOCKETS = "it has fewer sockets than usual, as one end is short of open files (`ulimit -n`)"

_Pairs = Annotated[int, Meta(ge=1)]


class TcpTransport(Transport):
    def __init__(self, context: TransportContext) -> None:
        self._threads = context.settings.progress_threads

    def params(self) -> int:
        return self._threads

    async def establish(self, setup: Setup) -> BuiltLink:
        # More pairs than the progress threads that drive them would add nothing, so only `qp_num`
        # asks for more. One further pair carries small transfers.
        width = min(max(min(setup.params("tcp", int)), setup.width), _MAX_PAIRS)
        with contextlib.ExitStack() as sockets:
            pairs = _claim_pairs(setup, width, sockets)
            open_all = _dial_all if setup.handshake.is_dialler else _accept_all
            channels = await open_all(setup, pairs, sockets)
            if setup.handshake.encrypts:
                await _start_tls(setup, channels)
            opened = [(channel.socket.fileno(), channel.tls) for channel in channels]
            even, odd = opened[0::2], opened[1::2]
            outbound, inbound = (even, odd) if setup.handshake.is_dialler else (odd, even)
            # C duplicates the descriptors, so ours close at the end of this block.
            link = _tcp.open_link(setup.peer, list(zip(outbound, inbound, strict=True)))
        rails, pairs = [(setup.mine.interface, setup.theirs.interface)], len(outbound)
        note = None if pairs > width else _FEWER_SOCKETS
        return BuiltLink(
            link, rails, max(pairs - 1, 1), note, is_encrypted=setup.handshake.encrypts
        )


def _claim_pairs(setup: Setup, width: int, claims: contextlib.ExitStack) -> int:
    """Return the most pairs that this end can afford. Until C has them, each takes four files."""
    if claims.enter_context(file_limit.claim_if_plentiful(4 * (1 + width))):
        return 1 + width
    if setup.width == 1:
        return 1  # Every link has claimed enough for that.
    pairs = 1 + min(setup.width, width)
    claims.enter_context(file_limit.claim(4 * pairs))
    return pairs


def _lane_tokens(setup: Setup, pairs: int) -> list[bytes]:
    return [setup.handshake.lane_token(f"socket {i}") for i in range(2 * pairs)]


async def _start_tls(setup: Setup, channels: list[SetupSocket]) -> None:
    handshake = setup.handshake
    for i, channel in enumerate(channels):
        channel.begin_tls(handshake.tls_key(f"socket {i}"), is_client=handshake.is_dialler)
    for channel in channels:
        await channel.finish_tls()


async def _dial_all(setup: Setup, pairs: int, sockets: contextlib.ExitStack) -> list[SetupSocket]:
    control = setup.handshake.channel
    # After this, the acceptor is expecting the lane tokens.
    their_pairs, family, address = await setup.exchange(
        pairs, tuple[_Pairs, int, tuple[str | int, ...]]
    )
    if not control.is_same_host:  # Seen from another host, the listener's address may differ.
        family, address = control.socket.family, control.socket.getpeername()
    channels = []
    for lane_token in _lane_tokens(setup, min(pairs, their_pairs)):
        channel = await SetupSocket.connect(family, address, control.timeout)
        sockets.callback(channel.close)
        await channel.send(LaneHello(lane_token))
        channels.append(channel)
    await setup.exchange()
    return channels


async def _accept_all(setup: Setup, pairs: int, sockets: contextlib.ExitStack) -> list[SetupSocket]:
    arrivals = [
        sockets.enter_context(setup.listener.expecting(lane_token))
        for lane_token in _lane_tokens(setup, pairs)
    ]
    their_pairs = await setup.exchange((pairs, *setup.listener.bound_to), _Pairs)
    await setup.exchange()  # After this, the dialler has sent every lane token.
    async with asyncio.timeout(setup.handshake.channel.timeout):
        return [await arrival for arrival in arrivals[: 2 * their_pairs]]
