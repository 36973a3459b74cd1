"""Joining, publishing and leaving.

An edit is decided on the mirror and committed only if the agent's key has not changed since, so
it stays correct with a store that suspends or that other servers share.
"""

import asyncio
import difflib
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager

import msgspec

from ctrlplane._schema.errors import AliasTaken, NotFound, Unreachable
from ctrlplane._schema.limits import MAX_REGIONS, MAX_SERVED_VERSIONS, MAX_SPECS
from ctrlplane._schema.models import Changes, Joined, Order, Region
from ctrlplane._schema.protocol import Caller, JoinRequest
from ctrlplane._server.services.reconnect_grace import Graces
from ctrlplane._server.services.validation import check_changes, check_join, check_total
from ctrlplane._server.services.watchers import Audience, Watcher
from ctrlplane._server.services.weight_versions import WeightVersions
from ctrlplane._server.state import keys
from ctrlplane._server.state.cache import Fleet
from ctrlplane._server.state.keys import Seat, StoredAgent
from ctrlplane._server.state.member import Member, identity_of, lease_lost, replaced
from ctrlplane._server.store.interface import ABSENT, Delete, DeletePrefix, Put, Store, Write

# A successor's join can overtake the news that the holder's watch has dropped.
_DROP_NOTICE_SECONDS = 0.05


