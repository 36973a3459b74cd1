"""Lets agents join, publish and leave.

Each edit is decided from the cache, and is committed only if the agent's key has not changed since.
If it has, the edit is decided again. This stays correct when other requests run while the store is
awaited, and when other replicas share the store.
"""

import asyncio
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager

import msgspec

from ctrlplane._schema.errors import AliasTaken, NotFound, Rejected, Unreachable
from ctrlplane._schema.limits import MAX_ANNOUNCEMENTS, MAX_REGIONS, MAX_SPECS
from ctrlplane._schema.models import AgentRecord, Changes, Joined, Order, Region
from ctrlplane._schema.protocol import Caller, JoinRequest
from ctrlplane._schema.spelling import did_you_mean
from ctrlplane._server.services.announcements import Announcements
from ctrlplane._server.services.history import History
from ctrlplane._server.services.reconnect_grace import ReconnectGracePeriods
from ctrlplane._server.services.serials import Serials, serial_write
from ctrlplane._server.services.watchers import Watcher, WatcherRegistry
from ctrlplane._server.state import keys
from ctrlplane._server.state.cache import StateCache
from ctrlplane._server.state.keys import AgentKey, StoredAgent
from ctrlplane._server.state.member import Member, identity_of, lease_lost, replaced
from ctrlplane._server.store.interface import ABSENT, Delete, DeletePrefix, Put, Store, Write

# A new run's join can arrive just before the server notices that the old run's watch has dropped.
_DROP_NOTICE_SECONDS = 0.05


