"""All that one agent keeps for one name of weights: what it publishes, offers and has seen."""

import logging
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from msgspec import structs

from meshrdma._api.agent import PeerAgent
from meshrdma._base.threads import start_thread
from meshrdma._core import Transfer
from meshrdma._errors import (
    ControlPlaneError,
    MeshError,
    OutOfResources,
    VersionTimeout,
    VersionUnavailable,
)
from meshrdma.weights._catalogue import Catalogue
from meshrdma.weights._directory import Directory, Listed, Offer, Part, Publisher, list_versions
from meshrdma.weights._manifest import Hashes, Integers
from meshrdma.weights._publisher import Publications
from meshrdma.weights._slabs import Slab
from meshrdma.weights._store import Store

IDLE_SECONDS = 60.0  # A copy that is neither offered nor used for this long is freed.
_POLL_SECONDS = 2.0  # Offers do not end a long poll, so they are looked at this often.
_CANCELLABLE_POLL_SECONDS = 0.05
_RETRY_SECONDS = 0.1
_VERSIONS_REMEMBERED = 64

_log = logging.getLogger("meshrdma")


class Cache(NamedTuple):
    """The slab of the last fetch, and which chunks were left where in it."""

    slab: Slab
    catalogue: Catalogue
    hashes: Hashes
    addresses: Integers


