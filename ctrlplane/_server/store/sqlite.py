"""A store in SQLite, for a single server.

One thread writes a file. The changes that arrive while it syncs form its next transaction, and so
share one sync. Callers, listeners and readers learn of a change only after that sync, so nothing
acts on what a power cut could undo. Another thread reads, and does not wait for the writer.
"""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from ctrlplane._server.store import sqlite_file
from ctrlplane._server.store import sqlite_tables as tables
from ctrlplane._server.store.interface import Entry, Event, Listener, Put, Write
from ctrlplane._server.store.lease_timer import LeaseTimer
from ctrlplane._server.store.sqlite_connection import Connection
from ctrlplane._server.store.sqlite_tables import Change, Commit, EndLease

_log = logging.getLogger("ctrlplane")

_RETRY_SECONDS = 1.0
_NO_CHANGE = EndLease(0)  # No lease has this id.


class SqliteStore:
    """Implements Store. Lease deadlines are kept in memory, so opening restarts every term."""

    is_shared = False

    def __init__(self, path: Path | None) -> None:
        with sqlite_file.opening(path) as (writer, reader):
            self._terms = tables.terms(writer)  # of the leases that have not ended
            self._lease_ids = itertools.count(tables.last_lease(writer) + 1)
        # A temporary store never syncs, and its commits cost less than a hand-over to a thread.
        self._writer = Connection(writer, None if path is None else "ctrlplane-writer")
        self._reader = self._writer if path is None else Connection(reader, "ctrlplane-reader")
        self._listeners: list[tuple[str, Listener]] = []
        self._waiting: list[tuple[Change, asyncio.Future[bool]]] = []
        self._writing: asyncio.Task[None] | None = None
        self._writer_turn = asyncio.Lock()
        self._commits_by_lease: Counter[int] = Counter()  # those that have not been answered
        self._timers: dict[int, LeaseTimer] = {}
        for lease, term in self._terms.items():
            self._start_timer(lease, term)

    async def get(self, key: str) -> Entry | None:
        return await self._reader.run(tables.get, key)

    async def scan(self, prefix: str) -> list[Entry]:
        return await self._reader.run(tables.scan, prefix)

    async def count(self, prefix: str) -> int:
        return await self._reader.run(tables.count, prefix)

    async def commit(self, expect: Mapping[str, int], writes: Sequence[Write]) -> bool:
        leases = {it.lease for it in writes if isinstance(it, Put) and it.lease is not None}
        if not leases <= self._terms.keys():
            await self._submit(_NO_CHANGE)  # Listeners must first hear of the lease's end.
            return False
        terms = {lease: self._terms[lease] for lease in leases}
        self._commits_by_lease.update(leases)
        try:
            return await self._submit(Commit(expect, writes, terms))
        finally:
            for lease in leases:
                self._commits_by_lease[lease] -= 1
                if not self._commits_by_lease[lease]:
                    del self._commits_by_lease[lease]
                await self.renew(lease)

    async def grant(self, term: float) -> int:
        # The lease is stored with its first key, so that a join needs only one sync.
        lease = next(self._lease_ids)
        self._terms[lease] = term
        self._start_timer(lease, term)
        return lease

    async def renew(self, lease: int) -> bool:
        if lease not in self._terms:
            return False
        self._timers[lease].restart()
        return True

    async def revoke(self, lease: int) -> None:
        await asyncio.shield(self._end(lease))

    async def subscribe(self, prefix: str, listener: Listener) -> None:
        # A lease may run out at any time, so the writer must pause for the events to follow on.
        async with self._writer_turn:
            listener(await self._writer.run(tables.scan, prefix))
            self._listeners.append((prefix, listener))

    async def sync(self) -> None:
        """There is nothing to wait for, since listeners are called before a commit returns."""

    async def close(self) -> None:
        while self._writing is not None:
            await asyncio.wait([self._writing])
        for timer in self._timers.values():
            timer.cancel()
        self._terms.clear()
        self._reader.close()
        self._writer.close()

    def _submit(self, change: Change) -> asyncio.Future[bool]:
        """Queue a change. It is applied even if the future is cancelled."""
        done: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._waiting.append((change, done))
        if self._writing is None:
            self._writing = asyncio.create_task(self._write())
        return done

    async def _write(self) -> None:
        while self._waiting:
            async with self._writer_turn:
                group, self._waiting = self._waiting, []
                await self._write_group(group)
        self._writing = None

    async def _write_group(self, group: list[tuple[Change, asyncio.Future[bool]]]) -> None:
        followed = tuple(prefix for prefix, _ in self._listeners)
        try:
            outcomes = await self._writer.run(tables.apply, [it for it, _ in group], followed)
        except Exception as error:  # noqa: BLE001 - every caller of the group gets it
            for _, done in group:
                _fail(done, error)
            return
        for (_, done), events in zip(group, outcomes, strict=True):
            try:
                self._tell_listeners(events or [])
            except Exception as error:  # noqa: BLE001 - its caller gets it, and the rest go on
                _fail(done, error)
            if not done.done():
                done.set_result(events is not None)

    def _tell_listeners(self, events: list[Event]) -> None:
        for prefix, listener in self._listeners:
            if theirs := [event for event in events if event.key.startswith(prefix)]:
                listener(theirs)

    def _start_timer(self, lease: int, term: float) -> None:
        if lease in self._timers:
            self._timers[lease].cancel()
        self._timers[lease] = LeaseTimer(term, partial(self._expire, lease))

    def _expire(self, lease: int) -> None:
        if lease in self._terms and lease in self._commits_by_lease:
            # An agent sends no heartbeat while it waits for its edit, however slow the disk is.
            self._start_timer(lease, self._terms[lease])
        else:
            self._end(lease)

    def _end(self, lease: int) -> asyncio.Future[bool]:
        def retry_if_failed(done: asyncio.Future[bool]) -> None:
            if (error := done.exception()) is not None:
                _log.error("could not end a lease, and will try again: %s", error)
                self._start_timer(lease, _RETRY_SECONDS)

        self._terms.pop(lease, None)
        if (timer := self._timers.pop(lease, None)) is not None:
            timer.cancel()
        done = self._submit(EndLease(lease))
        done.add_done_callback(retry_if_failed)
        return done


def _fail(done: asyncio.Future[bool], error: Exception) -> None:
    if done.cancelled():
        _log.error("a write failed after its caller had gone: %s", error)
    else:
        done.set_exception(error)
