"""The cached history: the latest run of each alias, and the events of earlier runs and of links."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import msgspec

from ctrlplane._schema.events import Event
from ctrlplane._server.state import keys
from ctrlplane._server.state.cache import StateCache
from ctrlplane._server.state.keys import AgentKey, StoredRun
from ctrlplane._server.state.tables import set_cell
from ctrlplane._server.store.interface import Entry


class Run(NamedTuple):
    stored: StoredRun
    revision: int


class Log:
    """The keys under one prefix, each of which holds a list of events."""

    def __init__(self) -> None:
        self.scopes: OrderedDict[str, str] = OrderedDict()  # the scope of each key, oldest first
        self.by_scope: dict[str, dict[str, list[Event]]] = {}  # then by key

    def on_key(self, names: list[str], entry: Entry | None, key: str) -> None:
        events = None if entry is None else msgspec.json.decode(entry.value, type=list[Event])
        set_cell(self.by_scope, names[0], key, events)
        if events is None:
            self.scopes.pop(key, None)
        else:
            self.scopes[key] = names[0]


class HistoryTable:
    """`on_change` gets the agent whose run has changed, or None if a log has."""

    def __init__(self, cache: StateCache, on_change: Callable[[AgentKey | None], None]) -> None:
        self.lost: OrderedDict[AgentKey, float] = OrderedDict()  # when each was lost, oldest first
        # Each log has its own bound, so that a storm of link failures pushes out no agent.
        self.past_runs, self.link_failures = Log(), Log()
        self._runs: dict[str, dict[str, Run]] = {}  # by scope, then alias
        self._on_change = on_change
        cache.handlers[keys.RUNS] = self._set_run
        self._follow(cache, keys.PAST_RUNS, self.past_runs)
        self._follow(cache, keys.LINK_FAILURES, self.link_failures)

    def scopes(self) -> Collection[str]:
        return {*self._runs, *self.past_runs.by_scope, *self.link_failures.by_scope}

    def runs(self, scope: str) -> Mapping[str, Run]:
        return self._runs.get(scope, {})

    def run(self, agent: AgentKey) -> Run | None:
        return self.runs(agent.scope).get(agent.alias)

    def events(self, scope: str) -> Iterator[Event]:
        """Return the scope's events in no order. The table may change while they are read."""
        return itertools.chain(
            *(
                itertools.chain.from_iterable(list(log.by_scope.get(scope, {}).values()))
                for log in (self.past_runs, self.link_failures)
            ),
            (event for run in list(self.runs(scope).values()) for event in run.stored.events),
        )

    def _follow(self, cache: StateCache, prefix: str, log: Log) -> None:
        def on_key(names: list[str], entry: Entry | None) -> None:
            log.on_key(names, entry, keys.key_of(prefix, *names))
            self._on_change(None)

        cache.handlers[prefix] = on_key

    def _set_run(self, names: list[str], entry: Entry | None) -> None:
        agent, run = AgentKey(*names), None
        self.lost.pop(agent, None)
        if entry is not None:
            run = Run(msgspec.json.decode(entry.value, type=StoredRun), entry.revision)
            if run.stored.lost is not None:
                self.lost[agent] = run.stored.lost.time
        set_cell(self._runs, agent.scope, agent.alias, run)
        self._on_change(agent)
