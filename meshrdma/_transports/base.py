"""Defines the Python half of a transport, which finds out whether it works and sets it up.

The C half, which moves the bytes, implements csrc/link/transport.h.
"""

import abc
from collections.abc import Callable
from dataclasses import dataclass

from ctrlplane._schema.models import Nic
from meshrdma._base.event_loop import EventLoop
from meshrdma._base.settings import Settings
from meshrdma._memory.arena import Arena
from meshrdma._wireup.negotiation import BuiltLink, Setup


@dataclass(frozen=True)
class TransportContext:
    """The parts of an agent that a transport may use."""

    settings: Settings
    interface: str  # the network interface that tcp uses
    event_loop: EventLoop
    arena: Arena
    on_nics_changed: Callable[[], None]  # A transport calls this on the event loop thread.


class Transport(abc.ABC):
    """One agent's instance of a transport. `selection.KNOWN` lists the implementations."""

    def why_not(self) -> str | None:
        """Return why this agent cannot use the transport with any peer, or None if it can."""
        return None

    def nics(self) -> list[Nic]:
        """Return the transport's own devices.

        Devices can fail and recover, so a transport that has any is tried again after it has
        failed.
        """
        return []

    @abc.abstractmethod
    def params(self) -> object:
        """Return what the peer's `establish` needs to know before the first exchange."""

    @abc.abstractmethod
    async def establish(self, setup: Setup) -> BuiltLink:
        """Build the lanes of one link. This runs at both ends at once, on the event loop thread.

        It raises a MeshError or an OSError if the transport does not work between the two agents.
        """

    def close(self) -> None:
        """Release the transport's resources. This runs after the event loop has stopped."""
        return
