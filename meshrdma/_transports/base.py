"""The agent's half of a transport: finding out whether it works for a pair, and setting it up.

The other half, which moves the bytes, is csrc/link/transport.h.
"""

import abc
from collections.abc import Callable
from dataclasses import dataclass

from ctrlplane._schema.models import Nic
from meshrdma._base.event_loop import EventLoop
from meshrdma._base.settings import Settings
from meshrdma._memory.arena import Arena
from meshrdma._wireup.negotiation import Lanes, Setup


@dataclass(frozen=True)
class TransportContext:
    settings: Settings
    interface: str  # the one that tcp uses
    event_loop: EventLoop
    arena: Arena
    on_nics_changed: Callable[[], None]  # call it on the event loop


class Transport(abc.ABC):
    def why_not(self) -> str | None:
        """What keeps this agent from using it with anyone."""
        return None

    def nics(self) -> list[Nic]:
        """Devices of its own. These can fail and return, so such a transport is tried again."""
        return []

    @abc.abstractmethod
    def params(self) -> object:
        """What the peer's `establish` needs to know before the first exchange."""

    @abc.abstractmethod
    async def establish(self, setup: Setup) -> Lanes:
        """Runs at both ends at once. Raises a MeshError or OSError if it cannot serve this pair."""

    def close(self) -> None:
        """Runs after the event loop has stopped."""
        return
