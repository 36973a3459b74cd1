"""Tells the watches of a new topology a few at a time, since it may change millions of views."""

import asyncio
from collections import OrderedDict
from collections.abc import Iterator

from ctrlplane._server.services.pacing import paced
from ctrlplane._server.services.watchers import WatcherRegistry
from ctrlplane._server.state.cache import Observer, StateCache
from ctrlplane._server.state.keys import AgentKey
from ctrlplane._server.state.topology_index import TopologyIndex

_VIEWS_PER_TURN = 200  # They take about a millisecond to build. One agent's views stay together.

# Each agent that has yet to hear is listed with the earlier topologies that it may have seen.
_Behind = OrderedDict[AgentKey, list[TopologyIndex]]


class TopologyRollout(Observer):
    def __init__(self, cache: StateCache, watchers: WatcherRegistry) -> None:
        self._cache, self._watchers = cache, watchers
        self._rollouts: dict[str, tuple[_Behind, asyncio.Task[None]]] = {}  # by scope
        cache.observers.append(self)

    def stop(self) -> None:
        for _, task in self._rollouts.values():
            task.cancel()

    def topology_changed(self, scope: str, old: TopologyIndex) -> None:
        if scope not in self._rollouts:
            self._rollouts[scope] = OrderedDict(), asyncio.create_task(self._roll_out(scope))
        behind, _ = self._rollouts[scope]
        for member in self._cache.members(scope).values():
            if self._watchers.is_watching(member):
                behind.setdefault(member.agent_key, []).append(old)

    async def _roll_out(self, scope: str) -> None:
        behind, _ = self._rollouts[scope]
        while behind:  # The topology may change again in the pause that ends `paced`.
            async for _turn in paced(self._mark_in_turns(behind)):
                await asyncio.sleep(0)  # The watches run now, so their time counts for the pace.
        del self._rollouts[scope]

    def _mark_in_turns(self, behind: _Behind) -> Iterator[None]:
        views = 0
        while behind:
            agent, earlier = behind.popitem(last=False)
            indexes = [*earlier, self._cache.topology_index(agent.scope)]
            aliases = set[str]().union(*(index.neighbours(agent.alias) for index in indexes))
            for alias in aliases:
                self._watchers.view_changed(agent, alias)
            if (views := views + 1 + len(aliases)) >= _VIEWS_PER_TURN:
                views = 0
                yield
