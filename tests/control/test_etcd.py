"""What an etcd store must do beyond the contract of every store."""

import asyncio
import contextlib
import json
import subprocess
import urllib.request

import pytest

from ctrlplane._server.store import etcd_cluster, open_store
from ctrlplane._server.store.interface import ABSENT, Delete, Put, StoreError
from tests.support.etcd import Etcd
from tests.support.waiting import eventually

from .support import TIMEOUT


def run(scenario, *urls):
    async def main():
        async with contextlib.AsyncExitStack() as stack:
            stores = [await open_store(url) for url in urls]
            for store in stores:
                stack.push_async_callback(store.close)
            await asyncio.wait_for(scenario(*stores), TIMEOUT)

    asyncio.run(main())


def test_one_of_two_racing_commits_wins_and_both_replicas_see_it(etcd):
    async def scenario(*stores):
        received = [[], []]
        for store, events in zip(stores, received, strict=True):
            await store.subscribe("k/", events.extend)
        for key in (f"k/{index}" for index in range(20)):
            won = await asyncio.gather(*(s.commit({key: ABSENT}, [Put(key, b"")]) for s in stores))
            assert sorted(won) == [False, True]
            assert received[0][-1].key == received[1][-1].key == key
        await stores[0].commit({}, [Delete(key)])
        await stores[1].sync()
        assert received[1][-1] == Delete(key)

    run(scenario, *[etcd.url()] * 2)


def test_a_watch_that_missed_compacted_history_lists_the_difference(etcd, monkeypatch):
    may_watch, stream = asyncio.Event(), etcd_cluster.Cluster.stream

    @contextlib.asynccontextmanager
    async def delayed_stream(*arguments):
        await may_watch.wait()
        async with stream(*arguments) as lines:
            yield lines

    async def scenario(writer, late):
        events = []
        await writer.subscribe("k/", lambda _: None)
        await writer.commit({}, [Put("k/kept", b""), Put("k/gone", b"")])
        monkeypatch.setattr(etcd_cluster.Cluster, "stream", delayed_stream)
        await late.subscribe(
            "k/", events.extend
        )  # Its watch cannot connect until `may_watch` is set.
        events.clear()
        await writer.commit({}, [Delete("k/gone")])
        await writer.commit({}, [Put("k/new", b"")])
        new = await writer.get("k/new")
        etcd.post(0, "/v3/kv/compaction", {"revision": new.revision, "physical": True})
        may_watch.set()
        await late.sync()
        assert events == [Delete("k/gone"), new]

    run(scenario, *[etcd.url()] * 2)


def test_another_schema_version_is_refused(etcd):
    url = etcd.url()
    run(lambda store: store.commit({}, [Put("version", b"9")]), url)
    with pytest.raises(StoreError, match=r"version 9 .* version 1"):
        run(None, url)


def test_a_dead_member_is_skipped_and_a_dead_cluster_is_named(etcd, closed_port, monkeypatch):
    dead = f"etcd://127.0.0.1:{closed_port}"
    run(lambda store: store.get("k"), etcd.url().replace("etcd://", f"{dead},"))
    monkeypatch.setattr(etcd_cluster, "_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(StoreError, match=f"etcd does not answer at .*{closed_port}"):
        run(None, dead)


@pytest.mark.parametrize("url", ["etcd://", "etcd://host:port", "etcd://user:s3cret@host"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(ValueError, match="etcd") as caught:
        run(None, url)
    assert "s3cret" not in str(caught.value)


def test_an_etcd_without_its_gateway_is_told_to_enable_it(tmp_path, monkeypatch):
    """A configuration file, unlike flags, leaves the gateway of etcd 3.4 off by default."""

    def answers():
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with contextlib.suppress(OSError), direct.open(f"{client}/version", timeout=TIMEOUT):
            return True

    monkeypatch.setattr(etcd_cluster, "_TIMEOUT_SECONDS", 0)
    with contextlib.closing(Etcd()) as etcd:
        client, peer = f"http://{etcd.clients[0]}", f"http://{etcd.reserve()}"
        settings = {
            "data-dir": str(tmp_path / "data"),
            "listen-client-urls": client,
            "advertise-client-urls": client,
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": f"default={peer}",
            "heartbeat-interval": 10,
            "election-timeout": 50,
            "enable-grpc-gateway": False,
        }
        (file := tmp_path / "etcd.json").write_text(json.dumps(settings))
        process = subprocess.Popen(["etcd", "--config-file", file], stderr=subprocess.DEVNULL)
        etcd.enter_context(process)
        etcd.callback(process.kill)
        eventually(answers, "etcd answering")
        with pytest.raises(StoreError, match="enable-grpc-gateway: true"):
            run(None, etcd.url())
