"""Joining, publishing, leases and leaving, as one agent does them."""

import os
import time
from unittest.mock import ANY

import psutil
import pytest
from msgspec import structs

from ctrlplane._client.membership import Membership
from ctrlplane._schema.errors import AliasTaken, LeaseLost, Rejected, Replaced, Unreachable
from ctrlplane._schema.models import Changes, ConnectionSpec, Region
from ctrlplane._server.services import registry
from tests.support.waiting import eventually

from .support import TIMEOUT, post, record, regions, specs


@pytest.fixture
def member(client):
    return Membership(client, timeout=TIMEOUT)


def names(client, alias):
    return client.get_resource(alias)["memory_keys"]


def test_joining_again_replaces_what_was_published(client, member, follow):
    mine = record("a")
    joined = member.join(mine, Changes(regions("old").regions, {"b": ConnectionSpec()}))
    assert (joined.alias, joined.lease) == ("a", 60)
    assert member.join(mine, regions("new")).alias == "a"
    assert member.lookup("a") == structs.replace(mine, run=member.run, contact=ANY)
    assert member.lookup("b") is None
    assert names(client, "a") == ["new"]
    assert follow(member).snapshot == {}


def test_a_given_name_is_stable_and_never_reused(start, connect, member):
    mine = record("")
    alias = member.join(mine, Changes()).alias
    assert member.join(mine, Changes()).alias == alias
    assert member.lookup(alias).alias == alias
    elsewhere = Membership(connect(start()), timeout=TIMEOUT)
    assert elsewhere.join(record(""), Changes()).alias != alias


@pytest.mark.parametrize("name", ["a/b", ".", "..", " a b ", "%2F", "%", "?x=1&y#+", "名前😀"])
def test_any_printable_name_works(connect, join, follow, name):
    client = connect(scope=name)
    member = join(name, regions(name), via=client)
    member.update(specs(name + "/"))
    assert client.list_agents() == [name]
    assert names(client, name) == [name]
    assert member.lookup(name).alias == name
    assert list(follow(member).snapshot) == [name + "/"]


def test_a_slash_does_not_reach_into_another_agent(client, join):
    join("a/b", regions("c"))
    join("a", regions("b/c")).leave(TIMEOUT)
    assert names(client, "a/b") == ["c"]


def test_one_of_many_contenders_wins(join, client, threads):
    attempts = [threads.submit(join, "a", via=client) for _ in range(8)]
    outcomes = [type(attempt.exception(TIMEOUT)) for attempt in attempts]
    assert (outcomes.count(type(None)), outcomes.count(AliasTaken)) == (1, 7)


def test_a_replaced_agent_can_touch_nothing(client, join):
    old = join("a", regions("old"))
    join("a", regions("new"), replace=True)
    with pytest.raises(Replaced):
        old.heartbeat()
    with pytest.raises(Replaced):
        old.update(regions("late"))
    old.leave(TIMEOUT)
    assert names(client, "a") == ["new"]


def test_knowing_the_run_is_not_owning_it(client, join, member):
    member.run = join("a", regions("r")).run
    for alias in ("a", "b"):
        with pytest.raises(Rejected, match="owner secret"):
            member.join(record(alias), Changes(), replace=True)
    assert names(client, "a") == ["r"]


def test_leaving_removes_everything(client, join, follow, member):
    member.leave(TIMEOUT)  # Leaving before joining is harmless.
    member.join(record("a"), Changes(regions("r").regions, {"b": ConnectionSpec()}))
    member.leave(TIMEOUT)
    member.leave(TIMEOUT)
    with pytest.raises(LeaseLost, match="join again"):
        member.heartbeat()
    assert client.get_resource("a") is None
    assert follow(join("b")).snapshot == {}


def test_heartbeats_keep_an_agent_and_silence_drops_it(start, connect, join):
    client = connect(start(lease=0.5))
    beating, silent = join("beating", via=client), join("silent", via=client)
    eventually(lambda: beating.heartbeat() or client.list_agents() == ["beating"])
    with pytest.raises(LeaseLost):
        silent.update(regions("r"))


