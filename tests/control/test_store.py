"""The contract of a store. A new kind of store adds its URL to the `run` fixture."""

import asyncio
import time

import pytest

from ctrlplane._server.store import MEMORY_URL, open_store
from ctrlplane._server.store.interface import ABSENT, Delete, DeletePrefix, Entry, Put

from .support import TIMEOUT


@pytest.fixture(params=["sqlite-memory", "sqlite-file", "etcd"])
def run(request, tmp_path):
    """Runs `async def scenario(store)`."""
    urls = {"sqlite-memory": MEMORY_URL, "sqlite-file": f"sqlite:///{tmp_path}/s.db"}
    url = urls.get(request.param) or request.getfixturevalue("etcd").url()

    async def main(scenario):
        store = await open_store(url)
        try:
            await asyncio.wait_for(scenario(store), TIMEOUT)
        finally:
            await store.close()

    return lambda scenario: asyncio.run(main(scenario))


async def keys(store, prefix):
    return [entry.key for entry in await store.scan(prefix)]


async def subscribe(store, prefix):
    batches = asyncio.Queue()
    await store.subscribe(prefix, batches.put_nowait)
    return batches


def test_a_prefix_covers_exactly_its_keys(run):
    async def scenario(store):
        names = ["a/\U0001f600", "a/%", "a/1", "a", "a0", "a.", "A/1", "ab/1"]
        await store.commit({}, [Put(name, b"v") for name in names])
        assert await keys(store, "a/") == ["a/%", "a/1", "a/\U0001f600"]
        assert await store.count("a/") == 3
        await store.commit({}, [DeletePrefix("a/")])
        assert await keys(store, "a") == ["a", "a.", "a0", "ab/1"]

    run(scenario)


def test_a_commit_needs_every_expected_revision(run):
    async def scenario(store):
        assert await store.commit({"k": ABSENT}, [Put("k", b"1")])
        first = await store.get("k")
        assert not await store.commit({"k": ABSENT}, [Put("other", b""), Put("k", b"2")])
        assert (await store.get("k"), await store.get("other")) == (first, None)
        assert await store.commit({"k": first.revision}, [Delete("k")])
        assert await store.commit({"k": ABSENT}, [Put("k", b"1")])
        assert not await store.commit({"k": first.revision}, [Delete("k")])

    run(scenario)


def test_revoking_deletes_the_keys_attached_now(run):
    async def scenario(store):
        old, new = await store.grant(60), await store.grant(60)
        await store.commit({}, [Put("k/1", b"", old), Put("k/2", b"", old), Put("k/3", b"")])
        await store.commit({}, [Put("k/2", b"", new)])
        await store.revoke(old)
        await store.revoke(old)
        assert not await store.renew(old)
        assert not await store.commit({}, [Put("k/4", b""), Put("k/5", b"", old)])
        assert await keys(store, "k/") == ["k/2", "k/3"]

    run(scenario)


def test_a_renewed_lease_outlives_a_neglected_one(run):
    async def scenario(store):
        kept, neglected = await store.grant(0.3), await store.grant(0.4)
        await store.commit({}, [Put("k/kept", b"", kept), Put("k/neglected", b"", neglected)])
        batches = await subscribe(store, "k/")
        batches.get_nowait()
        while batches.empty():
            assert await store.renew(kept)
            await asyncio.sleep(0.01)
        assert batches.get_nowait() == [Delete("k/neglected")]

    run(scenario)


def test_a_subscriber_gets_the_current_entries_and_then_each_commit(run):
    async def scenario(store):
        await store.commit({}, [Put("k/1", b"x"), Put("other", b"")])
        batches = await subscribe(store, "k/")
        assert batches.get_nowait() == [await store.get("k/1")]
        await store.commit({}, [Put("other", b"y"), Delete("k/never")])
        await store.commit({}, [DeletePrefix("k/"), Put("k/2", b"z")])
        revision = (await store.get("k/2")).revision
        assert set(batches.get_nowait()) == {Delete("k/1"), Entry("k/2", b"z", revision, None)}
        assert batches.empty()

    run(scenario)


def test_a_stalled_server_does_not_expire_its_leases(run):
    async def scenario(store):
        lease = await store.grant(0.1)
        time.sleep(0.4)  # This blocks the event loop.
        await asyncio.sleep(0.001)  # Overdue timers run first.
        assert await store.renew(lease)

    run(scenario)


def test_writes_apply_in_order_however_many_or_large(run):
    async def scenario(store):
        events = []
        await store.subscribe("k/", events.extend)
        await store.commit({}, [Put(f"k/{index:04}", b"old") for index in range(0, 3000, 7)])
        new = [Put(f"k/{index:04}", b"new") for index in range(0, 5000, 2)]
        large = [Put(f"k/large/{index}", bytes(2**19)) for index in range(5)]
        writes = [
            Put("k/x", b""),
            DeletePrefix("k/"),
            *new,
            *large,
            Put("owner", b""),
            Delete("k/0000"),
        ]
        assert await store.commit({"owner": ABSENT}, writes)
        expected = {put.key: put.value for put in [*new[1:], *large]}
        assert {entry.key: entry.value for entry in await store.scan("k/")} == expected
        last = {event.key: event for event in events}
        assert {key: it.value for key, it in last.items() if isinstance(it, Entry)} == expected
        assert not await store.commit({"owner": ABSENT}, [DeletePrefix("k/"), *new])
        assert await store.count("k/") == len(expected)

    run(scenario)
