"""Sets up the tcp transport, by opening the sockets of its lanes and handing them to C.

Each lane is one socket. Lanes come in pairs, with one for each end's requests. The dialler opens
all of them to the acceptor's one port, and authenticates each with a lane token from the handshake.
They are not encrypted; csrc/transports/tcp/ does all the reading and writing after `establish`.
"""

import asyncio
import contextlib

from meshrdma._transports import _tcp
from meshrdma._transports.base import Transport, TransportContext
from meshrdma._wireup.channel import SetupSocket
from meshrdma._wireup.negotiation import BuiltLink, Setup
from meshrdma._wireup.protocol import LaneHello

_MAX_PAIRS = 64


class TcpTransport(Transport):
    def __init__(self, context: TransportContext) -> None:
        self._threads = context.settings.progress_threads

    def params(self) -> int:
        return self._threads

    async def establish(self, setup: Setup) -> BuiltLink:
        # More pairs than the progress threads that drive them would add nothing, so only `qp_num`
        # asks for more. One further pair carries small transfers.
        pairs = min(max(min(setup.params("tcp", int)), setup.width), _MAX_PAIRS)
        lane_tokens = [setup.handshake.lane_token(f"socket {i}") for i in range(2 * (1 + pairs))]
        with contextlib.ExitStack() as sockets:
            open_all = _dial_all if setup.handshake.is_dialler else _accept_all
            fds = [
                channel.socket.fileno() for channel in await open_all(setup, lane_tokens, sockets)
            ]
            even, odd = fds[0::2], fds[1::2]
            outbound, inbound = (even, odd) if setup.handshake.is_dialler else (odd, even)
            # C duplicates the descriptors, so ours close at the end of this block.
            link = _tcp.open_link(setup.peer, list(zip(outbound, inbound, strict=True)))
        return BuiltLink(link, [(setup.mine.interface, setup.theirs.interface)], pairs)


async def _dial_all(
    setup: Setup, lane_tokens: list[bytes], sockets: contextlib.ExitStack
) -> list[SetupSocket]:
    control = setup.handshake.channel
    # After this, the acceptor is expecting the lane tokens.
    family, address = await setup.exchange(None, tuple[int, tuple[str | int, ...]])
    if not control.is_same_host:  # Seen from another host, the listener's address may differ.
        family, address = control.socket.family, control.socket.getpeername()
    channels = []
    for lane_token in lane_tokens:
        channel = await SetupSocket.connect(family, address, control.timeout)
        sockets.callback(channel.close)
        await channel.send(LaneHello(lane_token))
        channels.append(channel)
    await setup.exchange()
    return channels


async def _accept_all(
    setup: Setup, lane_tokens: list[bytes], sockets: contextlib.ExitStack
) -> list[SetupSocket]:
    arrivals = [
        sockets.enter_context(setup.listener.expecting(lane_token)) for lane_token in lane_tokens
    ]
    await setup.exchange(setup.listener.bound_to)
    await setup.exchange()  # After this, the dialler has sent every lane token.
    async with asyncio.timeout(setup.handshake.channel.timeout):
        return [await arrival for arrival in arrivals]
