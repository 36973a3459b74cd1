"""Adds up the engine's counts of transfers, by transport and by peer."""

import threading
from dataclasses import dataclass, field
from typing import NamedTuple

from ctrlplane._schema.counters import combine
from ctrlplane._schema.models import Counters
from meshrdma import _core

Snapshot = tuple[dict[str, Counters], dict[str, Counters]]  # by transport, and by alias

# Peers that have gone stay in reports, for their errors. The lower bound applies after each report.
_FORMER_PEERS_KEPT, _FORMER_PEERS_UNREPORTED = 64, 1024


class Usage(NamedTuple):
    """The transfers with one run of a peer, over all links to it."""

    run: str
    counters: Counters


@dataclass
class _PeerStats:
    alias: str
    run: str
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
        self._usage: dict[str, Usage] = {}  # by alias, for the peers that have had transfers
        self._former: dict[str, None] = {}  # those of them that have gone, oldest first

    def open(self, peer: _core.Peer, alias: str, run: str, transport: str) -> None:
        """Count a peer's transfers under `transport`. Call it before each link carries any."""
        with self._lock:
            self._collect(peer, self._by_peer.setdefault(peer, _PeerStats(alias, run, transport)))
            self._former.pop(alias, None)
            if alias in self._usage and self._usage[alias].run != run:
                del self._usage[alias]
            self._by_peer[peer].transport = transport

    def close(self, peer: _core.Peer) -> None:
        with self._lock:
            if (stats := self._by_peer.pop(peer, None)) is not None:
                self._collect(peer, stats)
                if stats.alias in self._usage:
                    self._former[stats.alias] = None
                    self._forget_former_peers(_FORMER_PEERS_UNREPORTED)

    def snapshot(self) -> Snapshot:
        """Return the totals by transport since the agent started, and by alias for current runs."""
        with self._lock:
            for peer, stats in self._by_peer.items():
                self._collect(peer, stats)
            by_peer = {stats.alias: stats.counters for stats in self._by_peer.values()}
            return dict(self._by_transport), by_peer

    def for_report(self) -> tuple[dict[str, Counters], dict[str, Usage]]:
        """Return the totals by transport, and by alias for current and former peers."""
        with self._lock:
            (by_transport, _), usage = self.snapshot(), dict(self._usage)
            self._forget_former_peers(_FORMER_PEERS_KEPT)
            return by_transport, usage

    def _forget_former_peers(self, kept: int) -> None:
        while len(self._former) > kept:
            alias = next(iter(self._former))
            del self._former[alias], self._usage[alias]

    def _collect(self, peer: _core.Peer, stats: _PeerStats) -> None:
        if (counts := peer.take_counts()) is not None:
            increase = Counters(*counts[:4], dict(counts[4]), *counts[5:])
            stats.counters = combine(stats.counters, increase)
            total = self._by_transport.get(stats.transport, Counters())
            self._by_transport[stats.transport] = combine(total, increase)
            before = self._usage.get(stats.alias)
            usage = combine(before.counters, increase) if before else increase
            self._usage[stats.alias] = Usage(stats.run, usage)
