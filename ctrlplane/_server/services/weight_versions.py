"""Who serves which version of which weights, and which versions can be read whole."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Collection

import msgspec

from ctrlplane._schema.models import Holder, ServedVersion
from ctrlplane._schema.protocol import FoundVersion, VersionRequest
from ctrlplane._server.services.waiting import wait_for
from ctrlplane._server.state import keys
from ctrlplane._server.state.cache import Fleet
from ctrlplane._server.state.keys import Seat
from ctrlplane._server.state.tables import enrolled, set_cell
from ctrlplane._server.store.interface import Entry

_OFFERS_LISTED = 8  # a reader links to each

_Subject = tuple[str, str]  # a scope and a name


class _Versions:
    """Those of one name that can be read whole."""

    def __init__(self, holders: list[Holder]) -> None:
        self._offerers: defaultdict[int, set[str]] = defaultdict(set)
        ranks: defaultdict[tuple[int, int], set[int]] = defaultdict(set)
        for holder in holders:
            served = holder.served
            if served.rank is not None and served.rank < served.world_size:
                ranks[served.version, served.world_size].add(served.rank)
            elif served.is_whole:
                self._offerers[served.version].add(holder.alias)
        self._published = {version for (version, size), seen in ranks.items() if len(seen) == size}

    def available_to(self, reader: str | None) -> set[int]:
        offered = {version for version, aliases in self._offerers.items() if aliases != {reader}}
        return self._published | offered

    def newest_for(self, request: VersionRequest) -> int | None:
        available = self.available_to(request.reader)
        return max((it for it in available if request.least <= it <= request.most), default=None)

    def supersede(self, request: VersionRequest) -> bool:
        """Offers do not count: after a rollback they are ahead of what is yet to be published."""
        return max(self._published, default=-1) > request.most

    def answer(self, request: VersionRequest) -> bool:
        return self.newest_for(request) is not None or self.supersede(request)


class WeightVersions:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._by_seat: dict[Seat, dict[str, ServedVersion]] = {}
        self._by_subject: dict[_Subject, dict[tuple[str, str], ServedVersion]] = {}  # alias and key
        self._waiters: dict[_Subject, set[tuple[VersionRequest, asyncio.Event]]] = {}
        fleet.handlers[keys.SERVED_VERSIONS] = self._on_key

    def keys_of(self, seat: Seat) -> Collection[str]:
        return self._by_seat.get(seat, {})

    async def find(self, scope: str, request: VersionRequest) -> FoundVersion:
        subject = (scope, request.name)
        if request.wait and not _Versions(self._holders(subject)).answer(request):
            arrived = asyncio.Event()
            with enrolled(self._waiters, subject, (request, arrived)):
                await wait_for(arrived, request.wait)
        versions = _Versions(holders := self._holders(subject))
        version = versions.newest_for(request)
        holders = [each for each in holders if each.served.version == version]
        publishers = [each for each in holders if each.served.rank is not None]
        offers = [it for it in holders if it.served.rank is None and it.alias != request.reader]
        random.shuffle(offers)
        offers.sort(key=lambda each: not each.served.is_whole)
        return FoundVersion(
            version,
            publishers + offers[:_OFFERS_LISTED],
            sorted(versions.available_to(request.reader)),
            versions.supersede(request),
        )

    def _holders(self, subject: _Subject) -> list[Holder]:
        members = self._fleet.members(subject[0])
        return [
            Holder(alias, members[alias].record.run, served)
            for (alias, _), served in self._by_subject.get(subject, {}).items()
            if alias in members
        ]

    def _on_key(self, names: list[str], entry: Entry | None) -> None:
        scope, alias, key = names
        seat = Seat(scope, alias)
        if (old := self._by_seat.get(seat, {}).get(key)) is not None:
            set_cell(self._by_subject, (scope, old.name), (alias, key), None)
        new = None if entry is None else msgspec.json.decode(entry.value, type=ServedVersion)
        set_cell(self._by_seat, seat, key, new)
        if new is None:
            return
        subject = (scope, new.name)
        set_cell(self._by_subject, subject, (alias, key), new)
        if waiters := [it for it in self._waiters.get(subject, ()) if it[0].least <= new.version]:
            versions = _Versions(self._holders(subject))
            for request, arrived in waiters:
                if versions.answer(request):
                    arrived.set()
