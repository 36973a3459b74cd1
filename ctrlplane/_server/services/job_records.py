"""Reads and writes whole jobs, of which the cache has only summaries.

A large value of a job has a key of its own outside the cached prefix, so that a server that starts
loads none of them. A commit writes at most one large value, so that a shared store does not split
it.
"""

from collections.abc import Collection, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from ctrlplane._server.state import keys
from ctrlplane._server.state.job_table import Job, summary_of
from ctrlplane._server.state.keys import StoredJob
from ctrlplane._server.store.interface import ABSENT, Delete, Put, Store, StoreError, Write

_VALUES = ("args", "result", "error")
_MOST_INLINE_BYTES = 1024


class JobRecords:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def read(self, job: Job, values: Collection[str]) -> Job | None:
        """Return the job as the store has it now, with those of its values whole.

        Return None if the store no longer has it.
        """
        while (entry := await self._store.get(job.key)) is not None:
            stored = msgspec.json.decode(entry.value, type=StoredJob)
            apart = {
                name: await self._store.get(_key_of(job, name))
                for name in values
                if name in stored.apart
            }
            if apart and await self._store.get(job.key) != entry:
                continue  # Its id may have expired and been used again.
            for name, found in apart.items():
                if found is None:
                    raise StoreError(f"the store lacks the key {_key_of(job, name)!r}")
                stored = replace(stored, **{name: msgspec.json.decode(found.value)})
            return job._replace(stored=stored, revision=entry.revision)
        await self._store.sync()
        return None

    async def add(self, job: Job) -> bool:
        """Store a new job, which is whole. Return False if its id is in use."""
        return await self._write(job, {"args": job.stored.args}, {job.key: ABSENT})

    async def change(
        self, job: Job, changes: Mapping[str, Any], expect: Mapping[str, int] | None = None
    ) -> bool:
        """Write changes to a job. Return False if the job, or a key in `expect`, has changed."""
        expect = {job.key: job.revision, **(expect or {})}
        if job.stored.claim is not None:
            return await self._write(job, changes, expect)
        whole = await self.read(job, ["args"] if changes.get("claim") else [])
        return whole is not None and await self._write(whole, changes, expect)

    async def remove(self, job: Job) -> bool:
        deletions = [Delete(job.key), *(Delete(_key_of(job, name)) for name in job.stored.apart)]
        return await self._store.commit({job.key: job.revision}, deletions)

    async def _write(self, job: Job, changes: Mapping[str, Any], expect: Mapping[str, int]) -> bool:
        apart = dict(job.stored.apart)
        writes: list[Write] = []
        for name in changes.keys() & _VALUES:
            if len(value := msgspec.json.encode(changes[name])) > _MOST_INLINE_BYTES:
                apart[name] = len(value)
                writes.append(Put(_key_of(job, name), value))
        stored = replace(job.stored, **changes, apart=apart)
        summary = summary_of(stored)
        stored = replace(stored, **{name: getattr(summary, name) for name in apart})
        return await self._store.commit(
            expect, [Put(job.key, msgspec.json.encode(stored)), *writes]
        )


def _key_of(job: Job, name: str) -> str:
    return keys.key_of(keys.JOB_VALUES, job.scope, job.id, name)