class Registry:
    """The live agents of all scopes. `term` is the length of a new lease, in seconds."""

    def __init__(self, store: Store, term: float) -> None:
        self._store = store
        self._term = term
        self.cache = StateCache()
        self.watchers = WatcherRegistry(self.cache)
        self.announcements = Announcements(self.cache)
        self._serials = Serials(self.cache, self.watchers)
        self.history = History(store, self.cache, term)
        self._grace_periods = ReconnectGracePeriods(store, self.cache, self.watchers, self.history)

    async def start(self) -> None:
        await self._store.subscribe(keys.CACHED, self.cache.apply)

    def stop(self) -> None:
        self.watchers.stop()
        self._grace_periods.stop()

    async def join(self, request: JoinRequest) -> Joined:
        caller, changes = request.caller, request.changes
        _check_total("regions", _added(changes.regions), MAX_REGIONS)
        _check_total("declared connections", _added(changes.specs), MAX_SPECS)
        _check_total("announcements", _added(changes.announcements), MAX_ANNOUNCEMENTS)
        identity = identity_of(caller)
        # A generated alias comes from the run, so a retry gets the same one and a later agent never
        # does.
        agent = AgentKey(caller.scope, caller.alias or f"agent-{identity[:12]}")
        key = keys.record_key(agent)
        record = msgspec.structs.replace(request.record, alias=agent.alias)
        await self._store.sync()
        while True:
            current, order = self.cache.member(agent), None
            if current is not None and current.has_identity(identity):
                _check_epoch(current, caller)
                order = current.order
            elif current and not (request.replace or self._serials.is_ahead(agent, caller)):
                await self._wait_until_gone(current)
                continue
            lease = await self._store.grant(self._term)
            serial = self._serials.next_for(agent, caller)
            value = StoredAgent(record, identity, self._term, caller.epoch, order)
            events = self.history.joining(agent, record, identity, self._term)
            expect = {key: current.revision if current else ABSENT, **events.expect}
            writes = [
                *map(DeletePrefix, _by_prefix(agent, changes)),
                DeletePrefix(keys.prefix_of(keys.HOLDINGS, agent)),
                Put(key, msgspec.json.encode(value), lease),
                *events.writes,
                Delete(keys.key_of(keys.GRACE_PERIODS, *agent)),
                *_writes(agent, changes, lease),
                serial_write(agent, serial, lease),
            ]
            if await self._store.commit(expect, writes):
                break
            if (successor := self.cache.member(agent)) is None or successor.lease != lease:
                await self._store.revoke(lease)
        await self._store.renew(lease)  # A slow commit must not use up the lease's first term.
        if current is not None:
            await self._store.revoke(current.lease)
        _check_epoch(self._member(agent, identity), caller)
        return Joined(agent.alias, self._term, serial)

    async def heartbeat(self, caller: Caller) -> Member:
        while True:
            member = await self.identify(caller)
            self._grace_periods.note_alive(member)
            renewed = await self._store.renew(member.lease)  # This works on a full store too.
            await self._grace_periods.end(member)
            if self.cache.member(member.agent_key) is not member:
                continue
            if not renewed:
                raise lease_lost(member.agent_key)
            return member

    async def update(self, caller: Caller, changes: Changes) -> None:
        while True:
            member = await self.identify(caller)
            await self._reserve_regions(member, changes.regions)
            _check_epoch(member, caller)  # No wait lies between this and the commit.
            _check_limit(
                "declared connections",
                self.cache.declared_peers(member.agent_key),
                changes.specs,
                MAX_SPECS,
            )
            topics = self.announcements.topics_of(member.agent_key)
            _check_limit("announcements", topics, changes.announcements, MAX_ANNOUNCEMENTS)
            expect = {keys.record_key(member.agent_key): member.revision}
            if self._serials.is_ahead(member.agent_key, caller):
                continue  # The store was restored while the regions were counted.
            serial = self._serials.next_for(member.agent_key, caller)
            writes = _writes(member.agent_key, changes, member.lease)
            writes.append(serial_write(member.agent_key, serial, member.lease))
            if await self._store.commit(expect, writes):
                return
            if self.cache.member(member.agent_key) is member:
                raise lease_lost(member.agent_key)

    async def find(self, caller: Caller) -> Member | None:
        """Return the caller's member, or None if the caller no longer has its alias."""
        await self._store.sync()
        current = self.cache.member(AgentKey(caller.scope, caller.alias))
        return current if current and current.has_identity(identity_of(caller)) else None

    async def identify(self, caller: Caller) -> Member:
        """Return the caller's member, or raise LeaseLost or Replaced.

        Unlike `find`, this syncs with the store only if the cache does not know the caller.
        """
        agent, identity = AgentKey(caller.scope, caller.alias), identity_of(caller)
        current, is_ahead = self.cache.member(agent), self._serials.is_ahead
        if current is None or not current.has_identity(identity) or is_ahead(agent, caller):
            await self._store.sync()
            if is_ahead(agent, caller):
                raise lease_lost(agent)
        return self._member(agent, identity)

    async def record_for(self, caller: Caller, alias: str) -> AgentRecord | None:
        """Return an alias's record with the caller's pair key, if the caller has its own alias."""
        await self._store.sync()
        dialler = (await self.identify(caller)).dialler_name
        member = self.cache.member(AgentKey(caller.scope, alias))
        return None if member is None else member.record_for(dialler)

    async def leave(self, member: Member) -> None:
        key, current = keys.record_key(member.agent_key), self.cache.member(member.agent_key)
        seen_by_peers = [  # These go with the record, and the rest goes with the lease.
            DeletePrefix(keys.prefix_of(kind, member.agent_key))
            for kind in (keys.SPECS, keys.ANNOUNCEMENTS)
        ]
        try:
            while current is not None and current.has_identity(member.identity):
                member, events = current, self.history.leaving(current)
                expect = {key: member.revision, **events.expect}
                await self._store.commit(expect, [Delete(key), *seen_by_peers, *events.writes])
                current = self.cache.member(member.agent_key)
        finally:
            # The agent may stop waiting, and a full etcd refuses the event but still ends a lease.
            await self._store.revoke(member.lease)

    async def order(self, agent: AgentKey, order: Order) -> None:
        await self._store.sync()
        while (member := self.cache.member(agent)) is not None:
            if member.order in (order, "stop"):
                return
            key = keys.record_key(agent)
            value = StoredAgent(member.record, member.identity, member.term, member.epoch, order)
            write = Put(key, msgspec.json.encode(value), member.lease)
            if await self._store.commit({key: member.revision}, [write]):
                return
            if self.cache.member(agent) is member:
                break  # The agent's lease has just ended.
        if self.history.table.run(agent) is not None:
            raise NotFound(f"there is no agent {agent}; it is lost, see `ctrlplane events`")
        hint = did_you_mean(agent.alias, self.cache.members(agent.scope))
        raise NotFound(f"there is no agent {agent}{hint or '; list them with `ctrlplane agents`'}")

    @asynccontextmanager
    async def watch(
        self, caller: Caller, everyone: bool, follow: Collection[str] = ()
    ) -> AsyncIterator[tuple[Watcher, float]]:
        """Yield a watcher and the term of the agent's lease.

        When the agent's last watch ends, its reconnect grace period begins.
        """
        self._grace_periods.note_alive(await self.identify(caller))
        # Otherwise the agent could be given commands that it has already finished.
        await self._store.sync()
        member = await self.heartbeat(caller)
        try:
            with self.watchers.watch(member, everyone, follow) as watcher:
                yield watcher, member.term
        finally:
            current = self.cache.member(member.agent_key)
            if (
                current is not None
                and current.has_identity(member.identity)
                and not self.watchers.is_watching(current)
                and not self.watchers.stopping
            ):
                self._grace_periods.begin(current)

    async def regions(self, agent: AgentKey) -> dict[str, Region]:
        entries = await self._store.scan(keys.prefix_of(keys.REGIONS, agent))
        regions = [msgspec.json.decode(entry.value, type=Region) for entry in entries]
        return {region.name: region for region in regions}

    def _member(self, agent: AgentKey, identity: str) -> Member:
        current = self.cache.member(agent)
        if current is None:
            raise lease_lost(agent)
        if not current.has_identity(identity):
            raise replaced(current)
        return current

    async def _wait_until_gone(self, current: Member) -> None:
        """Return once the alias's current member has gone, or raise AliasTaken if it is alive."""
        if not await self._grace_periods.wait_for_outcome(current):
            await asyncio.sleep(_DROP_NOTICE_SECONDS)
            await self._store.sync()
            await self._grace_periods.wait_for_outcome(current)
        if self.cache.member(current.agent_key) is current:
            raise AliasTaken(
                f"the alias {current.agent_key} is held by a live agent on "
                f"{current.record.host.name!r}; choose another, "
                "or pass replace=True to take it over"
            )

    async def _reserve_regions(self, member: Member, edits: Mapping[str, Region | None]) -> None:
        # Counting visits every region, so it is done only when an upper bound reaches the limit.
        if not (added := _added(edits)):
            return
        if member.regions_at_most is not None and member.regions_at_most + added <= MAX_REGIONS:
            member.regions_at_most += added
            return
        prefix = keys.prefix_of(keys.REGIONS, member.agent_key)
        present = await self._store.count(prefix)
        total = present + added
        if total > MAX_REGIONS:
            for name in edits:
                total -= await self._store.get(prefix + keys.escape(name)) is not None
            _check_total("regions", total, MAX_REGIONS)
        member.regions_at_most = max(present, total)


