"""The history of joins, leaves, losses and link failures, and the agents that are shown as lost."""

import asyncio
import functools
import json
import time

import httpx
import pytest

import ctrlplane
from ctrlplane._client.membership import Membership
from ctrlplane._schema.models import Changes, LinkFailure, Report
from ctrlplane._server.embedded import ServerThread
from ctrlplane._server.services import history
from ctrlplane._server.settings import Settings
from ctrlplane._server.state import keys
from ctrlplane._server.store import open_store
from tests.control.support import record
from tests.fleet.simulated import join
from tests.fleet.support import command, dashboard, links_of
from tests.support.waiting import DEADLINE, eventually


def kinds(client, alias=None):
    return [event["kind"] for event in client.events(alias, limit=10_000)]


def lost(client):
    return [row["alias"] for row in dashboard(client)["lost"]["rows"]]


def test_a_kill_is_a_loss_and_a_link_failure_and_a_shutdown_is_neither(fleet):
    mesh, client = fleet
    began = time.time()
    survivor, victim = mesh.agent("survivor"), mesh.target("victim")
    survivor.connect_to("victim").wait(DEADLINE)
    for transport in ("local", "tcp"):
        polite = mesh.agent(transport, transports=[transport])
        survivor.connect_to(transport).wait(DEADLINE)
        eventually(functools.partial(links_of, [polite]), "the end that must say goodbye")
        polite.shutdown()
    victim.register("data", 8)
    survivor.remote("victim", "data")  # Both ends have now set the link up.
    victim.await_watch(client)
    victim.kill()
    eventually(lambda: sorted(kinds(client, "victim")) == ["joined", "link-failed", "lost"])
    assert kinds(client, "local") == kinds(client, "tcp") == ["joined", "left"]
    events = {event["kind"]: event for event in client.events("victim")}
    assert "killed" in events["lost"]["reason"]
    failure = events["link-failed"]
    assert (failure["alias"], failure["peer"], failure["transport"]) == (
        "survivor",
        "victim",
        "local",
    )
    assert began < events["joined"]["time"] < failure["time"] < events["lost"]["time"] < time.time()
    assert lost(client) == ["victim"]
    with ctrlplane.Client(mesh.url, mesh.scope) as other_replica:
        assert other_replica.events() == client.events()
    metrics = httpx.get(f"{client.url}/metrics", trust_env=False).text
    assert f'meshrdma_agents_lost{{scope="{mesh.scope}"}} 1.0' in metrics

    mesh.agent("victim").shutdown()
    assert not lost(client)
    assert kinds(client, "victim")[-3:] == ["lost", "joined", "left"]


def test_the_command_lists_events_as_text(client, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")  # Even a narrow terminal gets one line for each.
    monkeypatch.setenv("COLUMNS", "60")
    assert "no events" in command(client, "events").stdout
    join(client, record("[red]odd"))
    member = join(client, record("twice"))
    Membership(client, timeout=DEADLINE).join(record("twice"), Changes(), replace=True)
    member.leave(DEADLINE)  # It no longer has the alias, so this is no event.
    heading, odd, *rest = command(client, "events").stdout.splitlines()
    assert heading.split() == ["TIME", "EVENT", "AGENT", "HOST", "PEER", "REASON"]
    assert odd.split()[1:4] == ["joined", "[red]odd", "testhost"]
    assert [line.split()[1] for line in rest] == ["joined", "replaced", "joined"]
    assert "did you mean 'twice'?" in command(client, "events", "twise").stdout
    listed = json.loads(command(client, "events", "twice", "--limit", 2, "--json").stdout)
    assert listed == client.events()[-2:]
    with pytest.raises(ValueError, match="limit"):
        client.events(limit=0)


def test_a_lease_that_runs_out_is_recorded_once_by_two_replicas(etcd):
    settings = Settings(store=etcd.url(), lease=1)
    with (
        ServerThread(settings) as one,
        ServerThread(settings) as other,
        ctrlplane.Client(one.url) as client,
        ctrlplane.Client(other.url) as reader,
    ):
        members = [join(client, record(f"silent-{index}")) for index in range(45)]
        eventually(lambda: len(lost(reader)) == len(members))
        assert sorted(kinds(reader)) == ["joined"] * 45 + ["lost"] * 45
        assert client.events() == reader.events()
        assert "no heartbeat for 1 s" in reader.events()[-1]["reason"]


@pytest.mark.parametrize("kind", ["sqlite", "etcd"])
def test_a_restart_keeps_the_history_and_loses_only_who_stays_away(kind, request, tmp_path):
    etcd = request.getfixturevalue("etcd") if kind == "etcd" else None
    settings = Settings(store=etcd.url() if etcd else f"sqlite:///{tmp_path}/state.db", lease=2)
    with ServerThread(settings) as server:
        client = ctrlplane.Client(server.url)
        join(client, record("gone")).leave(DEADLINE)
        faithful = join(client, mine := record("faithful"))
        join(client, record("dead"))
        before, settings.port = client.events(), int(server.url.rpartition(":")[2])
    if etcd:
        eventually(lambda: not has_agents(settings.store), "the end of the leases")
    with client, ServerThread(settings):
        assert client.events() == before
        assert dashboard(client)["counts"]["missing"] == (2 if etcd else 0)
        faithful.join(mine, Changes())
        eventually(lambda: faithful.heartbeat() or lost(client) == ["dead"])
        assert client.events()[:-1] == before


def has_agents(url):
    async def count():
        store = await open_store(url)
        try:
            return await store.count(keys.AGENTS)
        finally:
            await store.close()

    return asyncio.run(count())


def test_a_loss_leaves_the_view_in_time_and_stays_in_the_history(monkeypatch):
    monkeypatch.setattr(history, "LOST_SECONDS", 1.0)
    with ServerThread(Settings(lease=0.1)) as server, ctrlplane.Client(server.url, "a") as client:
        join(client, record("silent"))
        eventually(lambda: lost(client))
        eventually(lambda: not lost(client))
        assert kinds(client) == ["joined", "lost"]
        assert dashboard(client)["scopes"] == ["a"]


def test_the_history_is_bounded_and_link_failures_push_out_no_agent(monkeypatch):
    monkeypatch.setattr(history, "MOST_KEPT", 30)
    with ServerThread(Settings(lease=600)) as server, ctrlplane.Client(server.url) as client:
        for index in range(100):
            join(client, record(f"brief-{index}")).leave(DEADLINE)
        flapping = join(client, record("flapping"))
        failures = [LinkFailure(serial, "peer", "tcp", str(serial)) for serial in range(1, 101)]
        for count in range(20, 101, 20):  # Each report repeats the earlier failures.
            flapping.heartbeat(Report(count, failures=failures[:count]))
            eventually(lambda last=str(count): client.events(limit=1)[0]["reason"] == last)
        eventually(lambda: kinds(client).count("link-failed") == kinds(client).count("left") == 40)
        assert kinds(client, "brief-99") == ["joined", "left"]
        assert not kinds(client, "brief-0")
