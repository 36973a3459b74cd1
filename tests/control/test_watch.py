"""What a watch reports, and how it ends."""

import asyncio
import signal
import socket
import time
from unittest.mock import ANY

import pytest

from ctrlplane._client.http.endpoint import endpoints_of
from ctrlplane._client.http.pool import Pool
from ctrlplane._client.membership import Membership
from ctrlplane._client.watch import Watch
from ctrlplane._schema.errors import LeaseLost, Replaced, Unreachable
from ctrlplane._schema.models import Changes, ConnectionSpec, PeerView
from ctrlplane._schema.protocol import Caller, JoinRequest, WatchRequest
from ctrlplane._server.services import watchers
from ctrlplane._server.services.registry import Registry
from ctrlplane._server.store import MEMORY_URL, open_store
from tests.support.waiting import eventually

from .support import TIMEOUT, Follower, owner_of, record, regions, specs


def test_the_snapshot_covers_declared_connections_in_both_directions(join, follow):
    me = join("me", specs("wanted", "absent"))
    join("wanted")
    join("caller", Changes(specs={"me": ConnectionSpec(qp_num=4)}))
    join("stranger", specs("wanted"))
    assert follow(me).snapshot == {
        "absent": PeerView("absent", None, None),
        "caller": PeerView("caller", me.lookup("caller"), ConnectionSpec(qp_num=4), serial=ANY),
        "wanted": PeerView("wanted", me.lookup("wanted"), None, serial=ANY),
    }
    assert set(follow(me, everyone=True).snapshot) == {"absent", "caller", "wanted", "stranger"}


def test_a_declared_peer_is_followed_through_its_runs(join, follow):
    me = join("me")
    follower = follow(me)
    me.update(specs("peer"))
    assert follower.views() == {"peer": PeerView("peer", None, None)}
    join("peer")
    first = follower.views()["peer"].record
    successor = join("peer", replace=True)
    assert follower.views()["peer"].record.run != first.run
    successor.leave(TIMEOUT)
    assert follower.views() == {"peer": PeerView("peer", None, None)}


def test_a_removed_spec_sends_a_last_view_and_then_nothing(connect, join, follow):
    me, peer = join("me"), join("peer")
    follower = follow(me)
    peer.update(specs("me"))
    assert follower.views()["peer"].spec == ConnectionSpec()
    peer.update(Changes(specs={"me": None}))
    assert follower.views() == {"peer": PeerView("peer", me.lookup("peer"), None, serial=ANY)}
    peer.leave(TIMEOUT)
    join("stranger")
    me.update(specs("marker"))
    assert list(follower.views()) == ["marker"]


def test_everyone_means_other_agents_of_the_scope_and_not_their_regions(connect, join, follow):
    me, peer = join("me"), join("peer", specs("me"))
    follower = follow(me, everyone=True)
    peer.update(regions("r"))
    peer.heartbeat()
    join("foreign", specs("me"), via=connect(scope="other"))
    join("newcomer")
    assert list(follower.views()) == ["newcomer"]
    peer.leave(TIMEOUT)
    assert follower.views() == {"peer": PeerView("peer", None, None)}


def test_a_watch_outlasts_a_repeated_join(client, follow):
    member, mine = Membership(client, timeout=TIMEOUT), record("me")
    member.join(mine, Changes())
    follower = follow(member)
    member.join(mine, specs("peer"))
    assert list(follower.views()) == ["peer"]


def test_a_large_batch_arrives_whole(join, follow):
    peers = [f"peer-{number:05}" for number in range(5000)]
    assert list(follow(join("me", specs(*peers))).snapshot) == peers


def test_replacement_ends_the_watch(join, follow):
    old = join("me")
    follower = follow(old)
    join("me", replace=True)
    assert isinstance(follower.step(), Replaced)
    with pytest.raises(Replaced):
        next(old.watch(everyone=False))


def test_keep_alives_hold_an_idle_watch_until_its_lease_ends(start, connect, join, follow):
    member = join("me", via=connect(start(lease=0.5)))
    follower = follow(member)
    until = time.monotonic() + 0.8  # With the last lease, this outlasts the read timeout of 1 s.
    eventually(lambda: member.heartbeat() or time.monotonic() > until)
    assert isinstance(follower.step(), LeaseLost)


def test_a_stopping_server_ends_the_watch_promptly(server, join, follow):
    follower = follow(join("me"))
    began = time.monotonic()
    server.close()
    assert isinstance(follower.step(), Unreachable)
    assert time.monotonic() - began < 2


def test_a_frozen_server_is_noticed_and_does_not_block_close(spawn, connect, join, follow):
    server = spawn("--port", 0, "--lease", 1)
    member = join("me", via=connect(server), timeout=60)
    closed, abandoned = follow(member), follow(member)
    server.process.send_signal(signal.SIGSTOP)
    unanswered = follow(member, wait=False)
    eventually(unanswered.watch.descriptors)
    for follower in (closed, unanswered):
        follower.close()
        assert follower.step() is None
    assert isinstance(abandoned.step(), Unreachable)


@pytest.mark.parametrize("phase", ["connect", "handshake"])
def test_close_interrupts_dialling(stack, phase):
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
    if phase == "connect":  # A full backlog leaves the next connect pending.
        stack.enter_context(socket.create_connection(listener.getsockname()))
    url = f"https://127.0.0.1:{listener.getsockname()[1]}"
    request = WatchRequest(Caller("s", "me", "run", "owner" * 4))
    follower = Follower(Watch(Pool(endpoints_of(url, None)), lambda: (request, 60), 60))
    stack.callback(follower.close)
    eventually(follower.watch.descriptors)
    if phase == "handshake":
        assert stack.enter_context(listener.accept()[0]).recv(1)
    follower.close()
    assert follower.step() is None
    assert follower.watch.descriptors() == []


def test_a_watch_closed_before_iteration_sends_nothing(server, join):
    watch = join("me").watch(everyone=True)
    server.close()
    watch.close()
    assert list(watch) == []


def test_an_unread_watch_coalesces_and_is_ended_when_too_far_behind(monkeypatch):
    monkeypatch.setattr(watchers, "MAX_WATCH_BACKLOG", 2)

    async def scenario():
        store = await open_store(MEMORY_URL)
        registry = Registry(store, 60)
        await registry.start()

        async def join(alias, **labels):
            mine = record(alias, **labels)
            caller = Caller("s", alias, mine.run, owner_of(alias))
            await registry.join(JoinRequest(caller, mine, replace=True))
            return caller

        async with registry.watch(await join("me"), everyone=True) as (watcher, _):
            for generation in "12345":
                await join("peer", generation=generation)
            (view,) = (await watcher.next_batch(TIMEOUT)).views
            assert view.record.labels == {"generation": "5"}
            for alias in "abc":
                await join(alias)
            with pytest.raises(Unreachable, match="behind"):
                await watcher.next_batch(TIMEOUT)
        await store.close()

    asyncio.run(scenario())
