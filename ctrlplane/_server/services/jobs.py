"""Submits, cancels and finishes jobs. Each step is a conditional write of the job's key."""

import asyncio
import hashlib
import time
from typing import Any

import msgspec

from ctrlplane._schema.errors import Conflict, Rejected
from ctrlplane._schema.limits import MAX_OPEN_JOBS, MAX_SHARED_JOB_BYTES
from ctrlplane._schema.protocol import (
    BroadcastRequest,
    FinishRequest,
    JobState,
    JobView,
    SubmitRequest,
)
from ctrlplane._server.services.job_records import JobRecords
from ctrlplane._server.services.reports import Reports
from ctrlplane._server.state.cache import StateCache
from ctrlplane._server.state.job_table import Job
from ctrlplane._server.state.keys import StoredJob
from ctrlplane._server.state.member import Member
from ctrlplane._server.store.interface import ABSENT, Store

MAX_CONCURRENT_COMMITS = 64  # the most commits that one batch of work has in flight


class Jobs:
    def __init__(self, store: Store, cache: StateCache, reports: Reports) -> None:
        self._store = store
        self._cache = cache
        self._reports = reports
        self.records = JobRecords(store)

    async def submit(self, request: SubmitRequest) -> JobView:
        await self._store.sync()
        stored = StoredJob(
            request.command, request.args, request.to, request.select, request.retries
        )
        return await self._add(Job(request.scope, request.id, stored, ABSENT))

    async def broadcast(self, request: BroadcastRequest) -> dict[str, JobView]:
        """Create a job for each matching agent.

        Each job is tied to its agent's current run, so that none waits for an agent that has gone.
        """
        await self._store.sync()
        jobs = {}
        for alias, member in sorted(self._cache.members(request.scope).items()):
            # The agent's reported state counts too, as it remembers an order that the store has
            # lost.
            is_running = self._reports.state_of(member) == "running"
            if is_running and member.matches(request.select) and not member.is_diagnostic:
                id = f"{request.id[:64]}-{hashlib.sha256(alias.encode()).hexdigest()[:16]}"
                stored = StoredJob(
                    request.command, request.args, alias, {}, 0, agent=alias, run=member.record.run
                )
                jobs[alias] = Job(request.scope, id, stored, ABSENT)
        self._check_limit(request.scope, len(jobs), request.args)
        aliases = list(jobs)
        views: list[JobView] = []
        for start in range(0, len(aliases), MAX_CONCURRENT_COMMITS):
            some = aliases[start : start + MAX_CONCURRENT_COMMITS]
            views += await asyncio.gather(*(self._add(jobs[alias]) for alias in some))
        return dict(zip(aliases, views, strict=True))

    async def view(self, job: Job | None) -> JobView | None:
        """Return a cached job with its whole outcome, or None if it has expired."""
        if job is not None and job.is_finished:
            job = await self.records.read(job, ["result", "error"])
        return None if job is None else _view(job)

    async def cancel(self, scope: str, id: str) -> JobView | None:
        await self._store.sync()
        while (job := self._cache.jobs.get(scope, id)) is not None and not job.is_finished:
            changes = ended("cancelled", error="was cancelled")
            if job.stored.claim is not None:  # The agent stays busy until the handler returns.
                del changes["claim"], changes["run"]
            await self.records.change(job, changes)
        return await self.view(job)

    async def finish(self, member: Member, request: FinishRequest) -> None:
        """Record the outcome of an attempt, unless that attempt is no longer the current one."""
        agent = member.agent_key
        await self._store.sync()
        while (job := self._cache.jobs.get(agent.scope, request.id)) is not None:
            if job.stored.claim != request.claim or job.agent_key != agent:
                return
            if job.is_finished:
                changes = released()
            elif request.error is None:
                changes = ended("succeeded", result=request.result)
            else:
                changes = ended("failed", error=f"failed on {agent.alias!r}: {request.error}")
            await self.records.change(job, changes)

    async def _add(self, new: Job) -> JobView:
        while True:
            if self._cache.jobs.get(new.scope, new.id) is None:
                self._check_limit(new.scope, 1, new.stored.args)
                if await self.records.add(new):
                    return _view(new)
            elif (job := await self.records.read(new, ["args", "result", "error"])) is not None:
                break
        if (job.stored.command, job.stored.args) != (new.stored.command, new.stored.args):
            raise Conflict(
                f"the id {job.id!r} belongs to a job of the command {job.stored.command!r} that "
                "differs from this one in name or arguments; choose another id"
            )
        return _view(job)

    def _check_limit(self, scope: str, more: int, args: object) -> None:
        table = self._cache.jobs
        if table.open_count(scope) + more > MAX_OPEN_JOBS:
            raise Rejected(f"the limit is {MAX_OPEN_JOBS} unfinished commands; wait or cancel some")
        if (
            self._store.is_shared
            and table.open_bytes + more * len(msgspec.json.encode(args)) > MAX_SHARED_JOB_BYTES
        ):
            raise Rejected(
                f"on etcd, the arguments of unfinished commands may take {MAX_SHARED_JOB_BYTES} "
                "bytes in all; wait or cancel some, or move bulk data as a tensor"
            )


def _view(job: Job) -> JobView:
    it = job.stored
    return JobView(job.id, it.command, it.state, it.attempts, it.agent, it.result, it.error, it.to)


def released() -> dict[str, Any]:
    """Return the changes that detach a job from its agent."""
    return {"claim": None, "run": None}


def ended(state: JobState, **outcome: object) -> dict[str, Any]:
    """Return the changes that put a job in a final state."""
    return {**released(), "state": state, "select": {}, "finished_at": time.time(), **outcome}
