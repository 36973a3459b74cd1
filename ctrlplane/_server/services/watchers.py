"""Tells watchers and long polls of the changes that concern them, and visits nobody else."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from ctrlplane._schema.errors import ControlPlaneError, Unreachable
from ctrlplane._schema.limits import MAX_WATCH_BACKLOG
from ctrlplane._schema.models import WatchBatch
from ctrlplane._server.services.waiting import wait_for
from ctrlplane._server.state.cache import Fleet, Observer
from ctrlplane._server.state.job_table import Job
from ctrlplane._server.state.keys import Seat
from ctrlplane._server.state.member import Member, lease_lost, replaced
from ctrlplane._server.state.tables import enrolled


class Watcher:
    """Remembers which aliases changed and not how, so a slow reader costs one name for each."""

    def __init__(self, fleet: Fleet, member: Member) -> None:
        self.seat = member.seat
        self.identity = member.identity
        self._fleet = fleet
        self._changed: set[str] = set()
        self._has_new_directives = False
        self._failure: ControlPlaneError | None = None
        self._news = asyncio.Event()

    def snapshot(self, everyone: bool) -> WatchBatch:
        aliases = self._fleet.related(self.seat)
        if everyone:
            aliases |= self._fleet.members(self.seat.scope).keys() - {self.seat.alias}
        return self._batch(aliases, snapshot=True, with_directives=True)

    async def next_batch(self, timeout: float) -> WatchBatch | None:
        """None if nothing changed in time. Raises the reason once the watch has ended."""
        await wait_for(self._news, timeout)
        if self._failure is not None:
            raise self._failure
        self._news.clear()
        changed, self._changed = self._changed, set()
        with_directives, self._has_new_directives = self._has_new_directives, False
        if not (changed or with_directives):
            return None
        return self._batch(changed, snapshot=False, with_directives=with_directives)

    def mark_directives(self) -> None:
        self._has_new_directives = True
        self._news.set()

    def mark(self, alias: str) -> None:
        if self._failure is not None:
            return
        self._changed.add(alias)
        self._news.set()
        if len(self._changed) > MAX_WATCH_BACKLOG:
            self.end(Unreachable(f"the watch fell {MAX_WATCH_BACKLOG} aliases behind; watch again"))

    def end(self, failure: ControlPlaneError) -> None:
        self._failure = self._failure or failure
        self._changed.clear()
        self._news.set()

    def _batch(self, aliases: set[str], *, snapshot: bool, with_directives: bool) -> WatchBatch:
        views = [self._fleet.view(self.seat, one) for one in sorted(aliases)]
        return WatchBatch(
            snapshot, views, self._fleet.directives(self.seat) if with_directives else None
        )


class _Search:
    def __init__(self, select: Mapping[str, str], missing: int) -> None:
        self.select = select
        self.missing = missing
        self.done = asyncio.Event()


class Audience(Observer):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._watchers: dict[Seat, set[Watcher]] = {}
        self._scope_watchers: dict[str, set[Watcher]] = {}
        self._searches: dict[str, set[_Search]] = {}
        self._job_waiters: dict[tuple[str, str], set[asyncio.Event]] = {}
        self.stopping = False
        fleet.observers.append(self)

    @contextmanager
    def watch(self, member: Member, everyone: bool) -> Iterator[Watcher]:
        self._check_running()
        watcher = Watcher(self._fleet, member)
        with (
            enrolled(self._watchers, member.seat, watcher),
            enrolled(self._scope_watchers if everyone else {}, member.seat.scope, watcher),
        ):
            yield watcher

    def is_watching(self, member: Member) -> bool:
        return any(one.identity == member.identity for one in self._watchers.get(member.seat, ()))

    async def search(
        self, scope: str, select: Mapping[str, str], at_least: int, wait: float
    ) -> list[str]:
        """The matching aliases, as soon as there are `at_least` or after `wait` seconds."""
        aliases = self._fleet.matching(scope, select)
        if len(aliases) >= at_least:
            return aliases
        self._check_running()
        search = _Search(select, at_least - len(aliases))
        with enrolled(self._searches, scope, search):
            await wait_for(search.done, wait)
        self._check_running()
        return self._fleet.matching(scope, select)

    async def await_job(self, scope: str, id: str, wait: float) -> Job | None:
        """The job, as soon as it has finished or after `wait` seconds."""
        job = self._fleet.jobs.get(scope, id)
        if job is None or job.is_finished or not wait:
            return job
        self._check_running()
        finished = asyncio.Event()
        with enrolled(self._job_waiters, (scope, id), finished):
            await wait_for(finished, wait)
        self._check_running()
        return self._fleet.jobs.get(scope, id)

    def stop(self) -> None:
        self.stopping = True
        for watchers in self._watchers.values():
            for watcher in watchers:
                watcher.end(_stopping())
        for searches in self._searches.values():
            for search in searches:
                search.done.set()
        for waiters in self._job_waiters.values():
            for finished in waiters:
                finished.set()

    def agent_changed(self, seat: Seat, old: Member | None, new: Member | None) -> None:
        for watcher in self._watchers.get(seat, ()):
            if new is None:
                watcher.end(lease_lost(seat))
            elif new.identity != watcher.identity:
                watcher.end(replaced(new))
            elif old is None or old.order != new.order:
                watcher.mark_directives()
        for alias in self._fleet.related(seat):
            self.view_changed(Seat(seat.scope, alias), seat.alias)
        for watcher in self._scope_watchers.get(seat.scope, ()):
            if watcher.seat != seat:
                watcher.mark(seat.alias)
        for search in self._searches.get(seat.scope, ()):
            search.missing += old is not None and old.matches(search.select)
            search.missing -= new is not None and new.matches(search.select)
            if search.missing <= 0:
                search.done.set()

    def job_changed(self, old: Job | None, new: Job | None) -> None:
        for job in filter(None, (old, new)):
            if job.stored.claim is not None and job.seat is not None:
                for watcher in self._watchers.get(job.seat, ()):
                    watcher.mark_directives()
            if new is None or new.is_finished:
                for finished in self._job_waiters.get((job.scope, job.id), ()):
                    finished.set()

    def view_changed(self, viewer: Seat, alias: str) -> None:
        for watcher in self._watchers.get(viewer, ()):
            watcher.mark(alias)

    def _check_running(self) -> None:
        if self.stopping:
            raise _stopping()


def _stopping() -> Unreachable:
    return Unreachable("the control plane is stopping; try again once it is back")
