"""The parts of an agent that its links work with."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from meshrdma import _core
from meshrdma._base.event_loop import EventLoop
from meshrdma._base.settings import Settings
from meshrdma._control.presence import Presence
from meshrdma._links.retention import Retentions
from meshrdma._links.stats import TransferStats
from meshrdma._memory.registry import Registry
from meshrdma._wireup.auth import Identity
from meshrdma._wireup.listener import Listener

if TYPE_CHECKING:
    from meshrdma._transports.selection import Transports


@dataclass(frozen=True, kw_only=True)
class Context:
    settings: Settings
    identity: Identity
    interface: str  # the one that tcp uses
    engine: _core.Engine
    remote_handles: dict[str, dict[str, _core.RemoteRegion]]  # the engine resolves names in this
    event_loop: EventLoop
    listener: Listener
    presence: Presence
    registry: Registry
    transfer_stats: TransferStats
    retentions: Retentions
    transports: "Transports"
