"""Keeps a restore of a shared store from making a job run again.

The restored store may hold a job as it was before attempts that this replica has seen. The cache
then keeps the job's progress, and the store is corrected.
"""

import asyncio
import logging
import time

import msgspec
from msgspec.structs import replace

from ctrlplane._schema.protocol import FINAL_STATES
from ctrlplane._server.state import keys
from ctrlplane._server.state.cache import StateCache
from ctrlplane._server.state.keys import StoredJob
from ctrlplane._server.store.interface import Entry, Put, Store, StoreError

_RETRY_SECONDS = 0.5

_log = logging.getLogger("ctrlplane")


class RestoredJobs:
    def __init__(self, store: Store, cache: StateCache) -> None:
        self._store, self._jobs = store, cache.jobs
        self._tasks: set[asyncio.Task[None]] = set()
        self._pass_on, cache.handlers[keys.JOBS] = cache.handlers[keys.JOBS], self._on_key

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _on_key(self, names: list[str], entry: Entry | None) -> None:
        known = self._jobs.get(*names)
        if entry is not None and known is not None and entry.revision < known.revision:
            restored = msgspec.json.decode(entry.value, type=StoredJob)
            if restored.state not in FINAL_STATES and _progress(restored) < _progress(known.stored):
                value = msgspec.json.encode(_with_progress(restored, known.stored))
                entry = replace(entry, value=value)
                task = asyncio.create_task(self._write(entry))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
        self._pass_on(names, entry)

    async def _write(self, entry: Entry) -> None:
        """Store the entry, unless another replica has changed the job since the restore."""
        while True:
            try:
                await self._store.commit({entry.key: entry.revision}, [Put(entry.key, entry.value)])
                return
            except StoreError as error:
                _log.error("the restored job %s is not corrected yet: %s", entry.key, error)
                await asyncio.sleep(_RETRY_SECONDS)


def _progress(job: StoredJob) -> tuple[bool, int, bool]:
    return job.state in FINAL_STATES, job.attempts, job.claim is None


def _with_progress(restored: StoredJob, known: StoredJob) -> StoredJob:
    if known.state not in FINAL_STATES and known.claim is not None:
        return known
    job = replace(
        restored,
        state=known.state,
        attempts=known.attempts,
        agent=known.agent,
        run=None,
        claim=None,
    )
    if known.state == "pending":
        return job
    # Only the store had the outcome.
    lost = f"had ended as {known.state!r}, but its outcome was lost in a restore of the store"
    state = known.state if known.state == "cancelled" else "failed"
    return replace(job, state=state, error=lost, finished_at=time.time())