def test_an_empty_restart_asks_for_a_new_join(server, start, client, member):
    mine = record("a")
    member.join(mine, Changes())
    server.close()
    with pytest.raises(Unreachable):
        member.heartbeat()
    start(port=int(server.url.rpartition(":")[2]))
    with pytest.raises(LeaseLost):
        member.heartbeat()
    member.join(mine, regions("r"))
    assert names(client, "a") == ["r"]


def test_an_abandoned_update_cannot_undo_a_later_one(start, connect, join, tmp_path, sent):
    store = f"sqlite:///{tmp_path}/s.db"
    server = start(store=store)
    client = connect(server)
    member = join("a", via=client)
    server.close()
    with pytest.raises(Unreachable):
        member.update(regions("r"))
    delayed = sent[-1]
    start(store=store, port=int(server.url.rpartition(":")[2]))
    member.update(Changes(regions={"r": None}))
    response = post(server, "/v1/update", delayed)
    assert (response.status_code, "overtook" in response.text) == (503, True)
    assert names(client, "a") == []


def test_many_regions_go_in_one_request(client, join):
    many = [f"model.layers.{number:05}.weight" for number in range(12_000)]
    join("a").update(regions(*many))
    assert names(client, "a") == many


@pytest.mark.parametrize(
    "bad",
    [
        Region("other", 1, "rw"),
        Region("bad", -1, "rw"),
        Region("bad", 1, "rwx"),
        Region("bad", 1, "rw", shape=[1] * 65),
    ],
)
def test_a_bad_update_changes_nothing(client, join, bad):
    with pytest.raises(Rejected):
        join("a").update(Changes({**regions("good").regions, "bad": bad}))
    assert names(client, "a") == []


def test_limits_count_what_is_held_not_what_was_sent(client, join, monkeypatch):
    monkeypatch.setattr(registry, "MAX_REGIONS", 2)
    monkeypatch.setattr(registry, "MAX_SPECS", 2)
    member = join("a")
    for build in (regions, specs):
        with pytest.raises(Rejected, match="the limit is 2"):
            join("b", build("1", "2", "3"))
        for _ in range(3):
            member.update(build("1", "2"))
        with pytest.raises(Rejected, match=r"have 3 .* the limit is 2"):
            member.update(build("3"))
    member.update(Changes({"1": None, **regions("3").regions}, {"1": None, "3": ConnectionSpec()}))
    assert names(client, "a") == ["2", "3"]


def test_a_new_run_waits_for_the_reconnect_grace_period(join, follow):
    follow(join("a")).close()
    began = time.monotonic()
    successor = join("a", generation="2")
    assert time.monotonic() - began < 10  # The lease is 60 s.
    assert successor.lookup("a").labels == {"generation": "2"}


def test_a_heartbeat_or_a_watch_ends_the_reconnect_grace_period(client, join, follow):
    beating, rewatching, doubled, dead = map(join, ["beating", "rewatching", "doubled", "dead"])
    follow(doubled)
    for member in (beating, rewatching, doubled):
        follow(member).close()
    follow(dead).close()  # This one drops last, so its grace period ends after the others'.
    client.list_agents()  # The server notices the drops during this round trip.
    beating.heartbeat()
    follow(rewatching)
    eventually(lambda: "dead" not in client.list_agents())
    assert client.list_agents() == ["beating", "doubled", "rewatching"]


def test_descriptors_are_the_open_sockets(server, client, join, follow):
    member = join("a")
    follower = follow(member)
    port = int(server.url.rpartition(":")[2])
    dialled = [c.fd for c in psutil.Process().net_connections() if c.raddr and c.raddr.port == port]
    assert len(dialled) == 2
    assert sorted(member.descriptors()) == sorted(dialled)
    follower.close()
    client.close()
    assert member.descriptors() == []


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_closes_nothing_of_its_parent(server, client, join, follow):
    member = join("a")
    follower = follow(member)
    before = member.descriptors()
    if (pid := os.fork()) == 0:
        status = 1
        try:
            follower.watch.close()
            client.close()
            server.close()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(pid, 0)[1] == 0
    member.update(specs("b"))
    assert list(follower.views()) == ["b"]
    assert member.descriptors() == before
