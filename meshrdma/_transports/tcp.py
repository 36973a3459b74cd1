"""Setting up the tcp transport: the dialler opens the data sockets to the acceptor's one port."""

import asyncio
import contextlib

from meshrdma._transports import _tcp
from meshrdma._transports.base import Transport, TransportContext
from meshrdma._wireup.channel import Channel, tune
from meshrdma._wireup.negotiation import Lanes, Setup
from meshrdma._wireup.protocol import LaneHello

_MAX_STREAMS = 64


class TcpTransport(Transport):
    def __init__(self, surroundings: TransportContext) -> None:
        self._threads = surroundings.settings.progress_threads

    def params(self) -> int:
        return self._threads

    async def establish(self, setup: Setup) -> Lanes:
        # Streams beyond the threads that drive them would add nothing, unless somebody asks.
        streams = min(max(min(setup.params_by_transport("tcp", int)), setup.width), _MAX_STREAMS)
        tickets = [setup.handshake.lane_token(f"socket {i}") for i in range(2 * (1 + streams))]
        with contextlib.ExitStack() as sockets:
            open_all = _dial_all if setup.handshake.is_dialler else _accept_all
            fds = [channel.socket.fileno() for channel in await open_all(setup, tickets, sockets)]
            even, odd = fds[0::2], fds[1::2]
            outbound, inbound = (even, odd) if setup.handshake.is_dialler else (odd, even)
            link = _tcp.open_link(setup.peer, list(zip(outbound, inbound, strict=True)))
        return Lanes(link, [(setup.mine.interface, setup.theirs.interface)], streams)


async def _dial_all(
    setup: Setup, tickets: list[bytes], sockets: contextlib.ExitStack
) -> list[Channel]:
    control = setup.handshake.channel
    await setup.exchange()  # the acceptor is expecting the tickets
    channels = []
    for lane_token in tickets:
        channel = await Channel.connect(
            control.socket.family, control.socket.getpeername(), control.timeout
        )
        sockets.callback(channel.close)
        tune(channel.socket)
        await channel.send(LaneHello(lane_token))
        channels.append(channel)
    await setup.exchange()
    return channels


async def _accept_all(
    setup: Setup, tickets: list[bytes], sockets: contextlib.ExitStack
) -> list[Channel]:
    arrivals = [
        sockets.enter_context(setup.listener.expecting(lane_token)) for lane_token in tickets
    ]
    await setup.exchange()
    await setup.exchange()  # the dialler has sent them all
    async with asyncio.timeout(setup.handshake.channel.timeout):
        return [await arrival for arrival in arrivals]
