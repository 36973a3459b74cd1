"""Checks that a peer's port can be reached, and that large frames get there."""

import contextlib

from ctrlplane._schema.models import Contact
from meshrdma._runtime.runtime import Runtime
from meshrdma._wireup import dial
from meshrdma._wireup.protocol import Failure, LaneHello

_LARGE_BYTES = 2**16  # This is more than any MTU.
_ANSWER_TIMEOUT = 10.0  # This leaves time for the kernel's MTU probing, where that is on.


async def probe_port(runtime: Runtime, contact: Contact) -> bool:
    """Return False if the port answers small messages and not a large one. Raises if it is shut.

    A small one comes both before and after, so that a peer that is frozen or busy is not mistaken.
    """

    async def answers(size: int) -> bool:
        channel = await dial.connect(runtime.event_loop, contact, "")
        channel.timeout = _ANSWER_TIMEOUT
        with contextlib.closing(channel):
            try:
                await channel.send(LaneHello(bytes(size)))  # An agent refuses an unknown lane.
                await channel.receive(Failure)
            except TimeoutError:
                return False
        return True

    return not await answers(0) or await answers(_LARGE_BYTES) or not await answers(0)
