"""Lets a link be set up only if the process has the descriptors for it.

A refusal is an OutOfResources, so the reconciler tries again, and a passing shortage only delays.
"""

import contextlib
from collections.abc import Awaitable, Callable

from meshrdma._base import file_limit
from meshrdma._errors import OutOfResources
from meshrdma._wireup.auth import Handshake
from meshrdma._wireup.protocol import Failure

_BESIDE_CONTROL_SOCKET = 3  # Every transport can make a link with this many descriptors.


async def dial(set_up: Callable[[], Awaitable[None]]) -> None:
    with file_limit.claim(1 + _BESIDE_CONTROL_SOCKET):
        await set_up()


async def accept(handshake: Handshake, set_up: Callable[[Handshake], Awaitable[None]]) -> None:
    """Set the link up, or send the dialler the reason in place of the Welcome."""
    with contextlib.ExitStack() as claims:
        try:
            claims.enter_context(file_limit.claim(_BESIDE_CONTROL_SOCKET))
        except OutOfResources as error:
            await handshake.channel.send(Failure.of(error))
            raise
        await set_up(handshake)
