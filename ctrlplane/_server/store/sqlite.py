"""A store in SQLite, for a single server.

Statements run on the event loop, because a small commit costs less than handing it to a thread.
"""

import logging
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from ctrlplane._server.store import sqlite_file
from ctrlplane._server.store.interface import (
    ABSENT,
    Delete,
    DeletePrefix,
    Entry,
    Event,
    Listener,
    Put,
    StoreError,
    Write,
)
from ctrlplane._server.store.lease_timer import LeaseTimer

_log = logging.getLogger("ctrlplane")

_IN_RANGE = "key >= ? AND key < ?"
_SELECT = "SELECT key, value, revision, lease FROM entries"
_RETRY_SECONDS = 1.0


class SqliteStore:
    """Implements Store. Lease deadlines are kept in memory, so opening restarts every term."""

    is_shared = False

    def __init__(self, path: Path | None) -> None:
        self._db = sqlite_file.connect(path)
        self._listeners: list[tuple[str, Listener]] = []
        self._leases: dict[int, LeaseTimer] = {}
        try:
            with self._errors():
                (self._revision,) = self._db.execute("SELECT revision FROM clock").fetchone()
                terms = self._db.execute("SELECT id, term FROM leases").fetchall()
        except StoreError:
            self._db.close()
            raise
        for lease, term in terms:
            self._start_timer(lease, term)

    async def get(self, key: str) -> Entry | None:
        with self._errors():
            row = self._db.execute(f"{_SELECT} WHERE key = ?", (key,)).fetchone()
        return None if row is None else Entry(*row)

    async def scan(self, prefix: str) -> list[Entry]:
        with self._errors():
            rows = self._db.execute(f"{_SELECT} WHERE {_IN_RANGE} ORDER BY key", _range(prefix))
            return [Entry(*row) for row in rows]

    async def count(self, prefix: str) -> int:
        with self._errors():
            query = f"SELECT count(*) FROM entries WHERE {_IN_RANGE}"
            return int(self._db.execute(query, _range(prefix)).fetchone()[0])

    async def commit(self, expect: Mapping[str, int], writes: Sequence[Write]) -> bool:
        # Nothing here suspends, so no other commit can come between the checks and the writes.
        for key, revision in expect.items():
            entry = await self.get(key)
            if revision != (ABSENT if entry is None else entry.revision):
                return False
        leases = {write.lease for write in writes if isinstance(write, Put)}
        if any(lease is not None and lease not in self._leases for lease in leases):
            return False
        self._revision += 1
        with self._transaction() as events:
            self._db.execute("UPDATE clock SET revision = ?", (self._revision,))
            for write in writes:
                self._apply(write, events)
        return True

    async def grant(self, term: float) -> int:
        with self._errors():
            lease = self._db.execute("INSERT INTO leases (term) VALUES (?)", (term,)).lastrowid
        assert lease is not None
        self._start_timer(lease, term)
        return lease

    async def renew(self, lease: int) -> bool:
        if (timer := self._leases.get(lease)) is None:
            return False
        timer.restart()
        return True

    async def revoke(self, lease: int) -> None:
        if lease in self._leases:
            self._end(lease)

    async def subscribe(self, prefix: str, listener: Listener) -> None:
        listener(await self.scan(prefix))
        self._listeners.append((prefix, listener))

    async def sync(self) -> None:
        """There is nothing to wait for, since listeners are called during each commit."""

    async def close(self) -> None:
        for timer in self._leases.values():
            timer.cancel()
        self._leases.clear()
        self._db.close()

    def _apply(self, write: Write, events: list[Event]) -> None:
        match write:
            case Put(key, value, lease):
                row = (key, value, self._revision, lease)
                self._db.execute("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?)", row)
                events.append(Entry(*row))
            case Delete(key):
                if self._db.execute("DELETE FROM entries WHERE key = ?", (key,)).rowcount:
                    events.append(write)
            case DeletePrefix(prefix):
                self._delete_where(_IN_RANGE, _range(prefix), events)

    def _delete_where(self, where: str, values: tuple[object, ...], events: list[Event]) -> None:
        rows = self._db.execute(f"SELECT key FROM entries WHERE {where}", values)
        followed = tuple(prefix for prefix, _ in self._listeners)
        events += [Delete(key) for (key,) in rows if key.startswith(followed)]
        self._db.execute(f"DELETE FROM entries WHERE {where}", values)

    def _start_timer(self, lease: int, term: float) -> None:
        self._leases[lease] = LeaseTimer(term, partial(self._expire, lease))

    def _expire(self, lease: int) -> None:
        try:
            self._end(lease)
        except StoreError as error:
            _log.error("could not end an expired lease, and will try again: %s", error)
            self._start_timer(lease, _RETRY_SECONDS)

    def _end(self, lease: int) -> None:
        with self._transaction() as events:
            self._delete_where("lease = ?", (lease,), events)
            self._db.execute("DELETE FROM leases WHERE id = ?", (lease,))
        self._leases.pop(lease).cancel()

    @contextmanager
    def _transaction(self) -> Iterator[list[Event]]:
        """Run a transaction. After it commits, listeners get the events that the block listed."""
        events: list[Event] = []
        with self._errors(), self._db:
            self._db.execute("BEGIN")
            yield events
        for prefix, listener in self._listeners:
            if theirs := [event for event in events if event.key.startswith(prefix)]:
                listener(theirs)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise StoreError(f"the SQLite store failed ({error}); check its disk") from error


def _range(prefix: str) -> tuple[str, str]:
    return prefix, prefix[:-1] + chr(ord(prefix[-1]) + 1)
