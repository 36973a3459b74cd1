"""Gives pending jobs to free agents, recovers the jobs of lost agents, and expires old jobs.

A replica gives work only to the agents whose watches it serves. Every write is conditional on the
revision that the replica saw, so replicas that share a store may safely race for a job.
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

from ctrlplane._schema.limits import MAX_FINISHED_JOBS, MAX_SHARED_JOB_BYTES
from ctrlplane._server.services.jobs import MAX_CONCURRENT_COMMITS, Jobs, ended, released
from ctrlplane._server.services.waiting import wait_for
from ctrlplane._server.state import keys
from ctrlplane._server.state.cache import Observer, StateCache
from ctrlplane._server.state.job_table import CommandKey, Job
from ctrlplane._server.state.keys import AgentKey
from ctrlplane._server.state.member import Member
from ctrlplane._server.state.tables import added_to
from ctrlplane._server.store.interface import Store, StoreError

_RETRY_SECONDS = 0.5
_LONGEST_SLEEP = 60.0  # Expiry goes by the wall clock, which can jump.

_log = logging.getLogger("ctrlplane")


@dataclass(frozen=True, eq=False)
class _Worker:
    """One run of an agent that accepts one command."""

    agent_key: AgentKey
    identity: str
    concurrency: int


class Dispatcher(Observer):
    """A background task. Changes in the cache wake it, and say what it has to look at."""

    def __init__(self, store: Store, cache: StateCache, jobs: Jobs, keep_seconds: float) -> None:
        self._store, self._cache, self._records = store, cache, jobs.records
        self._keep_seconds = keep_seconds
        self._workers: dict[CommandKey, set[_Worker]] = {}
        self._commands_to_dispatch: set[CommandKey] = set()
        self._agents_to_check: set[AgentKey] = set()
        self._wakeup = asyncio.Event()
        cache.observers.append(self)

    @contextmanager
    def dispatching_to(
        self, agent: AgentKey, identity: str, commands: Mapping[str, int]
    ) -> Iterator[None]:
        """Give these commands to the agent until the block ends. The values are concurrencies."""
        with ExitStack() as stack:
            for command, concurrency in commands.items():
                command_key = CommandKey(agent.scope, command)
                worker = _Worker(agent, identity, concurrency)
                stack.enter_context(added_to(self._workers, command_key, worker))
                self._dispatch_soon(command_key)
            yield

    async def run(self) -> None:
        while True:
            self._wakeup.clear()
            agents, self._agents_to_check = self._agents_to_check, set()
            command_keys, self._commands_to_dispatch = self._commands_to_dispatch, set()
            try:
                await self._recover(list(agents))
                for command_key in command_keys:
                    claims = itertools.islice(self._claims(command_key), MAX_CONCURRENT_COMMITS)
                    if await asyncio.gather(*claims):
                        self._dispatch_soon(command_key)  # More jobs may be waiting.
                expiries = itertools.islice(self._expiries(), MAX_CONCURRENT_COMMITS)
                if await asyncio.gather(*expiries):
                    self._wakeup.set()  # There may be more.
            except StoreError as error:
                _log.error("commands are held up: %s", error)
                self._agents_to_check |= agents
                self._commands_to_dispatch |= command_keys
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            await wait_for(self._wakeup, self._time_to_next_expiry())

    def agent_changed(self, agent: AgentKey, old: Member | None, new: Member | None) -> None:
        if self._cache.jobs.depending_on(agent):
            self._check_soon(agent)

    def job_changed(self, old: Job | None, new: Job | None) -> None:
        if new is not None:
            self._dispatch_soon(new.command_key)
            if new.agent_key is not None:
                self._check_soon(new.agent_key)

    def _dispatch_soon(self, command_key: CommandKey) -> None:
        self._commands_to_dispatch.add(command_key)
        self._wakeup.set()

    def _check_soon(self, agent: AgentKey) -> None:
        self._agents_to_check.add(agent)
        self._wakeup.set()

    async def _recover(self, agents: list[AgentKey]) -> None:
        """Take many agents at once, so that their commits share a sync."""
        for start in range(0, len(agents), MAX_CONCURRENT_COMMITS):
            some = agents[start : start + MAX_CONCURRENT_COMMITS]
            commits = {commit: agent for agent in some for commit in self._recoveries(agent)}
            outcomes = await asyncio.gather(*commits)
            for agent, is_applied in zip(commits.values(), outcomes, strict=True):
                if not is_applied:
                    self._check_soon(agent)

    def _recoveries(self, agent: AgentKey) -> Iterator[Awaitable[bool]]:
        """Retry, fail or release each job that depends on a run that is gone.

        A broadcast job that has not started also fails if its agent was told to drain or stop.
        """
        member = self._cache.member(agent)
        for job in self._cache.jobs.depending_on(agent):
            stored = job.stored
            if member and member.record.run == stored.run and (stored.claim or not member.order):
                continue
            if job.is_finished:
                changes = released()
            elif stored.claim is None:
                changes = ended("failed", error=f"never ran: {agent.alias!r} left or was stopped")
            elif stored.attempts <= stored.retries:
                changes = {**released(), "state": "pending"}
            else:
                lost = f"lost its agent {agent.alias!r} in attempt {stored.attempts}"
                changes = ended("failed", error=f"{lost}, and has no retries left")
            yield self._records.change(job, changes)

    def _claims(self, command_key: CommandKey) -> Iterator[Awaitable[bool]]:
        """Assign pending jobs, oldest first, each to the agent with the most free slots."""
        queues = self._cache.jobs.queues(command_key)
        if not queues or not (free_slots := self._free_slots(command_key)):
            return
        members = self._cache.members(command_key.scope)
        heads = [(job.revision, i, job) for i, job in enumerate(map(next, queues))]
        heapq.heapify(heads)
        while heads and free_slots:
            _, index, job = heapq.heappop(heads)
            stored = job.stored
            candidates = [
                alias
                for alias in (free_slots if stored.to is None else free_slots.keys() & {stored.to})
                if members[alias].matches(stored.select)
                and stored.run in (None, members[alias].record.run)
            ]
            if not candidates:
                continue  # No agent can take the rest of this queue either.
            alias = max(candidates, key=free_slots.__getitem__)
            free_slots[alias] -= 1
            if not free_slots[alias]:
                del free_slots[alias]
            if (following := next(queues[index], None)) is not None:
                heapq.heappush(heads, (following.revision, index, following))
            yield self._claim(job, members[alias])

    def _claim(self, job: Job, member: Member) -> Awaitable[bool]:
        changes = {
            "state": "running",
            "attempts": job.stored.attempts + 1,
            "agent": member.agent_key.alias,
            "run": member.record.run,
            "claim": secrets.token_hex(16),
        }
        return self._records.change(
            job, changes, {keys.record_key(member.agent_key): member.revision}
        )

    def _free_slots(self, command_key: CommandKey) -> dict[str, int]:
        """Return how many more jobs of this command each alias can take."""
        free_slots = {}
        for worker in self._workers.get(command_key, ()):
            member = self._cache.member(worker.agent_key)
            if member is None or member.order or member.identity != worker.identity:
                continue
            busy = sum(
                job.command_key == command_key and job.stored.claim is not None
                for job in self._cache.jobs.depending_on(worker.agent_key)
            )
            if busy < worker.concurrency:
                free_slots[worker.agent_key.alias] = worker.concurrency - busy
        return free_slots

    def _expiries(self) -> Iterator[Awaitable[bool]]:
        table = self._cache.jobs
        excess_bytes = table.finished_bytes - MAX_SHARED_JOB_BYTES if self._store.is_shared else 0
        for index, job in enumerate(table.finished()):
            is_over_a_limit = excess_bytes > 0 or table.finished_count - index > MAX_FINISHED_JOBS
            if self._time_left(job) > 0 and not is_over_a_limit:
                return
            excess_bytes -= job.bytes_apart
            yield self._records.remove(job)

    def _time_to_next_expiry(self) -> float:
        oldest = next(self._cache.jobs.finished(), None)
        return _LONGEST_SLEEP if oldest is None else min(self._time_left(oldest), _LONGEST_SLEEP)

    def _time_left(self, job: Job) -> float:
        return (job.stored.finished_at or 0.0) + self._keep_seconds - time.time()
