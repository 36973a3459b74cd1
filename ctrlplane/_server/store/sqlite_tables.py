"""The SQL statements of the SQLite store. They block, and use nothing but their arguments."""

import sqlite3
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ctrlplane._server.store.interface import ABSENT, Delete, DeletePrefix, Entry, Event, Put, Write

_IN_RANGE = "key >= ? AND key < ?"
_SELECT = "SELECT key, value, revision, lease FROM entries"


class Commit(NamedTuple):
    expect: Mapping[str, int]
    writes: Sequence[Write]
    terms: Mapping[int, float]  # of the leases that the writes name


class EndLease(NamedTuple):
    lease: int


Change = Commit | EndLease


def get(db: sqlite3.Connection, key: str) -> Entry | None:
    rows = db.execute(f"{_SELECT} WHERE key = ?", (key,)).fetchall()
    return Entry(*rows[0]) if rows else None


def scan(db: sqlite3.Connection, prefix: str) -> list[Entry]:
    rows = db.execute(f"{_SELECT} WHERE {_IN_RANGE} ORDER BY key", _range(prefix))
    return [Entry(*row) for row in rows]


def count(db: sqlite3.Connection, prefix: str) -> int:
    return _number(db, f"SELECT count(*) FROM entries WHERE {_IN_RANGE}", *_range(prefix))


def terms(db: sqlite3.Connection) -> dict[int, float]:
    return dict(db.execute("SELECT id, term FROM leases"))


def last_lease(db: sqlite3.Connection) -> int:
    return _number(db, "SELECT seq FROM sqlite_sequence WHERE name = 'leases'")


def apply(
    db: sqlite3.Connection, changes: Sequence[Change], followed: tuple[str, ...]
) -> list[list[Event] | None]:
    """Apply the changes in order, in one transaction and so with one sync.

    Return each one's events under the prefixes in `followed`, or None if its `expect` did not hold.
    """
    with db:
        db.execute("BEGIN IMMEDIATE")
        return [
            _commit(db, each, followed) if isinstance(each, Commit) else _end(db, each, followed)
            for each in changes
        ]


def _commit(
    db: sqlite3.Connection, commit: Commit, followed: tuple[str, ...]
) -> list[Event] | None:
    for key, expected in commit.expect.items():
        if expected != (_number(db, "SELECT revision FROM entries WHERE key = ?", key) or ABSENT):
            return None
    revision = _number(db, "SELECT revision FROM clock") + 1
    db.execute("UPDATE clock SET revision = ?", (revision,))
    db.executemany("INSERT OR IGNORE INTO leases VALUES (?, ?)", commit.terms.items())
    events: list[Event] = []
    for write in commit.writes:
        match write:
            case Put(key, value, lease):
                row = (key, value, revision, lease)
                db.execute("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?)", row)
                if key.startswith(followed):
                    events.append(Entry(*row))
            case Delete(key):
                deleted = db.execute("DELETE FROM entries WHERE key = ?", (key,)).rowcount
                if deleted and key.startswith(followed):
                    events.append(write)
            case DeletePrefix(prefix):
                events += _delete_where(db, _IN_RANGE, _range(prefix), followed)
    return events


def _end(db: sqlite3.Connection, end: EndLease, followed: tuple[str, ...]) -> list[Event]:
    db.execute("DELETE FROM leases WHERE id = ?", (end.lease,))
    return _delete_where(db, "lease = ?", (end.lease,), followed)


def _delete_where(
    db: sqlite3.Connection, where: str, values: tuple[object, ...], followed: tuple[str, ...]
) -> list[Event]:
    rows = db.execute(f"SELECT key FROM entries WHERE {where}", values)
    events: list[Event] = [Delete(key) for (key,) in rows if key.startswith(followed)]
    db.execute(f"DELETE FROM entries WHERE {where}", values)
    return events


def _number(db: sqlite3.Connection, query: str, *values: object) -> int:
    """Return the one number that a query selects, or 0 if it selects no row."""
    rows = db.execute(query, values).fetchall()
    return int(rows[0][0]) if rows else 0


def _range(prefix: str) -> tuple[str, str]:
    return prefix, prefix[:-1] + chr(ord(prefix[-1]) + 1)
