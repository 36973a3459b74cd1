"""An indexed copy of the store's `fleet/` keys in memory. Only the store's events change it."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import msgspec

from ctrlplane._schema.models import ConnectionSpec, Directives, PeerView
from ctrlplane._schema.topology import Topology
from ctrlplane._server.state import keys
from ctrlplane._server.state.job_table import Job, JobTable
from ctrlplane._server.state.keys import AgentKey, StoredAgent, StoredJob
from ctrlplane._server.state.member import Member
from ctrlplane._server.state.tables import set_cell
from ctrlplane._server.state.topology_index import TopologyIndex
from ctrlplane._server.store.interface import Entry, Event

_EMPTY_INDEX = TopologyIndex(Topology([]), ())


class Observer:
    """Is told of each change after the cache has applied it. Override the methods that you need."""

    def agent_changed(self, agent: AgentKey, old: Member | None, new: Member | None) -> None: ...

    def agent_rewound(self, agent: AgentKey) -> None:
        """A restore of the store has undone changes to the alias. It precedes `agent_changed`."""

    def view_changed(self, viewer: AgentKey, alias: str) -> None:
        """The declared connection or the topology's link between the two has changed."""

    def topology_changed(self, scope: str, old: TopologyIndex) -> None:
        """The scope has other rules. `view_changed` is not called, and `old` changes no more."""

    def job_changed(self, old: Job | None, new: Job | None) -> None: ...


# A handler gets the names in a key, and the key's entry, which is None if the key was deleted.
Handler = Callable[[list[str], Entry | None], None]


class StateCache:
    """The agents, declared connections, topologies and jobs of all scopes.

    A service that keeps other keys adds a handler for their prefix to `handlers`.
    """

    def __init__(self) -> None:
        self.observers: list[Observer] = []
        self.jobs = JobTable()
        self.serials: dict[AgentKey, int] = {}  # services/serials.py maintains it.
        self.handlers: dict[str, Handler] = {
            keys.AGENTS: self._set_agent,
            keys.SPECS: self._set_spec,
            keys.TOPOLOGIES: self._set_topology,
            keys.JOBS: self._set_job,
        }
        self._members: dict[str, dict[str, Member]] = {}  # by scope, then alias
        self._specs_from: dict[AgentKey, dict[str, ConnectionSpec]] = {}
        self._specs_towards: dict[AgentKey, dict[str, ConnectionSpec]] = {}
        self._indexes: dict[str, TopologyIndex] = {}
        self._has_loaded = False

    def scopes(self) -> list[str]:
        return sorted({*self._members, *self._indexes, *self.jobs.scopes()})

    def topology_index(self, scope: str) -> TopologyIndex:
        return self._indexes.get(scope, _EMPTY_INDEX)

    def member(self, agent: AgentKey) -> Member | None:
        return self.members(agent.scope).get(agent.alias)

    def members(self, scope: str) -> Mapping[str, Member]:
        return self._members.get(scope, {})

    def matching(self, scope: str, select: Mapping[str, str]) -> list[str]:
        return sorted(alias for alias, one in self.members(scope).items() if one.matches(select))

    def declared_peers(self, agent: AgentKey) -> Collection[str]:
        return self._specs_from.get(agent, {})

    def related(self, agent: AgentKey) -> set[str]:
        """Return the aliases that the agent should link to, by topology or either side's spec."""
        neighbours = self.topology_index(agent.scope).neighbours(agent.alias)
        return neighbours.union(self.declared_peers(agent), self._specs_towards.get(agent, ()))

    def spec_towards(self, agent: AgentKey, alias: str) -> ConnectionSpec | None:
        """Return the connection to the agent that `alias` has declared."""
        return self._specs_towards.get(agent, {}).get(alias)

    def view(self, viewer: AgentKey, alias: str, dialler: bytes) -> PeerView:
        """`dialler` names the viewer's run, for which the record has a pair key."""
        member = self.members(viewer.scope).get(alias)
        spec = self.spec_towards(viewer, alias)
        from_topology = self.topology_index(viewer.scope).between(viewer.alias, alias)
        if member is None:
            return PeerView(alias, None, spec, from_topology)
        serial = self.serials.get(member.agent_key, 0)
        return PeerView(alias, member.record_for(dialler), spec, from_topology, serial)

    def directives(self, agent: AgentKey) -> Directives:
        if (member := self.member(agent)) is None:
            return Directives()
        return Directives(member.order, self.jobs.tasks_of(agent, member.record.run))

    def apply(self, events: Sequence[Event]) -> None:
        # Replay the first load in commit order, so that jobs queue oldest first.
        if not self._has_loaded:
            events = sorted(events, key=lambda each: getattr(each, "revision", 0))
        self._has_loaded = True
        for event in events:
            prefix = event.key[: event.key.find("/", len(keys.CACHED)) + 1]
            if (handler := self.handlers.get(prefix)) is not None:
                handler(keys.names_in(event.key, prefix), event if type(event) is Entry else None)

    def _set_agent(self, names: list[str], entry: Entry | None) -> None:
        agent = AgentKey(*names)
        old, new = self.member(agent), None
        if entry is not None:
            assert entry.lease is not None
            stored = msgspec.json.decode(entry.value, type=StoredAgent)
            new = Member(
                *(agent, stored.record, stored.identity, stored.term),
                *(entry.lease, entry.revision, stored.epoch, stored.order),
            )
        set_cell(self._members, agent.scope, agent.alias, new)
        if (index := self._indexes.get(agent.scope)) is not None:
            self._notify_pairs(agent.scope, index.place(agent.alias, new))
        for observer in self.observers:
            if old is not None and new is not None and new.revision < old.revision:
                observer.agent_rewound(agent)
            observer.agent_changed(agent, old, new)

    def _set_spec(self, names: list[str], entry: Entry | None) -> None:
        scope, alias, peer = names
        spec = None if entry is None else msgspec.json.decode(entry.value, type=ConnectionSpec)
        set_cell(self._specs_from, AgentKey(scope, alias), peer, spec)
        set_cell(self._specs_towards, AgentKey(scope, peer), alias, spec)
        self._notify_pairs(scope, [(alias, peer)])

    def _set_topology(self, names: list[str], entry: Entry | None) -> None:
        (scope,) = names
        old, members = self._indexes.pop(scope, _EMPTY_INDEX), self.members(scope)
        if entry is not None:
            topology = msgspec.json.decode(entry.value, type=Topology)
            self._indexes[scope] = TopologyIndex(topology, members.values())
        if old.topology != self.topology_index(scope).topology:
            for observer in self.observers:
                observer.topology_changed(scope, old)

    def _set_job(self, names: list[str], entry: Entry | None) -> None:
        scope, id = names
        old, new = self.jobs.get(scope, id), None
        if entry is not None:
            new = Job(scope, id, msgspec.json.decode(entry.value, type=StoredJob), entry.revision)
        self.jobs.replace(old, new)
        for observer in self.observers:
            observer.job_changed(old, new)

    def _notify_pairs(self, scope: str, pairs: Iterable[tuple[str, str]]) -> None:
        for one, other in pairs:
            for observer in self.observers:
                observer.view_changed(AgentKey(scope, one), other)
                observer.view_changed(AgentKey(scope, other), one)
