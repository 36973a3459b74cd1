"""What the SQLite file keeps across restarts, and which files the server refuses."""

import signal
import sqlite3
import time
from contextlib import closing

import pytest

from ctrlplane._schema.errors import AliasTaken
from ctrlplane._server.store.interface import StoreError
from tests.support.waiting import eventually

from .support import regions, specs


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store" / "state.db"


@pytest.fixture
def store(path):
    return f"sqlite:///{path}"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_everything_survives_kill_9(spawn, start, connect, join, follow, store):
    first = spawn("--port", 0, "--store", store)
    client = connect(first)
    member = join("a", regions("r"), via=client)
    member.update(specs("b"))
    with pytest.raises(StoreError, match="in use by another ctrlplane"):
        start(store=store)
    first.stop(signal.SIGKILL)

    start(store=store, port=first.port)
    member.heartbeat()
    assert client.get_resource("a")["memory_keys"] == ["r"]
    assert list(follow(member).snapshot) == ["b"]
    with pytest.raises(AliasTaken):
        join("a", via=client)


def test_a_restart_gives_each_lease_its_full_term(start, connect, join, store):
    first = start(store=store, lease=0.5)
    join("a", via=connect(first))
    first.close()
    time.sleep(0.5)  # The server stays down for a whole term.
    began = time.monotonic()
    client = connect(start(store=store, lease=60))
    eventually(lambda: client.list_agents() == [])
    assert time.monotonic() - began >= 0.5


def test_heartbeats_write_nothing(start, connect, join, path, store):
    member = join("a", via=connect(start(store=store)))
    before = contents(path.parent)
    for _ in range(5):
        member.heartbeat()
    assert contents(path.parent) == before


def test_the_file_is_private_and_holds_no_owner_secret(start, connect, join, path, store, sent):
    join("findable", via=connect(start(store=store, token="t0ken"), token="t0ken"))
    stored = b"".join(contents(path.parent).values())
    assert b"findable" in stored
    assert sent[0].caller.owner.encode() not in stored
    assert b"t0ken" not in stored
    assert {file.stat().st_mode & 0o777 for file in path.parent.iterdir()} == {0o600}


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("newer", "schema version 99.*reads version 1"),
        ("foreign", "another program's database.*schema version 1"),
        ("text", "not a SQLite database.*schema version 1"),
    ],
)
def test_an_unknown_file_is_refused_and_left_alone(start, path, store, kind, message):
    path.parent.mkdir()
    if kind == "text":
        path.write_text("notes\n")
    else:
        if kind == "newer":
            start(store=store).close()
        with closing(sqlite3.connect(path)) as db:
            db.executescript("CREATE TABLE theirs (x); PRAGMA user_version = 99")
    before = contents(path.parent)
    with pytest.raises(StoreError, match=message):
        start(store=store)
    assert contents(path.parent) == before


def test_a_folder_is_refused(start, tmp_path):
    with pytest.raises(StoreError, match="cannot open the store"):
        start(store=f"sqlite:///{tmp_path}")
