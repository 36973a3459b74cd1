"""Frees a killed agent's alias without waiting for its lease to run out.

A dropped watch is the first sign that an agent's process has died. The agent then has a reconnect
grace period in which to watch again or send a heartbeat. The period is a key in the store, because
the agent may have moved to another replica. Any replica that sees the agent alive deletes that key.
If none does so in time, the first replica whose timer fires removes the agent.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from ctrlplane._server.services.history import History
from ctrlplane._server.services.watchers import WatcherRegistry
from ctrlplane._server.state import keys
from ctrlplane._server.state.cache import StateCache
from ctrlplane._server.state.keys import AgentKey
from ctrlplane._server.state.member import Member
from ctrlplane._server.store.interface import Delete, Entry, Put, Store, StoreError
from ctrlplane._server.store.lease_timer import LeaseTimer

RECONNECT_SECONDS = 1.0
_STARTS_PER_TURN = 4  # of the event loop, so that a mass loss leaves time for requests

_log = logging.getLogger("ctrlplane")


class _Period(NamedTuple):
    revision: int
    timer: LeaseTimer
    ended: asyncio.Event


class ReconnectGracePeriods:
    """Starts and ends grace periods, and runs a timer for each one that is in the store."""

    def __init__(
        self, store: Store, cache: StateCache, watchers: WatcherRegistry, history: History
    ) -> None:
        self._store, self._cache, self._watchers = store, cache, watchers
        self._history, self._gate = history, asyncio.Semaphore(_STARTS_PER_TURN)
        self._unwritten: dict[AgentKey, Member] = {}  # periods that wait at the gate
        self._writing: dict[AgentKey, asyncio.Task[None]] = {}  # those on their way to the store
        self._running: dict[AgentKey, _Period] = {}
        self._answered: set[AgentKey] = set()  # running periods in which the agent has spoken
        self._tasks: set[asyncio.Task[None]] = set()
        cache.handlers[keys.GRACE_PERIODS] = self._on_key

    def begin(self, member: Member) -> None:
        if (agent := member.agent_key) not in self._running:
            self._unwritten[agent] = member
            self._spawn(agent, partial(self._write, agent))

    def note_alive(self, member: Member) -> None:
        """Keep this replica from removing the member, however long the store takes over `end`."""
        if member.agent_key in self._running:
            self._answered.add(member.agent_key)

    async def end(self, member: Member) -> None:
        self._unwritten.pop(member.agent_key, None)
        await self._write(member.agent_key)
        self.note_alive(member)
        if member.agent_key in self._running:
            await self._store.commit({}, [Delete(_key(member.agent_key))])

    async def wait_for_outcome(self, member: Member) -> bool:
        """Wait until the member has been removed or has reconnected, and return True.

        Return False at once if it is not in a grace period.
        """
        await self._write(member.agent_key)
        if (period := self._running.get(member.agent_key)) is None:
            return False
        return await period.ended.wait()

    def stop(self) -> None:
        for agent in list(self._running):
            self._forget(agent)
        for task in self._tasks:
            task.cancel()

    def _on_key(self, names: list[str], entry: Entry | None) -> None:
        agent = AgentKey(*names)
        self._forget(agent)
        if entry is None or self._watchers.stopping:
            return
        timer = LeaseTimer(
            RECONNECT_SECONDS,
            partial(self._spawn, agent, partial(self._drop, agent, entry.revision)),
        )
        self._running[agent] = _Period(entry.revision, timer, asyncio.Event())
        if (member := self._cache.member(agent)) and self._watchers.is_watching(member):
            self._spawn(agent, partial(self.end, member))

    def _forget(self, agent: AgentKey) -> None:
        self._answered.discard(agent)
        if (period := self._running.pop(agent, None)) is not None:
            period.timer.cancel()
            period.ended.set()

    async def _write(self, agent: AgentKey) -> None:
        """Return once a period that has begun is in the store, whoever writes it."""
        if (member := self._unwritten.pop(agent, None)) is not None:
            self._writing[agent] = self._start(agent, partial(self._commit, member))
        if (task := self._writing.get(agent)) is not None:
            await asyncio.wait([task])

    async def _commit(self, member: Member) -> None:
        agent = member.agent_key
        try:
            expect = {keys.record_key(agent): member.revision}
            await self._store.commit(expect, [Put(_key(agent), b"", member.lease)])
        finally:
            if self._writing.get(agent) is asyncio.current_task():
                del self._writing[agent]

    async def _drop(self, agent: AgentKey, revision: int) -> None:
        """Remove an agent whose grace period has run out, unless this replica has heard from it."""
        if (period := self._running.get(agent)) is None or period.revision != revision:
            return
        try:
            if (member := self._cache.member(agent)) is None:
                return
            if agent in self._answered or self._watchers.is_watching(member):
                await self.end(member)
                return
            key, events = keys.record_key(agent), self._history.dropping(member)
            expect = {key: member.revision, _key(agent): period.revision, **events.expect}
            if await self._store.commit(expect, [Delete(key), *events.writes]):
                await self._store.revoke(member.lease)
        finally:
            period.ended.set()

    def _spawn(self, agent: AgentKey, work: Callable[[], Awaitable[object]]) -> None:
        async def run() -> None:
            async with self._gate:
                await asyncio.sleep(0)
            await work()

        self._start(agent, run)

    def _start(self, agent: AgentKey, work: Callable[[], Awaitable[object]]) -> asyncio.Task[None]:
        async def run() -> None:
            try:
                await work()
            except StoreError as error:
                _log.error("the lease of %s must run out by itself: %s", agent, error)

        task = asyncio.create_task(run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _key(agent: AgentKey) -> str:
    return keys.key_of(keys.GRACE_PERIODS, *agent)