class Channel:
    """Any thread may use it."""

    def __init__(self, agent: PeerAgent, name: str) -> None:
        self.agent, self.name = agent, name
        self._directory = Directory(agent, name)
        self.publications = Publications(agent, name, self._directory)
        self.lock = threading.RLock()  # It guards the offer and the cache.
        self.catalogue: Catalogue | None = None
        self.cache: Cache | None = None
        self._offer: tuple[Offer, Store] | None = None
        self._idle: threading.Event | None = None
        self._seen: dict[int, int] = {}  # It has the order of each number that a call has returned.

    # Finding versions

    def versions(self, *, also: Listed) -> list[Listed]:
        """List the versions. `also` gets its offers even if it is no longer available."""
        publishers, offers = self._directory.publishers()[0], self._directory.offers()
        its_offers = [(peer, offer) for peer, offer in offers.items() if offer.id == also.id]
        return [also._replace(parts=[], offers=its_offers), *list_versions(publishers, offers)]

    def find(self, number: int | None, deadline: float, check: Callable[[], None] | None) -> Listed:
        """Wait for that version, or for any. `check` is called often, and raises to give up."""

        def choose(versions: list[Listed]) -> Listed | None:
            found = [it for it in versions if number in (None, it.number)]
            published = [it for it in versions if it.parts]
            if not found and number is not None and published and published[-1].number > number:
                what = f"version {number} of {self.name!r} is no longer kept"
                raise VersionUnavailable(f"{what}; {_listing(versions)}")
            return found[-1] if found else None

        wanted = "any version" if number is None else f"version {number}"
        return self._wait(choose, wanted, deadline, check)

    def latest(self, newer_than: int | None, deadline: float) -> int:
        order = None if newer_than is None else self._seen.get(newer_than)

        def choose(versions: list[Listed]) -> Listed | None:
            nonlocal order
            if not versions or newer_than is None:
                return versions[-1] if versions else None
            if order is None:
                order = next((it.order for it in versions if it.number == newer_than), None)
            newest = versions[-1]
            is_newer = newest.number > newer_than if order is None else newest.order > order
            return newest if is_newer else None

        wanted = "any version" if newer_than is None else f"a version after {newer_than}"
        return self._wait(choose, wanted, deadline, None).number

    def _wait(
        self,
        choose: Callable[[list[Listed]], Listed | None],
        wanted: str,
        deadline: float,
        check: Callable[[], None] | None,
    ) -> Listed:
        """It sits out an outage of the control plane that is no longer than the agent's timeout."""
        tag = outage_ends = None
        most = _POLL_SECONDS if check is None else _CANCELLABLE_POLL_SECONDS
        while True:
            if check is not None:
                check()
            try:
                wait = min(max(deadline - time.monotonic(), 0), most)
                publishers, tag = self._directory.publishers(tag, wait)
                versions, outage_ends = list_versions(publishers, self._directory.offers()), None
            except ControlPlaneError:
                outage_ends = outage_ends or time.monotonic() + self.agent.timeout
                if time.monotonic() >= min(deadline, outage_ends):
                    raise
                time.sleep(_RETRY_SECONDS)
                continue
            if (found := choose(versions)) is not None:
                seen = [*self._seen.items(), (found.number, found.order)]
                self._seen = dict(seen[-_VERSIONS_REMEMBERED:])
                return found
            if time.monotonic() >= deadline:
                hint = _listing(versions) + _incomplete(publishers, versions)
                if not publishers and not versions:
                    hint += self._directory.nearest_names()
                raise VersionTimeout(f"{wanted} of {self.name!r} has not been published; {hint}")

    # The offer

    @property
    def offer_prefix(self) -> str | None:
        return offer[0].prefix if (offer := self._offer) else None

    def find_store(self, record: Part | Offer) -> Store | None:
        if isinstance(record, Part):
            return self.publications.find(record.prefix)
        offer = self._offer
        return offer[1] if offer and offer[0] == record and record.is_complete else None

    def offered(self, id: str) -> Store | None:
        """Return this agent's offer of that version, if it is complete."""
        offer = self._offer
        return offer[1] if offer and offer[0].id == id and offer[0].is_complete else None

    def offer(self, record: Offer, store: Store) -> None:
        """Serve the store in place of any earlier offer."""
        store.serve(self.agent)
        with self.lock:
            earlier, self._offer = self._offer, (record, store)
            self._directory.set_offer(record)
            self.keep(self.cache)  # The earlier offer may have been what kept it.
        if earlier is not None:
            earlier[1].end()

    def complete_offer(self, store: Store, *, is_whole: bool) -> None:
        with self.lock:
            if self._offer is not None and self._offer[1] is store:
                record = structs.replace(self._offer[0], is_complete=True, is_whole=is_whole)
                self._offer, store.record = (record, store), record
                self._directory.set_offer(record)

    def offer_again(self, store: Store, record: Offer) -> Store:
        """Return the store that now serves the memory of an earlier, complete offer."""
        if self.offered(record.id) is not store:
            store = store.twin()
            store.record = structs.replace(record, prefix=store.prefix)
            self.offer(store.record, store)
        return store

    def abandon_offer(self, store: Store) -> None:
        """Withdraw the offer of a fetch that has failed, without hiding that failure."""
        try:
            self.withdraw_offer(only=store, timeout=0)
        except MeshError as error:
            _log.debug("the offer of %r has ended with the agent: %s", self.name, error)

    def withdraw_offer(
        self, *, only: Store | int | None = None, timeout: float | None = None
    ) -> Transfer | None:
        """`only` is a store or a version's number. Readers get `timeout` for tensors in place."""
        with self.lock:
            if (offer := self._offer) is None or only not in (None, offer[1], offer[0].number):
                return None
            self._offer = None
            self._directory.set_offer(None)
            self.keep(self.cache)
        return offer[1].end(timeout if offer[1].is_in_place else None)

    def unpublish(self, number: int | None, timeout: float) -> None:
        is_in_place = (offer := self._offer) is not None and offer[1].is_in_place
        ending = self.withdraw_offer(only=number, timeout=timeout)
        if number is None:
            self.keep(None)
        self.publications.unpublish(number, timeout)
        if ending is not None and is_in_place:
            ending.wait()

    # The cache

    def keep(self, cache: Cache | None) -> None:
        """Keep a fetch's memory for the next, unless that is too long in coming."""
        with self.lock:
            self.cache = cache
            if self._idle is not None:
                self._idle.set()
            if cache is not None:
                self._idle = threading.Event()
                try:
                    start_thread("mesh-weights", self._drop_unused, self._idle)
                except OutOfResources as error:
                    _log.info("keeping no memory for the next fetch of %r: %s", self.name, error)
                    self.cache = None

    def _drop_unused(self, cancelled: threading.Event) -> None:
        if cancelled.wait(IDLE_SECONDS):
            return
        with self.lock:
            regions = self._offer[1].regions[:1] if self._offer else []
            if self.cache and all(it.origin != self.cache.slab.address for _, it in regions):
                self.cache = None

    def close(self) -> None:
        self._offer = None
        self.keep(None)


_channels: dict[PeerAgent, dict[str, Channel]] = {}


def channel_of(agent: PeerAgent, name: str) -> Channel:
    def close() -> None:
        for channel in _channels.pop(agent, {}).values():
            channel.close()

    if agent not in _channels:
        agent.on_shutdown(close)
    channels = _channels.setdefault(agent, {})
    return channels.get(name) or channels.setdefault(name, Channel(agent, name))


def _listing(versions: list[Listed]) -> str:
    numbers = ", ".join(str(it.number) for it in versions[-8:])
    return (
        f"the versions are {numbers}"
        if numbers
        else "check the name, and that every rank publishes"
    )


def _incomplete(publishers: dict[str, Publisher], versions: list[Listed]) -> str:
    whole = {part for version in versions for _, part in version.parts}
    parts = [it for each in publishers.values() for it in each.parts if it not in whole]
    if not parts:
        return ""
    last = max(parts, key=lambda it: it.order)
    ranks = {it.rank for it in parts if it.number == last.number}
    if len(ranks) < last.world_size:
        return f"; version {last.number} has {len(ranks)} of its {last.world_size} ranks"
    return (
        f"; the ranks of version {last.number} belong to different runs or attempts. After a "
        "rollback every rank must call unpublish, and so must ranks that outlive a restarted one"
    )
