"""Wakes the watches and long polls that a change concerns, without visiting any of the others."""

import asyncio
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from ctrlplane._schema.errors import ControlPlaneError, Unreachable
from ctrlplane._schema.limits import MAX_WATCH_BACKLOG
from ctrlplane._schema.models import WatchBatch
from ctrlplane._server.services.waiting import wait_for
from ctrlplane._server.state.cache import Observer, StateCache
from ctrlplane._server.state.job_table import Job
from ctrlplane._server.state.keys import AgentKey
from ctrlplane._server.state.member import Member, lease_lost, replaced
from ctrlplane._server.state.tables import added_to


class Watcher:
    """The changes that one watch has yet to send.

    It remembers which aliases changed and not how, so a slow reader costs only one name for each.
    """

    def __init__(self, cache: StateCache, member: Member, follow: Collection[str]) -> None:
        self.agent_key = member.agent_key
        self.identity = member.identity
        self._dialler, self._follow = member.dialler_name, follow
        self._cache = cache
        self._changed: set[str] = set()
        self._has_new_directives = False
        self._failure: ControlPlaneError | None = None
        self._wakeup = asyncio.Event()

    def snapshot(self, everyone: bool) -> WatchBatch:
        aliases = self._cache.related(self.agent_key).union(self._follow)
        if everyone:
            aliases |= self._cache.members(self.agent_key.scope).keys() - {self.agent_key.alias}
        return self._batch(aliases, snapshot=True, with_directives=True)

    async def next_batch(self, timeout: float) -> WatchBatch | None:
        """Return the next changes, or None after `timeout`. If the watch has ended, raise why."""
        await wait_for(self._wakeup, timeout)
        if self._failure is not None:
            raise self._failure
        self._wakeup.clear()
        changed, self._changed = self._changed, set()
        with_directives, self._has_new_directives = self._has_new_directives, False
        if not (changed or with_directives):
            return None
        return self._batch(changed, snapshot=False, with_directives=with_directives)

    def mark_directives(self) -> None:
        self._has_new_directives = True
        self._wakeup.set()

    def mark(self, alias: str) -> None:
        if self._failure is not None:
            return
        self._changed.add(alias)
        self._wakeup.set()
        if len(self._changed) > MAX_WATCH_BACKLOG:
            self.end(Unreachable(f"the watch fell {MAX_WATCH_BACKLOG} aliases behind; watch again"))

    def end(self, failure: ControlPlaneError) -> None:
        self._failure = self._failure or failure
        self._changed.clear()
        self._wakeup.set()

    def _batch(self, aliases: set[str], *, snapshot: bool, with_directives: bool) -> WatchBatch:
        views = [self._cache.view(self.agent_key, one, self._dialler) for one in sorted(aliases)]
        return WatchBatch(
            snapshot, views, self._cache.directives(self.agent_key) if with_directives else None
        )


@dataclass(eq=False)
class _Search:
    """A long poll that waits for `missing` more agents with the labels in `select`."""

    select: Mapping[str, str]
    missing: int
    done: asyncio.Event = field(default_factory=asyncio.Event)


class WatcherRegistry(Observer):
    """The open watches and long polls of this replica, indexed by what they wait for."""

    def __init__(self, cache: StateCache) -> None:
        self._cache = cache
        self._by_agent: dict[AgentKey, set[Watcher]] = {}
        self._by_scope: dict[str, set[Watcher]] = {}
        self._by_followed: dict[AgentKey, set[Watcher]] = {}
        self._searches: dict[str, set[_Search]] = {}
        self._job_waiters: dict[tuple[str, str], set[asyncio.Event]] = {}
        self.stopping = False
        cache.observers.append(self)

    @contextmanager
    def watch(self, member: Member, everyone: bool, follow: Collection[str]) -> Iterator[Watcher]:
        self._check_running()
        watcher = Watcher(self._cache, member, follow)
        with (
            added_to(self._by_agent, member.agent_key, watcher),
            added_to(self._by_scope if everyone else {}, member.agent_key.scope, watcher),
            ExitStack() as following,
        ):
            for alias in set(follow):
                followed = AgentKey(member.agent_key.scope, alias)
                following.enter_context(added_to(self._by_followed, followed, watcher))
            yield watcher

    def is_watching(self, member: Member) -> bool:
        return any(
            one.identity == member.identity for one in self._by_agent.get(member.agent_key, ())
        )

    async def search(
        self, scope: str, select: Mapping[str, str], at_least: int, wait: float
    ) -> list[str]:
        """Return the matching aliases, as soon as there are `at_least` or after `wait` seconds."""
        aliases = self._cache.matching(scope, select)
        if len(aliases) >= at_least:
            return aliases
        self._check_running()
        search = _Search(select, at_least - len(aliases))
        with added_to(self._searches, scope, search):
            await wait_for(search.done, wait)
        self._check_running()
        return self._cache.matching(scope, select)

    async def await_job(self, scope: str, id: str, wait: float) -> Job | None:
        """Return the job, as soon as it has finished or after `wait` seconds."""
        job = self._cache.jobs.get(scope, id)
        if job is None or job.is_finished or not wait:
            return job
        self._check_running()
        finished = asyncio.Event()
        with added_to(self._job_waiters, (scope, id), finished):
            await wait_for(finished, wait)
        self._check_running()
        return self._cache.jobs.get(scope, id)

    def stop(self) -> None:
        self.stopping = True
        for watchers in self._by_agent.values():
            for watcher in watchers:
                watcher.end(_stopping())
        for searches in self._searches.values():
            for search in searches:
                search.done.set()
        for waiters in self._job_waiters.values():
            for finished in waiters:
                finished.set()

    def agent_changed(self, agent: AgentKey, old: Member | None, new: Member | None) -> None:
        for watcher in self._by_agent.get(agent, ()):
            if new is None:
                watcher.end(lease_lost(agent))
            elif new.identity != watcher.identity:
                watcher.end(replaced(new))
            elif old is None or old.order != new.order:
                watcher.mark_directives()
        for alias in self._cache.related(agent):
            self.view_changed(AgentKey(agent.scope, alias), agent.alias)
        for watcher in self._by_scope.get(agent.scope, ()):
            if watcher.agent_key != agent:
                watcher.mark(agent.alias)
        for watcher in self._by_followed.get(agent, ()):
            watcher.mark(agent.alias)
        for search in self._searches.get(agent.scope, ()):
            search.missing += old is not None and old.matches(search.select)
            search.missing -= new is not None and new.matches(search.select)
            if search.missing <= 0:
                search.done.set()

    def agent_rewound(self, agent: AgentKey) -> None:
        for watcher in self._by_agent.get(agent, ()):
            watcher.end(lease_lost(agent))

    def job_changed(self, old: Job | None, new: Job | None) -> None:
        for job in filter(None, (old, new)):
            if job.stored.claim is not None and job.agent_key is not None:
                for watcher in self._by_agent.get(job.agent_key, ()):
                    watcher.mark_directives()
            if new is None or new.is_finished:
                for finished in self._job_waiters.get((job.scope, job.id), ()):
                    finished.set()

    def view_changed(self, viewer: AgentKey, alias: str) -> None:
        for watcher in self._by_agent.get(viewer, ()):
            watcher.mark(alias)

    def _check_running(self) -> None:
        if self.stopping:
            raise _stopping()


def _stopping() -> Unreachable:
    return Unreachable("the control plane is stopping; try again once it is back")
