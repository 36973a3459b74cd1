"""Finds a version, and keeps the holders from which one reader may read it."""

import collections
import logging
import random
import threading
import time
from collections.abc import Iterator
from typing import Any

from meshrdma._core import Transfer
from meshrdma._errors import (
    ControlPlaneError,
    MeshError,
    PeerUnavailable,
    TransferCancelled,
    VersionUnavailable,
)
from meshrdma.weights._catalogue import Version
from meshrdma.weights._channel import Channel
from meshrdma.weights._directory import Listed, Offer, Part, keepers
from meshrdma.weights._holders import Holder, OwnHolder
from meshrdma.weights._manifest import Manifest, digest_of

STALL_SECONDS = 1.0  # An offer that is silent for this long is passed over for other holders.
POLL_SECONDS = 0.05
_RETRY_SECONDS = 0.02
_RELIST_SECONDS = 0.25
_OFFERS_AT_ONCE = 4
_OFFERS_TRIED = 32

_log = logging.getLogger("meshrdma")


class Sources:
    """A version and its holders, which retain it until `close`. One thread at a time may use it."""

    def __init__(
        self, channel: Channel, number: int | None, timeout: float, stop: threading.Event | None
    ) -> None:
        self.channel, self.agent = channel, channel.agent
        self.stop = stop  # It is set when the work under way should give up.
        self.bytes_by_peer = collections.Counter[str]()
        self.share = ""  # It is that of this reader's offer, if there is one.
        self.rank_in_world: tuple[int, int | None] = 0, None  # These go into that offer.
        self._holders: dict[str, Holder] = {}
        deadline, last_failure = time.monotonic() + timeout, None
        while True:
            self.listed = channel.find(number, deadline, self.check_not_stopped if stop else None)
            self._listed_at = time.monotonic()
            try:
                self._add(self.listed)
                manifests = self._read_manifests()
                break
            except (PeerUnavailable, VersionUnavailable) as error:
                # The version may have just been evicted, or its holder may have just died.
                self.close()
                if self.listed == last_failure and time.monotonic() >= deadline:
                    raise self.unavailable(error) from error
                last_failure = self.listed
                time.sleep(_RETRY_SECONDS)
            except BaseException:
                self.close()
                raise
        try:
            self.version = Version(channel.name, self.listed.number, manifests, channel.catalogue)
        except BaseException:
            self.close()
            raise
        channel.catalogue = self.version.catalogue

    def close(self) -> None:
        while self._holders:
            self._holders.popitem()[1].close()

    def unavailable(self, reason: object) -> VersionUnavailable:
        what = f"version {self.listed.number} of {self.channel.name!r}"
        return VersionUnavailable(f"cannot read {what}: {reason}")

    def check_not_stopped(self) -> None:
        if self.stop is not None and self.stop.is_set():
            raise TransferCancelled("the read of the weights was cancelled")

    def note_failure(self, holder: Holder, error: MeshError) -> None:
        """Raise if the fault is this agent's own. Otherwise prefer other holders from now on."""
        self.check_not_stopped()
        self.agent.list_mem_keys()  # This raises if the agent has shut down.
        _log.info("preferring other holders to %r: %s", holder.peer, error)
        holder.failures += 1

    def relist(self, *, at_once: bool = False) -> None:
        """Learn of new holders. The known ones serve on while the control plane is down."""
        if at_once or time.monotonic() > self._listed_at + _RELIST_SECONDS:
            try:
                versions = self.channel.versions(also=self.listed)
            except ControlPlaneError as error:
                _log.debug("going by the holders that are known: %s", error)
                self._listed_at = time.monotonic() + self.agent.timeout
                return
            self._listed_at = time.monotonic()
            for version in versions:
                if version.id == self.listed.id:
                    self._add(version)

    def tiers(self) -> Iterator[list[Holder]]:
        """Yield the holders in groups, best first. A group's holders are to share the load.

        Readers that fetch at the same moment form a chain, in which each reads from the one before
        it. Publishers follow the offers that are tried first, so that they send little more than
        one copy.
        """
        by_failures = collections.defaultdict(list)
        for holder in self._holders.values():
            by_failures[holder.failures].append(holder)
        for _, holders in sorted(by_failures.items()):
            yield [it for it in holders if isinstance(it, OwnHolder)]
            others = [it for it in holders if not isinstance(it, OwnHolder)]
            offers = [(it, it.record) for it in others if isinstance(it.record, Offer)]
            ahead = [it for it in reversed(offers) if it[0].is_ahead and not it[1].is_complete]
            rest = [it for it in offers if it not in ahead]
            random.Random(self.agent.alias).shuffle(rest)
            ahead.sort(key=lambda it: it[1].share != self.share)
            rest.sort(key=lambda it: (not it[1].is_complete, it[1].share != self.share))
            yield from ([holder] for holder, _ in ahead[:_OFFERS_TRIED])
            for first in range(0, min(len(rest), _OFFERS_TRIED), _OFFERS_AT_ONCE):
                yield [holder for holder, _ in rest[first : first + _OFFERS_AT_ONCE]]
            yield [it for it in others if isinstance(it.record, Part)]
            for first in range(_OFFERS_TRIED, len(rest), _OFFERS_TRIED):
                yield [holder for holder, _ in rest[first : first + _OFFERS_TRIED]]

    @property
    def position(self) -> int:
        """How many readers are ahead of this one in the chain."""
        return sum(it.is_ahead and isinstance(it.record, Offer) for it in self._holders.values())

    def has_offers(self) -> bool:
        return any(
            isinstance(it.record, Offer) and not it.failures for it in self._holders.values()
        )

    def stall_seconds(self, holder: Holder) -> float:
        """An offer's first silence ends soon. Any other ends when the agent gives up the link."""
        return STALL_SECONDS if isinstance(holder.record, Offer) and not holder.failures else 1e9

    def finish(self, holder: Holder, transfer: Transfer) -> Any:
        """Wait for a transfer that touches no caller's memory, and return its result."""
        started = checked = time.monotonic()
        while True:
            try:
                transfer.exception(POLL_SECONDS)
            except TimeoutError:
                self.check_not_stopped()
                if (now := time.monotonic()) > started + self.stall_seconds(holder):
                    raise PeerUnavailable(f"{holder.peer!r} does not answer") from None
                if now > checked + _RELIST_SECONDS:
                    self._check_alive(holder)
                    checked = time.monotonic()
            else:
                return transfer.wait()

    def _check_alive(self, holder: Holder) -> None:
        """The first use of a peer waits for it to start, which a dead holder never will."""
        connection = self.agent.query_connection(holder.peer)
        if connection is None or not connection.is_connected():
            try:
                is_listed = holder.peer in self.agent.list_agents()
            except ControlPlaneError as error:
                _log.debug("taking %r to be alive: %s", holder.peer, error)
            else:
                if not is_listed:
                    raise PeerUnavailable(f"the control plane no longer lists {holder.peer!r}")

    def _add(self, listed: Listed) -> None:
        own = self.channel.offer_prefix if self.share else None
        is_ahead = any(offer.prefix == own for _, offer in listed.offers)
        records: list[tuple[str, Part | Offer]] = [*listed.parts, *listed.offers]
        for peer, record in records:
            is_ahead = is_ahead and record.prefix != own
            if (holder := self._holders.get(record.prefix)) is None:
                if peer != self.agent.alias:
                    holder = Holder(self.agent, peer, record)
                elif (store := self.channel.find_store(record)) is not None:
                    holder = OwnHolder(self.agent, record, store)
                else:
                    continue
                self._holders[record.prefix] = holder
                if isinstance(record, Part):
                    holder.begin()
            holder.record, holder.is_ahead = record, is_ahead

    def _read_manifests(self) -> list[Manifest]:
        """Read them from holders that keep the version available, and that thereby retain it."""
        keeping = {it.prefix for it in keepers(offer for _, offer in self.listed.offers)}
        found: dict[int, Manifest] = {}
        error: MeshError = VersionUnavailable("its holders have withdrawn it")
        for _ in range(2):  # In the second round, silent offers are given their full time.
            for holder in (holder for tier in self.tiers() for holder in tier):
                record = holder.record
                if isinstance(record, Offer) and record.prefix not in keeping:
                    continue
                if isinstance(record, Part) and record.rank in found:
                    continue
                try:
                    manifests = holder.manifests(self.finish)
                except MeshError as failure:
                    self.note_failure(holder, error := failure)
                    continue
                if isinstance(record, Part):
                    found[record.rank] = manifests[0]
                    if len(found) < record.world_size:
                        continue
                    manifests = [found[rank] for rank in range(record.world_size)]
                digests = [digest_of([manifest]) for manifest in manifests]
                if digest_of([self.listed.number, digests]) == self.listed.id:
                    return manifests
        raise VersionUnavailable(str(error)) from error