class Registry:
    def __init__(self, store: Store, term: float) -> None:
        self._store = store
        self._term = term
        self.fleet = Fleet()
        self.audience = Audience(self.fleet)
        self.served_versions = WeightVersions(self.fleet)
        self._graces = Graces(store, self.fleet, self.audience)

    async def start(self) -> None:
        await self._store.subscribe(keys.FLEET, self.fleet.apply)

    def stop(self) -> None:
        self.audience.stop()
        self._graces.stop()

    async def join(self, request: JoinRequest) -> Joined:
        check_join(request)
        caller, changes = request.caller, request.changes
        check_total("regions", _added(changes.regions), MAX_REGIONS)
        check_total("wishes", _added(changes.specs), MAX_SPECS)
        check_total("holdings", _added(changes.served_versions), MAX_SERVED_VERSIONS)
        identity = identity_of(caller)
        # Derived from the run, so a retry gets the same name and a later agent never does.
        seat = Seat(caller.scope, caller.alias or f"agent-{identity[:12]}")
        key = keys.agent_key(seat)
        record = msgspec.structs.replace(request.record, alias=seat.alias)
        await self._store.sync()
        while True:
            holder, order = self.fleet.holder(seat), None
            if holder is not None and holder.has_identity(identity):
                _admit_epoch(holder, caller)
                order = holder.order
            elif holder is not None and not request.replace:
                await self._outlive(holder)
                continue
            lease = await self._store.grant(self._term)
            value = StoredAgent(record, identity, self._term, caller.epoch, order)
            writes = [
                DeletePrefix(keys.regions_prefix(seat)),
                DeletePrefix(keys.specs_prefix(seat)),
                DeletePrefix(keys.served_versions_prefix(seat)),
                Put(key, msgspec.json.encode(value), lease),
                Delete(keys.key_of(keys.GRACES, *seat)),
                *_writes(seat, changes, lease),
            ]
            if await self._store.commit({key: holder.revision if holder else ABSENT}, writes):
                break
            if (successor := self.fleet.holder(seat)) is None or successor.lease != lease:
                await self._store.revoke(lease)
        await self._store.renew(lease)  # a large commit must not eat into the first term
        if holder is not None:
            await self._store.revoke(holder.lease)
        _admit_epoch(self._member(seat, identity), caller)
        return Joined(seat.alias, self._term)

    async def heartbeat(self, caller: Caller) -> Member:
        while True:
            member = await self.identify(caller)
            await self._graces.end(member)
            renewed = await self._store.renew(member.lease)
            if self.fleet.holder(member.seat) is not member:
                continue
            if not renewed:
                raise lease_lost(member.seat)
            return member

    async def update(self, caller: Caller, changes: Changes) -> None:
        check_changes(changes)
        while True:
            member = await self.identify(caller)
            _admit_epoch(member, caller)
            _check_room("wishes", self.fleet.wished_by(member.seat), changes.specs, MAX_SPECS)
            held = self.served_versions.keys_of(member.seat)
            _check_room("holdings", held, changes.served_versions, MAX_SERVED_VERSIONS)
            await self._reserve_regions(member, changes.regions)
            expect = {keys.agent_key(member.seat): member.revision}
            if await self._store.commit(expect, _writes(member.seat, changes, member.lease)):
                return
            if self.fleet.holder(member.seat) is member:
                raise lease_lost(member.seat)

    async def find(self, caller: Caller) -> Member | None:
        """The caller, if it holds its alias."""
        await self._store.sync()
        holder = self.fleet.holder(Seat(caller.scope, caller.alias))
        return holder if holder and holder.has_identity(identity_of(caller)) else None

    async def identify(self, caller: Caller) -> Member:
        """As `find`, but it raises why not, and asks the store only before it does."""
        seat, identity = Seat(caller.scope, caller.alias), identity_of(caller)
        if (holder := self.fleet.holder(seat)) is None or not holder.has_identity(identity):
            await self._store.sync()
        return self._member(seat, identity)

    async def leave(self, member: Member) -> None:
        await self._store.revoke(member.lease)

    async def order(self, seat: Seat, order: Order) -> None:
        await self._store.sync()
        while (member := self.fleet.holder(seat)) is not None:
            if member.order in (order, "stop"):
                return
            key = keys.agent_key(seat)
            value = StoredAgent(member.record, member.identity, member.term, member.epoch, order)
            write = Put(key, msgspec.json.encode(value), member.lease)
            if await self._store.commit({key: member.revision}, [write]):
                return
            if self.fleet.holder(seat) is member:
                break  # its lease has just ended
        close = difflib.get_close_matches(seat.alias, self.fleet.members(seat.scope), 1)
        hint = f"did you mean {close[0]!r}?" if close else "list them with `ctrlplane agents`"
        raise NotFound(f"there is no agent {seat}; {hint}")

    @asynccontextmanager
    async def watch(self, caller: Caller, everyone: bool) -> AsyncIterator[tuple[Watcher, float]]:
        """Gives the watcher and the term of its agent's lease."""
        await self._store.sync()  # or it could be given duties that it has already done
        member = await self.heartbeat(caller)
        try:
            with self.audience.watch(member, everyone) as watcher:
                yield watcher, member.term
        finally:
            holder = self.fleet.holder(member.seat)
            if (
                holder is not None
                and holder.has_identity(member.identity)
                and not self.audience.is_watching(holder)
                and not self.audience.stopping
            ):
                self._graces.begin(holder)

    async def regions(self, seat: Seat) -> dict[str, Region]:
        entries = await self._store.scan(keys.regions_prefix(seat))
        regions = [msgspec.json.decode(entry.value, type=Region) for entry in entries]
        return {region.name: region for region in regions}

    def _member(self, seat: Seat, identity: str) -> Member:
        holder = self.fleet.holder(seat)
        if holder is None:
            raise lease_lost(seat)
        if not holder.has_identity(identity):
            raise replaced(holder)
        return holder

    async def _outlive(self, holder: Member) -> None:
        """Return once `holder` has gone; raise if it is alive."""
        if not await self._graces.wait_out(holder):
            await asyncio.sleep(_DROP_NOTICE_SECONDS)
            await self._store.sync()
            await self._graces.wait_out(holder)
        if self.fleet.holder(holder.seat) is holder:
            raise AliasTaken(
                f"the alias {holder.seat} is held by a live agent on {holder.record.host.name!r}; "
                "choose another, or pass replace=True to take it over"
            )

    async def _reserve_regions(self, member: Member, edits: Mapping[str, Region | None]) -> None:
        # Counting walks every region, so it is done only when a running bound reaches the limit.
        if not (added := _added(edits)):
            return
        if member.regions_at_most is not None and member.regions_at_most + added <= MAX_REGIONS:
            member.regions_at_most += added
            return
        prefix = keys.regions_prefix(member.seat)
        present = await self._store.count(prefix)
        total = present + added
        if total > MAX_REGIONS:
            for name in edits:
                total -= await self._store.get(prefix + keys.escape(name)) is not None
            check_total("regions", total, MAX_REGIONS)
        member.regions_at_most = max(present, total)


def _admit_epoch(member: Member, caller: Caller) -> None:
    if caller.epoch < member.epoch:
        raise Unreachable("the request was delayed and a later one overtook it; send it again")
    member.epoch = caller.epoch


def _check_room(
    what: str, present: Collection[str], edits: Mapping[str, object], limit: int
) -> None:
    check_total(what, len(present) + _added(edits) - sum(key in present for key in edits), limit)


def _added(edits: Mapping[str, object]) -> int:
    return sum(value is not None for value in edits.values())


def _writes(seat: Seat, changes: Changes, lease: int) -> list[Write]:
    groups: list[tuple[str, Mapping[str, object]]] = [
        (keys.regions_prefix(seat), changes.regions),
        (keys.specs_prefix(seat), changes.specs),
        (keys.served_versions_prefix(seat), changes.served_versions),
    ]
    return [
        Delete(prefix + keys.escape(name))
        if value is None
        else Put(prefix + keys.escape(name), msgspec.json.encode(value), lease)
        for prefix, edits in groups
        for name, value in edits.items()
    ]
