"""Requests that overlap while a SQLite file is slow or full."""

import asyncio
import concurrent.futures
import sqlite3
import threading
import time
from contextlib import contextmanager

import pytest

from ctrlplane._client.membership import Membership
from ctrlplane._schema.errors import CommandFailed, Unreachable
from ctrlplane._schema.models import Changes
from ctrlplane._schema.protocol import Caller, JoinRequest
from ctrlplane._server.services import reconnect_grace
from ctrlplane._server.services.registry import Registry
from ctrlplane._server.state import keys
from ctrlplane._server.store import MEMORY_URL, open_store, sqlite_tables
from tests.support.waiting import eventually

from .support import TIMEOUT, owner_of, post, record, regions


@pytest.fixture
def lease():
    return 60


@pytest.fixture(autouse=True)
def server(start, tmp_path, lease):
    return start(store=f"sqlite:///{tmp_path}/store.db", lease=lease)


@contextmanager
def holding(statement):
    """Make a statement of the store wait until the block ends. The event says that it has begun."""
    reached, released, run = threading.Event(), threading.Event(), getattr(sqlite_tables, statement)

    def held(*args):
        reached.set()
        released.wait(TIMEOUT)
        return run(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sqlite_tables, statement, held)
        try:
            yield reached
        finally:
            released.set()


def fail_for(seconds, request):
    """Repeat a request while the disk is full, as an agent would."""

    def full(*_):
        raise sqlite3.OperationalError("database or disk is full")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sqlite_tables, "apply", full)
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            with pytest.raises(Unreachable, match="disk is full"):
                request()
            time.sleep(0.02)


def give_time(future):
    """Let a request get as far as it can while the store is held."""
    concurrent.futures.wait([future], timeout=0.25)


def test_a_restart_gets_its_alias_while_the_grace_period_is_synced(
    join, follow, threads, monkeypatch
):
    monkeypatch.setattr(reconnect_grace, "RECONNECT_SECONDS", 0.05)
    watch = follow(join("a"))
    with holding("apply") as reached:
        watch.close()
        assert reached.wait(TIMEOUT)
        give_time(restart := threads.submit(join, "a"))
    restart.result(TIMEOUT).heartbeat()


def test_a_heartbeat_counts_while_the_grace_period_is_synced(
    client, join, follow, threads, monkeypatch
):
    monkeypatch.setattr(reconnect_grace, "RECONNECT_SECONDS", 0.2)
    watch, witness = follow(member := join("a")), follow(join("dead"))
    with holding("apply") as reached:
        watch.close()
        assert reached.wait(TIMEOUT)
        give_time(beat := threads.submit(member.heartbeat))
    beat.result(TIMEOUT)
    witness.close()
    eventually(lambda: "dead" not in client.list_agents())
    assert client.list_agents() == ["a"]


@pytest.mark.parametrize(("sign_of_life", "slow_call"), [("heartbeat", "renew"), ("watch", "sync")])
def test_a_request_that_waits_for_the_store_until_after_its_grace_period_counts(
    monkeypatch, sign_of_life, slow_call
):
    """An etcd that is overloaded, or that elects a leader, holds requests up like this."""
    monkeypatch.setattr(reconnect_grace, "RECONNECT_SECONDS", 0.05)

    async def scenario(store, registry):
        async def watch(caller):
            async with registry.watch(caller, everyone=False):
                pass

        async def held(*arguments):
            await released.wait()
            return await call(*arguments)

        released, call, callers = asyncio.Event(), getattr(store, slow_call), []
        for mine in (record("alive"), record("dead")):
            callers.append(Caller("s", mine.alias, mine.run, owner_of(mine.alias)))
            await registry.join(JoinRequest(callers[-1], mine))
        for caller in callers:  # The last one's grace period ends last.
            await watch(caller)
        while await store.count(keys.GRACE_PERIODS) < 2:
            await asyncio.sleep(0)
        monkeypatch.setattr(store, slow_call, held)
        send = watch if sign_of_life == "watch" else registry.heartbeat
        request = asyncio.create_task(send(callers[0]))
        while "dead" in registry.cache.members("s"):
            await asyncio.sleep(0.005)
        assert list(registry.cache.members("s")) == ["alive"]
        released.set()
        await request

    async def main():
        registry = Registry(store := await open_store(MEMORY_URL), 60)
        await registry.start()
        try:
            await asyncio.wait_for(scenario(store, registry), TIMEOUT)
        finally:
            registry.stop()
            await store.close()

    asyncio.run(main())


@pytest.mark.parametrize("lease", [0.6])
def test_joins_that_a_full_disk_fails_keep_the_lease(client, lease):
    member, agent = Membership(client, timeout=TIMEOUT), record("a")
    member.join(agent, Changes())
    fail_for(1.3 * lease, lambda: member.join(agent, regions("x")))
    member.heartbeat()


@pytest.mark.parametrize("lease", [0.6])
def test_heartbeats_keep_the_lease_if_the_disk_fills_in_a_grace_period(join, follow, lease):
    watch = follow(member := join("a"))
    with holding("apply") as reached:
        watch.close()
        assert reached.wait(TIMEOUT)
    join("later")  # Its commit follows that of the grace period.
    fail_for(1.3 * lease, member.heartbeat)
    member.heartbeat()


def test_a_leave_withdraws_everything_although_its_agent_stops_waiting(
    server, client, join, threads
):
    member = join("a", Changes(announcements={"topic": 1}))
    with holding("apply") as reached:
        leaving = threads.submit(member.leave, TIMEOUT)
        assert reached.wait(TIMEOUT)
        client.close()
        assert "is closed" in str(leaving.exception(TIMEOUT))
        post(server, "/v1/search", {"at_least": 2, "wait": 0.05})  # The server sees the hang-up.
    eventually(lambda: not post(server, "/v1/announcements", {"topic": "topic"}).json()["by_peer"])


def test_an_edit_that_is_overtaken_while_regions_are_counted_is_dropped(client, join, threads):
    member = join("a")
    with holding("count") as reached:
        delayed = threads.submit(member.update, regions("x"))
        assert reached.wait(TIMEOUT)
        member._epoch += 1  # The agent gives up, and a proxy keeps the request open.
        member.update(Changes(regions={"x": None}))
    with pytest.raises(Unreachable, match="overtook"):
        delayed.result(TIMEOUT)
    assert not client.get_resource("a")["regions"]


def test_the_jobs_of_many_lost_agents_are_recovered_with_few_syncs(
    server, client, join, monkeypatch
):
    for number in range(20):
        join(f"a{number}")
    jobs, syncs, apply = client.broadcast("work"), [], sqlite_tables.apply
    monkeypatch.setattr(sqlite_tables, "apply", lambda *args: syncs.append(1) or apply(*args))
    with concurrent.futures.ThreadPoolExecutor(len(jobs)) as pool, holding("apply"):
        give_time([pool.submit(client.stop, alias) for alias in jobs][-1])
    for job in jobs.values():
        with pytest.raises(CommandFailed, match="never ran"):
            job.result(TIMEOUT)
    assert len(syncs) < len(jobs)
