"""Swaps descriptors with the peer over a Unix control socket.

Linux refuses to send any while the user's processes together have more in flight than the sender's
`ulimit -n`, as they do when hundreds of links begin at once. An end that is refused says so in
place of sending. It still takes the peer's descriptors, so every round drains what is in flight.
"""

import asyncio
import time
from collections.abc import Callable

import msgspec

from meshrdma._base import file_limit
from meshrdma._errors import MeshError, OutOfResources
from meshrdma._wireup.channel import decode, encode
from meshrdma._wireup.negotiation import Setup
from meshrdma._wireup.protocol import Step

_RETRY_SECONDS = 0.02
_WITH, _WITHOUT = (Step(msgspec.Raw(msgspec.msgpack.encode(it))) for it in (True, False))


async def exchange_descriptors(
    setup: Setup, send: Callable[[int, bytes], bool], peek: Callable[[int], int]
) -> int:
    """Make exchanges until each end has sent its descriptors, and return the result of `peek`.

    `send(fd, message)` must send the message with them, or return False if too many are in flight.
    `peek(fd)` must take the peer's and leave its message unread, or else raise.
    """
    channel = setup.handshake.channel
    deadline = time.monotonic() + channel.timeout / 2  # The peer must still be waiting then.
    is_sent, is_received, result = False, False, None
    while True:
        if is_sent or not (is_sent := send(channel.socket.fileno(), encode(_WITH))):
            if not is_sent:
                if time.monotonic() > deadline:
                    raise OutOfResources(
                        f"with this user's descriptors in flight, {file_limit.shortage()}"
                    )
                await asyncio.sleep(_RETRY_SECONDS)
            await channel.send(_WITHOUT)
        await channel.until_readable()
        failure = None
        if result is None:
            try:
                result = peek(channel.socket.fileno())
            except MeshError as error:
                failure = type(error)(str(error))
        # If the peer has failed, this raises its reason, which is the better one.
        is_received |= decode(await setup.receive_step(), bool)
        if is_received and failure is not None:
            raise failure
        # Linux lets a peek see the descriptors of a later message, which must still be read.
        if is_sent and is_received and result is not None:
            return result
