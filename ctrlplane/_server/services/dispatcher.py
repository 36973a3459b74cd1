"""Gives pending commands to free agents, takes them back from lost ones, and expires old ones.

A server gives work only to the agents whose watches it holds. Every step is conditional on what it
saw, so servers that share a store may race for it.
"""

import asyncio
import heapq
import itertools
import logging
import secrets
import time
from collections.abc import Awaitable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from ctrlplane._schema.limits import MAX_FINISHED_JOBS
from ctrlplane._server.services.jobs import AT_ONCE, Jobs, ended, released
from ctrlplane._server.services.waiting import wait_for
from ctrlplane._server.state import keys
from ctrlplane._server.state.cache import Fleet, Observer
from ctrlplane._server.state.job_table import Job, Kind
from ctrlplane._server.state.keys import Seat
from ctrlplane._server.state.member import Member
from ctrlplane._server.state.tables import enrolled
from ctrlplane._server.store.interface import Delete, Store, StoreError

_RETRY_SECONDS = 0.5
_LONGEST_SLEEP = 60.0  # expiry goes by the wall clock, which can jump

_log = logging.getLogger("ctrlplane")


@dataclass(frozen=True, eq=False)
class _Worker:
    seat: Seat
    identity: str
    concurrency: int


class Dispatcher(Observer):
    def __init__(self, store: Store, fleet: Fleet, jobs: Jobs, keep_seconds: float) -> None:
        self._store, self._fleet, self._jobs = store, fleet, jobs
        self._keep_seconds = keep_seconds
        self._workers: dict[Kind, set[_Worker]] = {}
        self._kinds_to_serve: set[Kind] = set()
        self._seats_to_check: set[Seat] = set()
        self._news = asyncio.Event()
        fleet.observers.append(self)

    @contextmanager
    def employing(self, seat: Seat, identity: str, commands: Mapping[str, int]) -> Iterator[None]:
        with ExitStack() as stack:
            for command, concurrency in commands.items():
                kind = Kind(seat.scope, command)
                worker = _Worker(seat, identity, concurrency)
                stack.enter_context(enrolled(self._workers, kind, worker))
                self._kinds_to_serve.add(kind)
                self._news.set()
            yield

    async def run(self) -> None:
        while True:
            self._news.clear()
            seats, self._seats_to_check = self._seats_to_check, set()
            kinds, self._kinds_to_serve = self._kinds_to_serve, set()
            try:
                for seat in seats:
                    if not all(await asyncio.gather(*self._recoveries(seat))):
                        self._check(seat)
                for kind in kinds:
                    if await asyncio.gather(*itertools.islice(self._claims(kind), AT_ONCE)):
                        self._serve(kind)  # there may be more
                await asyncio.gather(*itertools.islice(self._expiries(), AT_ONCE))
            except StoreError as error:
                _log.error("commands are held up: %s", error)
                self._seats_to_check |= seats
                self._kinds_to_serve |= kinds
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            await wait_for(self._news, self._time_to_next_expiry())

    def agent_changed(self, seat: Seat, old: Member | None, new: Member | None) -> None:
        if self._fleet.jobs.depending_on(seat):
            self._check(seat)

    def job_changed(self, old: Job | None, new: Job | None) -> None:
        if new is not None:
            self._serve(new.kind)
            if new.seat is not None:
                self._check(new.seat)

    def _serve(self, kind: Kind) -> None:
        self._kinds_to_serve.add(kind)
        self._news.set()

    def _check(self, seat: Seat) -> None:
        self._seats_to_check.add(seat)
        self._news.set()

    def _recoveries(self, seat: Seat) -> Iterator[Awaitable[bool]]:
        holder = self._fleet.holder(seat)
        for job in self._fleet.jobs.depending_on(seat):
            stored = job.stored
            is_present = holder is not None and holder.record.run == stored.run
            if is_present and holder is not None and (stored.claim or not holder.order):
                continue
            if job.is_finished:
                changes = released()
            elif stored.claim is None:
                changes = ended("failed", error=f"never ran: {seat.alias!r} left or was stopped")
            elif stored.attempts <= stored.retries:
                changes = {**released(), "state": "pending"}
            else:
                lost = f"lost its agent {seat.alias!r} in attempt {stored.attempts}"
                changes = ended("failed", error=f"{lost}, and has no retries left")
            yield self._jobs.change(job, changes)

    def _claims(self, kind: Kind) -> Iterator[Awaitable[bool]]:
        """The oldest job first, each to the agent with the most room."""
        queues = self._fleet.jobs.queues(kind)
        if not queues or not (room := self._room(kind)):
            return
        members = self._fleet.members(kind.scope)
        heads = [(job.revision, i, job) for i, job in enumerate(map(next, queues))]
        heapq.heapify(heads)
        while heads and room:
            _, index, job = heapq.heappop(heads)
            stored = job.stored
            takers = [
                alias
                for alias in (room if stored.to is None else room.keys() & {stored.to})
                if members[alias].matches(stored.select)
                and stored.run in (None, members[alias].record.run)
            ]
            if not takers:
                continue  # nor for the rest of its queue
            alias = max(takers, key=room.__getitem__)
            room[alias] -= 1
            if not room[alias]:
                del room[alias]
            if (behind := next(queues[index], None)) is not None:
                heapq.heappush(heads, (behind.revision, index, behind))
            yield self._claim(job, members[alias])

    def _claim(self, job: Job, member: Member) -> Awaitable[bool]:
        changes = {
            "state": "running",
            "attempts": job.stored.attempts + 1,
            "agent": member.seat.alias,
            "run": member.record.run,
            "claim": secrets.token_hex(16),
        }
        return self._jobs.change(job, changes, {keys.agent_key(member.seat): member.revision})

    def _room(self, kind: Kind) -> dict[str, int]:
        room = {}
        for worker in self._workers.get(kind, ()):
            member = self._fleet.holder(worker.seat)
            if member is None or member.order or member.identity != worker.identity:
                continue
            busy = sum(
                job.kind == kind and job.stored.claim is not None
                for job in self._fleet.jobs.depending_on(worker.seat)
            )
            if busy < worker.concurrency:
                room[worker.seat.alias] = worker.concurrency - busy
        return room

    def _expiries(self) -> Iterator[Awaitable[bool]]:
        table = self._fleet.jobs
        for index, job in enumerate(table.finished()):
            if self._time_left(job) > 0 and table.finished_count - index <= MAX_FINISHED_JOBS:
                return
            yield self._store.commit({job.key: job.revision}, [Delete(job.key)])

    def _time_to_next_expiry(self) -> float:
        oldest = next(self._fleet.jobs.finished(), None)
        return _LONGEST_SLEEP if oldest is None else min(self._time_left(oldest), _LONGEST_SLEEP)

    def _time_left(self, job: Job) -> float:
        return (job.stored.finished_at or 0.0) + self._keep_seconds - time.time()
