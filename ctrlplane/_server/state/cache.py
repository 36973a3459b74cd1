"""An indexed mirror of the store's `fleet/`. Only the store's events change it."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import msgspec

from ctrlplane._schema.models import ConnectionSpec, Directives, PeerView
from ctrlplane._schema.topology import Topology
from ctrlplane._server.state import keys
from ctrlplane._server.state.job_table import Job, JobTable
from ctrlplane._server.state.keys import Seat, StoredAgent, StoredJob
from ctrlplane._server.state.member import Member
from ctrlplane._server.state.tables import set_cell
from ctrlplane._server.state.topology_index import Plan
from ctrlplane._server.store.interface import Entry, Event

_NO_PLAN = Plan(Topology([]), ())


class Observer:
    """Told of each change once the mirror has it. Override what matters."""

    def agent_changed(self, seat: Seat, old: Member | None, new: Member | None) -> None: ...

    def view_changed(self, viewer: Seat, alias: str) -> None:
        """A wish or a plan between the two has changed."""

    def job_changed(self, old: Job | None, new: Job | None) -> None: ...


Handler = Callable[[list[str], Entry | None], None]  # the names in a key; None if it is deleted


class Fleet:
    def __init__(self) -> None:
        self.observers: list[Observer] = []
        self.jobs = JobTable()
        self.handlers: dict[str, Handler] = {
            keys.AGENTS: self._set_agent,
            keys.SPECS: self._set_spec,
            keys.TOPOLOGIES: self._set_topology,
            keys.JOBS: self._set_job,
        }
        self._members: dict[str, dict[str, Member]] = {}  # by scope, then alias
        self._specs_from: dict[Seat, dict[str, ConnectionSpec]] = {}
        self._specs_towards: dict[Seat, dict[str, ConnectionSpec]] = {}
        self._plans: dict[str, Plan] = {}
        self._has_loaded = False

    def scopes(self) -> list[str]:
        return sorted({*self._members, *self._plans, *self.jobs.scopes()})

    def plan(self, scope: str) -> Plan:
        return self._plans.get(scope, _NO_PLAN)

    def holder(self, seat: Seat) -> Member | None:
        return self.members(seat.scope).get(seat.alias)

    def members(self, scope: str) -> Mapping[str, Member]:
        return self._members.get(scope, {})

    def matching(self, scope: str, select: Mapping[str, str]) -> list[str]:
        return sorted(alias for alias, one in self.members(scope).items() if one.matches(select))

    def wished_by(self, seat: Seat) -> Collection[str]:
        return self._specs_from.get(seat, {})

    def related(self, seat: Seat) -> set[str]:
        """The aliases that share a wish with `seat`, in either direction, or a planned link."""
        planned = self.plan(seat.scope).neighbours(seat.alias)
        return planned.union(self.wished_by(seat), self._specs_towards.get(seat, ()))

    def view(self, viewer: Seat, alias: str) -> PeerView:
        member = self.members(viewer.scope).get(alias)
        spec = self._specs_towards.get(viewer, {}).get(alias)
        planned = self.plan(viewer.scope).between(viewer.alias, alias)
        return PeerView(alias, None if member is None else member.record, spec, planned)

    def directives(self, seat: Seat) -> Directives:
        if (member := self.holder(seat)) is None:
            return Directives()
        return Directives(member.order, self.jobs.tasks_of(seat, member.record.run))

    def apply(self, events: Sequence[Event]) -> None:
        if not self._has_loaded:  # so that jobs queue in the order of their submission
            events = sorted(events, key=lambda each: getattr(each, "revision", 0))
        self._has_loaded = True
        for event in events:
            prefix = event.key[: event.key.find("/", len(keys.FLEET)) + 1]
            if (handler := self.handlers.get(prefix)) is not None:
                handler(keys.names_in(event.key, prefix), event if type(event) is Entry else None)

    def _set_agent(self, names: list[str], entry: Entry | None) -> None:
        seat = Seat(*names)
        old, new = self.holder(seat), None
        if entry is not None:
            assert entry.lease is not None
            agent = msgspec.json.decode(entry.value, type=StoredAgent)
            new = Member(
                *(seat, agent.record, agent.identity, agent.term),
                *(entry.lease, entry.revision, agent.epoch, agent.order),
            )
        set_cell(self._members, seat.scope, seat.alias, new)
        if (plan := self._plans.get(seat.scope)) is not None:
            self._announce(seat.scope, plan.place(seat.alias, new))
        for observer in self.observers:
            observer.agent_changed(seat, old, new)

    def _set_spec(self, names: list[str], entry: Entry | None) -> None:
        scope, alias, peer = names
        spec = None if entry is None else msgspec.json.decode(entry.value, type=ConnectionSpec)
        set_cell(self._specs_from, Seat(scope, alias), peer, spec)
        set_cell(self._specs_towards, Seat(scope, peer), alias, spec)
        self._announce(scope, [(alias, peer)])

    def _set_topology(self, names: list[str], entry: Entry | None) -> None:
        (scope,) = names
        old, members = self._plans.pop(scope, _NO_PLAN), self.members(scope)
        if entry is not None:
            topology = msgspec.json.decode(entry.value, type=Topology)
            self._plans[scope] = Plan(topology, members.values())
        new = self.plan(scope)
        if old.topology != new.topology:
            self._announce(scope, {*old.pairs(), *new.pairs()})

    def _set_job(self, names: list[str], entry: Entry | None) -> None:
        scope, id = names
        old, new = self.jobs.get(scope, id), None
        if entry is not None:
            new = Job(scope, id, msgspec.json.decode(entry.value, type=StoredJob), entry.revision)
        self.jobs.replace(old, new)
        for observer in self.observers:
            observer.job_changed(old, new)

    def _announce(self, scope: str, pairs: Iterable[tuple[str, str]]) -> None:
        for one, other in pairs:
            for observer in self.observers:
                observer.view_changed(Seat(scope, one), other)
                observer.view_changed(Seat(scope, other), one)
