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
    incoming = _Incoming(setup, peek)
    while not send(channel.socket.fileno(), encode(_WITH)):
        await _pause_before_retry(deadline)
        await channel.send(_WITHOUT)
        await incoming.receive()
    while (result := await incoming.receive()) is None:
        await channel.send(_WITHOUT)
    return result


async def _pause_before_retry(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise OutOfResources(f"with this user's descriptors in flight, {file_limit.shortage()}")
    await asyncio.sleep(_RETRY_SECONDS)


class _Incoming:
    """The peer's descriptors, and the message that says it has sent them.

    Linux lets a peek see the descriptors of a later message, so they may come first.
    """

    def __init__(self, setup: Setup, peek: Callable[[int], int]) -> None:
        self._setup, self._peek = setup, peek
        self._peeked: int | None = None
        self._is_announced = False

    async def receive(self) -> int | None:
        """Read one message of the peer's. Once both have come, return the result of `peek`."""
        await self._setup.handshake.channel.until_readable()
        failure = self._try_to_peek()
        # If the peer has failed, this raises its reason, which is the better one.
        self._is_announced |= decode(await self._setup.receive_step(), bool)
        if not self._is_announced:
            return None
        if failure is not None:
            raise failure
        return self._peeked

    def _try_to_peek(self) -> MeshError | None:
        """Return the error, since it counts only if the message should have had descriptors."""
        if self._peeked is None:
            try:
                self._peeked = self._peek(self._setup.handshake.channel.socket.fileno())
            except MeshError as error:
                return type(error)(str(error))
        return None
