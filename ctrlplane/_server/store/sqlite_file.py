"""Opens a SQLite file, if it is a store of a known version that no other server is using."""

import os
import sqlite3
import struct
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from ctrlplane._server.store.interface import StoreError

APPLICATION_ID = 0x4D524350  # "MRCP"
SCHEMA_VERSION = 1

_MAGIC = b"SQLite format 3\0"
_HEADER = struct.Struct(">16s44xi4xi")  # magic, user_version, application_id

_TEMPORARY_CACHE_KIB = 32 * 2**10
_KEPT_LOG_BYTES = 16 * 2**20

# `entries` has row ids, because a table without them reads whole values to compare their keys.
_SCHEMA = f"""
BEGIN;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {SCHEMA_VERSION};
CREATE TABLE entries (
    key TEXT PRIMARY KEY, value BLOB NOT NULL, revision INTEGER NOT NULL, lease INTEGER
);
CREATE INDEX entries_by_lease ON entries (lease);
CREATE TABLE leases (id INTEGER PRIMARY KEY AUTOINCREMENT, term REAL NOT NULL);
CREATE TABLE clock (revision INTEGER NOT NULL);
INSERT INTO clock VALUES (0);
COMMIT;
"""


@contextmanager
def opening(path: Path | None) -> Iterator[tuple[sqlite3.Connection, sqlite3.Connection]]:
    """Yield a connection for writing and one for reading. They stay open unless the block raises.

    The file is created if need be. A path of None opens a temporary store, with one connection.
    """
    try:
        with ExitStack() as undo:
            if path is None:
                writer = reader = undo.enter_context(closing(_temporary()))
            else:
                _check_header(path)
                writer = undo.enter_context(closing(_connect(path)))
                _prepare(writer, path)
                reader = undo.enter_context(closing(_connect(path)))
            yield writer, reader
            undo.pop_all()
    except (OSError, sqlite3.Error) as error:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
            raise StoreError(
                f"{path} is in use by another ctrlplane; stop that one or pass another --store"
            ) from error
        raise StoreError(f"cannot open the store {path} ({error}); pass another --store") from error


def _temporary() -> sqlite3.Connection:
    """Open a store that stays in memory while it is small, and then spills to an unlinked file."""
    # SQLite tries these folders for that file. A read-only container may have none of them.
    folders = [*map(os.environ.get, ("SQLITE_TMPDIR", "TMPDIR")), "/var/tmp", "/tmp", "."]
    can_spill = any(folder and os.access(folder, os.W_OK | os.X_OK) for folder in folders)
    db = sqlite3.connect("" if can_spill else ":memory:", isolation_level=None)
    db.execute(f"PRAGMA cache_size = -{_TEMPORARY_CACHE_KIB}")
    db.execute("PRAGMA journal_mode = MEMORY")
    db.executescript(_SCHEMA)
    return db


def _connect(path: Path) -> sqlite3.Connection:
    # With `unix-excl`, the first lock is kept until the last connection of this process closes,
    # which shuts out a second server. The log's index is in memory, so the file may be on NFS.
    uri = f"{path.absolute().as_uri()}?vfs=unix-excl"
    return sqlite3.connect(uri, timeout=0, isolation_level=None, check_same_thread=False, uri=True)


def _check_header(path: Path) -> None:
    # The header is read without SQLite, which may replay a journal into a file merely by opening
    # it.
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Only the owner may read the file, because it will hold the agents' contact secrets.
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "rb") as file:
        header = file.read(_HEADER.size)
    if not header:
        return
    magic, version, application = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
    if magic != _MAGIC:
        raise _not_ours(path, "not a SQLite database")
    _check_identity(path, application, version)


def _prepare(db: sqlite3.Connection, path: Path) -> None:
    db.execute("PRAGMA synchronous = FULL")  # A commit is on the disk before it is visible.
    db.executescript("BEGIN EXCLUSIVE; COMMIT")
    (application,) = db.execute("PRAGMA application_id").fetchone()
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if application == 0:
        # This runs before WAL is on, so that the file's own header identifies it.
        db.executescript(_SCHEMA)
    else:
        # The write-ahead log may be newer than the header.
        _check_identity(path, application, version)
    db.execute("PRAGMA journal_mode = WAL")
    db.execute(f"PRAGMA journal_size_limit = {_KEPT_LOG_BYTES}")
    # A server that was killed may have written a commit and not synced it. It is visible now.
    if (log := Path(f"{path.resolve()}-wal")).exists():
        with log.open("rb") as file:
            os.fsync(file.fileno())


def _check_identity(path: Path, application: int, version: int) -> None:
    if application != APPLICATION_ID:
        raise _not_ours(path, f"another program's database (application id {application:#x})")
    if version != SCHEMA_VERSION:
        raise StoreError(
            f"{path} has schema version {version}, and this ctrlplane reads version "
            f"{SCHEMA_VERSION}; run the release that wrote it or pass another --store"
        )


def _not_ours(path: Path, found: str) -> StoreError:
    return StoreError(
        f"{path} is {found}, where a ctrlplane store of schema version {SCHEMA_VERSION} "
        "was expected; pass another --store"
    )