def _check_epoch(member: Member, caller: Caller) -> None:
    if caller.epoch < member.epoch:
        raise Unreachable("the request was delayed and a later one overtook it; send it again")
    member.epoch = caller.epoch


def _check_limit(
    what: str, present: Collection[str], edits: Mapping[str, object], limit: int
) -> None:
    _check_total(what, len(present) + _added(edits) - sum(key in present for key in edits), limit)


def _check_total(what: str, total: int, limit: int) -> None:
    if total > limit:
        raise Rejected(f"the agent would have {total} {what}; the limit is {limit}; remove some")


def _added(edits: Mapping[str, object]) -> int:
    return sum(value is not None for value in edits.values())


def _by_prefix(agent: AgentKey, changes: Changes) -> dict[str, Mapping[str, object]]:
    """Return each kind of edit under the prefix of the agent's keys of that kind."""
    return {
        keys.prefix_of(keys.REGIONS, agent): changes.regions,
        keys.prefix_of(keys.SPECS, agent): changes.specs,
        keys.prefix_of(keys.ANNOUNCEMENTS, agent): changes.announcements,
    }


def _writes(agent: AgentKey, changes: Changes, lease: int) -> list[Write]:
    return [
        Delete(prefix + keys.escape(name))
        if value is None
        else Put(prefix + keys.escape(name), msgspec.json.encode(value), lease)
        for prefix, edits in _by_prefix(agent, changes).items()
        for name, value in edits.items()
    ]
