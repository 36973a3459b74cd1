"""Adds up the engine's counts of transfers, by transport and by peer."""

import threading
from dataclasses import dataclass, field

from ctrlplane._schema.counters import combine
from ctrlplane._schema.models import Counters
from meshrdma import _core

Balance = tuple[dict[str, Counters], dict[str, Counters]]


@dataclass
class _Account:
    alias: str
    transport: str  # of its latest link
    counters: Counters = field(default_factory=Counters)


class TransferStats:
    """It takes a lock, and so is for the agent's own threads while the event loop runs."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._accounts: dict[_core.Peer, _Account] = {}
        self._by_transport: dict[str, Counters] = {}

    def open(self, run: _core.Peer, alias: str, transport: str) -> None:
        """Call it before each link carries a transfer."""
        with self._lock:
            self._collect(run, self._accounts.setdefault(run, _Account(alias, transport)))
            self._accounts[run].transport = transport

    def close(self, run: _core.Peer) -> None:
        with self._lock:
            if (account := self._accounts.pop(run, None)) is not None:
                self._collect(run, account)

    def balance(self) -> Balance:
        """By transport since the agent started, and for the current run of each known peer."""
        with self._lock:
            for run, account in self._accounts.items():
                self._collect(run, account)
            by_peer = {account.alias: account.counters for account in self._accounts.values()}
            return dict(self._by_transport), by_peer

    def _collect(self, run: _core.Peer, account: _Account) -> None:
        if (counts := run.take_counts()) is not None:
            news = Counters(*counts[:4], dict(counts[4]), *counts[5:])
            account.counters = combine(account.counters, news)
            total = self._by_transport.get(account.transport, Counters())
            self._by_transport[account.transport] = combine(total, news)
