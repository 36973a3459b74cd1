"""Tracks which agents serve each version of some weights, and which versions are complete.

A version can be read whole if every rank has published its part, or if one agent offers all of it.
An offer is a version that an agent pulled with `offer=True` and now serves to others.
"""

import asyncio
import random
from collections import defaultdict
from collections.abc import Collection

import msgspec

from ctrlplane._schema.models import Holder, ServedVersion
from ctrlplane._schema.protocol import FoundVersion, VersionRequest
from ctrlplane._server.services.waiting import wait_for
from ctrlplane._server.state import keys
from ctrlplane._server.state.cache import StateCache
from ctrlplane._server.state.keys import AgentKey
from ctrlplane._server.state.tables import added_to, set_cell
from ctrlplane._server.store.interface import Entry

_OFFERS_LISTED = 8  # A reader connects to every offer that is listed.

_WeightsKey = tuple[str, str]  # a scope and the name of the weights


class _Versions:
    """The versions of one set of weights that can be read whole."""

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

    def has_newer(self, request: VersionRequest) -> bool:
        """Return whether a version above the requested range has been published.

        Offers do not count, because after a rollback they are newer than the versions that are yet
        to be published.
        """
        return max(self._published, default=-1) > request.most

    def can_answer(self, request: VersionRequest) -> bool:
        return self.newest_for(request) is not None or self.has_newer(request)


class WeightVersions:
    """An index of the served versions in the store, and the long polls that wait for one."""

    def __init__(self, cache: StateCache) -> None:
        self._cache = cache
        self._by_agent: dict[AgentKey, dict[str, ServedVersion]] = {}
        # The inner key is an alias and the key that this agent chose.
        self._by_weights: dict[_WeightsKey, dict[tuple[str, str], ServedVersion]] = {}
        self._waiters: dict[_WeightsKey, set[tuple[VersionRequest, asyncio.Event]]] = {}
        cache.handlers[keys.SERVED_VERSIONS] = self._on_key

    def keys_of(self, agent: AgentKey) -> Collection[str]:
        return self._by_agent.get(agent, {})

    async def find(self, request: VersionRequest) -> FoundVersion:
        weights = (request.scope, request.name)
        if request.wait and not _Versions(self._holders(weights)).can_answer(request):
            arrived = asyncio.Event()
            with added_to(self._waiters, weights, (request, arrived)):
                await wait_for(arrived, request.wait)
        versions = _Versions(holders := self._holders(weights))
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
            versions.has_newer(request),
        )

    def _holders(self, weights: _WeightsKey) -> list[Holder]:
        members = self._cache.members(weights[0])
        return [
            Holder(alias, members[alias].record.run, served)
            for (alias, _), served in self._by_weights.get(weights, {}).items()
            if alias in members
        ]

    def _on_key(self, names: list[str], entry: Entry | None) -> None:
        scope, alias, key = names
        agent = AgentKey(scope, alias)
        if (old := self._by_agent.get(agent, {}).get(key)) is not None:
            set_cell(self._by_weights, (scope, old.name), (alias, key), None)
        new = None if entry is None else msgspec.json.decode(entry.value, type=ServedVersion)
        set_cell(self._by_agent, agent, key, new)
        if new is None:
            return
        weights = (scope, new.name)
        set_cell(self._by_weights, weights, (alias, key), new)
        if waiters := [it for it in self._waiters.get(weights, ()) if it[0].least <= new.version]:
            versions = _Versions(self._holders(weights))
            for request, arrived in waiters:
                if versions.can_answer(request):
                    arrived.set()
