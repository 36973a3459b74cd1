"""Bundles the parts of an agent that its links work with."""

from dataclasses import dataclass, field

from meshrdma import _core
from meshrdma._base.event_loop import EventLoop
from meshrdma._base.settings import Settings
from meshrdma._control.presence import Presence
from meshrdma._links.retention import Retentions
from meshrdma._links.stats import TransferStats
from meshrdma._memory.registry import Registry
from meshrdma._transports.selection import Transports
from meshrdma._wireup.auth import Identity
from meshrdma._wireup.listener import Listener


@dataclass(frozen=True, kw_only=True)
class Context:
    settings: Settings
    identity: Identity
    interface: str  # the network interface that tcp uses
    engine: _core.Engine
    # These are the handles by alias and region name. The engine resolves names in this dict.
    remote_handles: dict[str, dict[str, _core.RemoteRegion]]
    event_loop: EventLoop
    listener: Listener
    presence: Presence
    registry: Registry
    transfer_stats: TransferStats
    retentions: Retentions
    transports: Transports
    # These are the near aliases that absence.py has found for each absent one, and when.
    suggestions: dict[str, tuple[float, str]] = field(default_factory=dict)
