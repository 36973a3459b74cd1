"""Adds up the engine's counts of transfers, by transport and by peer."""

import threading
from dataclasses import dataclass, field

from ctrlplane._schema.counters import combine
from ctrlplane._schema.models import Counters
from meshrdma import _core

Snapshot = tuple[dict[str, Counters], dict[str, Counters]]  # by transport, and by alias


@dataclass
class _PeerStats:
    alias: str
    transport: str  # that of the peer's latest link
    counters: Counters = field(default_factory=Counters)


class TransferStats:
    """The totals so far.

    It takes a lock, so only the agent's own threads may use it while the event loop runs.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._by_peer: dict[_core.Peer, _PeerStats] = {}
        self._by_transport: dict[str, Counters] = {}

    def open(self, peer: _core.Peer, alias: str, transport: str) -> None:
        """Count a peer's transfers under `transport`. Call it before each link carries any."""
        with self._lock:
            self._collect(peer, self._by_peer.setdefault(peer, _PeerStats(alias, transport)))
            self._by_peer[peer].transport = transport

    def close(self, peer: _core.Peer) -> None:
        with self._lock:
            if (stats := self._by_peer.pop(peer, None)) is not None:
                self._collect(peer, stats)

    def snapshot(self) -> Snapshot:
        """Return the totals by transport since the agent started, and by alias for current runs."""
        with self._lock:
            for peer, stats in self._by_peer.items():
                self._collect(peer, stats)
            by_peer = {stats.alias: stats.counters for stats in self._by_peer.values()}
            return dict(self._by_transport), by_peer

    def _collect(self, peer: _core.Peer, stats: _PeerStats) -> None:
        if (counts := peer.take_counts()) is not None:
            increase = Counters(*counts[:4], dict(counts[4]), *counts[5:])
            stats.counters = combine(stats.counters, increase)
            total = self._by_transport.get(stats.transport, Counters())
            self._by_transport[stats.transport] = combine(total, increase)
