"""Opens a SQLite file, if it is a store of a known version that no other server is using."""

import os
import sqlite3
import struct
from pathlib import Path

from ctrlplane._server.store.interface import StoreError

APPLICATION_ID = 0x4D524350  # "MRCP"
SCHEMA_VERSION = 1

_MAGIC = b"SQLite format 3\0"
_HEADER = struct.Struct(">16s44xi4xi")  # magic, user_version, application_id

_SCHEMA = f"""
BEGIN;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {SCHEMA_VERSION};
CREATE TABLE entries (
    key TEXT PRIMARY KEY, value BLOB NOT NULL, revision INTEGER NOT NULL, lease INTEGER
) WITHOUT ROWID;
CREATE INDEX entries_by_lease ON entries (lease);
CREATE TABLE leases (id INTEGER PRIMARY KEY AUTOINCREMENT, term REAL NOT NULL);
CREATE TABLE clock (revision INTEGER NOT NULL);
INSERT INTO clock VALUES (0);
COMMIT;
"""


def connect(path: Path | None) -> sqlite3.Connection:
    """Open the file, creating it if need be. A path of None opens a store in memory."""
    try:
        if path is not None:
            _check_header(path)
        db = sqlite3.connect(
            path.absolute() if path else ":memory:", timeout=0, isolation_level=None
        )
        try:
            _prepare(db, path)
        except BaseException:
            db.close()
            raise
    except (OSError, sqlite3.Error) as error:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
            raise StoreError(
                f"{path} is in use by another ctrlplane; stop that one or pass another --store"
            ) from error
        raise StoreError(f"cannot open the store {path} ({error}); pass another --store") from error
    return db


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


def _prepare(db: sqlite3.Connection, path: Path | None) -> None:
    # In this mode the first lock is kept until the process ends, which shuts out a second server.
    db.execute("PRAGMA locking_mode = EXCLUSIVE")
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
    # A commit survives a crash of this process. A power cut may lose the last few commits, but does
    # not corrupt the file.
    db.execute("PRAGMA synchronous = NORMAL")


def _check_identity(path: Path | None, application: int, version: int) -> None:
    if application != APPLICATION_ID:
        raise _not_ours(path, f"another program's database (application id {application:#x})")
    if version != SCHEMA_VERSION:
        raise StoreError(
            f"{path} has schema version {version}, and this ctrlplane reads version "
            f"{SCHEMA_VERSION}; run the release that wrote it or pass another --store"
        )


def _not_ours(path: Path | None, found: str) -> StoreError:
    return StoreError(
        f"{path} is {found}, where a ctrlplane store of schema version {SCHEMA_VERSION} "
        "was expected; pass another --store"
    )
