"""Nothing grows for ever, and replacing a link fails nothing."""

import gc
import threading

import numpy as np
import pytest

import meshrdma
from meshrdma import InboxFull, PeerUnavailable, TransferCancelled
from meshrdma._links import reconciler_table
from meshrdma._messaging import send_queue
from meshrdma._testing import Hooks
from tests.conformance.pair import MIB
from tests.support.waiting import DEADLINE, IN_LAB, eventually


def known_to(agent):
    gc.collect()
    return set(agent.stats()["peers"]) | set(Hooks(agent).peers())


@pytest.mark.parametrize("ending", ["leaves", "is disconnected"])
def test_a_peer_is_forgotten_with_the_last_handle_on_it(mesh, ending):
    agent, target = mesh.agent(), mesh.target()
    target.register("x", 8)
    remote = agent.remote(target.alias, "x")
    remote.read().wait(DEADLINE)
    if ending == "is disconnected":
        agent.disconnect(target.alias)
    target.run(lambda it: it.agent.shutdown())
    with pytest.raises(PeerUnavailable):
        remote.read().wait(DEADLINE)
    eventually(
        lambda: not Hooks(agent).peers()[target.alias].is_wanted,
        "noticing that it left",
    )
    del remote
    eventually(lambda: not known_to(agent), "forgetting the peer")
    with pytest.raises(PeerUnavailable) as caught:
        agent.remote(target.alias, "x")
    assert not isinstance(caught.value, TimeoutError)


def test_only_the_latest_declared_peers_that_left_are_awaited(mesh, monkeypatch):
    monkeypatch.setattr(reconciler_table, "_DEPARTED_PEERS_AWAITED", 1)
    agent = mesh.agent()
    for _ in range(3):
        with mesh.agent() as other:
            agent.connect_to(other.alias).wait(DEADLINE)
        eventually(lambda it=other: not Hooks(agent).peers()[it.alias].is_listed)
    eventually(lambda: known_to(agent) == {other.alias}, "forgetting the others")


def test_queued_lookups_share_their_requests_for_a_peers_record(mesh):
    agent, requests, answer = mesh.agent(), [], threading.Event()

    def lookup(alias):
        requests.append(alias)
        answer.wait(DEADLINE)

    Hooks(agent).replace_lookups(lookup)
    lookups = [agent.remote_async("absent", "x", timeout=0.5) for _ in range(50)]
    eventually(lambda: requests)
    answer.set()
    assert all(isinstance(each.exception(DEADLINE), TransferCancelled) for each in lookups)
    assert len(requests) < 10


def test_unread_active_messages_have_a_cap_over_all_peers(mesh, monkeypatch, caplog):
    monkeypatch.setenv("MESHRDMA_UNREAD_MIB", "5")
    agent, outcomes = mesh.agent(), []
    me = agent.alias

    def notify_and_leave(it):
        errors = [it.agent.notify(me, bytes(MIB - 256)).exception(DEADLINE) for _ in range(3)]
        it.agent.shutdown()
        return [type(error) for error in errors]

    for _ in range(2):
        outcomes += mesh.target().run(notify_and_leave)
    assert outcomes == [type(None)] * 5 + [InboxFull]
    assert (agent.stats()["unread_bytes"], agent.stats()["refused"]) == (5 * MIB, 1)
    eventually(lambda: "MESHRDMA_UNREAD_MIB" in caplog.text, "the warning")
    assert len(agent.poll_notifications()) == 5
    assert mesh.target().run(notify_and_leave) == [type(None)] * 3


def test_cancelling_what_is_queued_does_no_work_for_the_rest_of_the_queue(pair, monkeypatch):
    comparisons = []
    monkeypatch.setattr(send_queue._Entry, "__eq__", lambda *both: comparisons.append(both))
    queued = [pair.agent.notify("absent", b"") for _ in range(100)]
    assert all(transfer.cancel() for transfer in reversed(queued))
    assert len(comparisons) < len(queued)


def test_ending_many_large_sends_starts_no_thread_for_each(pair, monkeypatch):
    message, started, start = np.zeros(MIB + 1, np.uint8), [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda it: (started.append(it), start(it)))
    sends = [pair.agent.send(pair.peer, message) for _ in range(20 if IN_LAB else 300)]
    assert all(send.cancel() for send in sends)
    assert not meshrdma.wait(sends, DEADLINE)[1]
    assert all(isinstance(send.exception(), TransferCancelled) for send in sends)
    assert len(started) < 5


@pytest.mark.parametrize("busy_end", ["here", "there"])
def test_replacing_a_link_behind_a_long_transfer_fails_no_other(mesh, busy_end):
    timeout = 8 if IN_LAB else 0.6
    pair = mesh.pair(timeout=timeout)
    regions, small, me = pair.regions(MIB), pair.regions(8), pair.agent.alias
    name, old_link = regions.name, pair.link_id()

    def read_endlessly(it):
        handles = it.agent.get_handle(name), it.agent.get_handle(name, me)
        it.long = it.agent.read(me, [(*handles, 0, 0, MIB)] * (20_000 if IN_LAB else 200_000))

    if busy_end == "here":
        long = regions.submit_endless("read")
    else:
        pair.target.run(read_endlessly)
    pair.renew()
    waiting = [small.submit("read", [(0, 0, 8)]), pair.agent.notify(pair.peer, b"")]
    assert not meshrdma.wait(waiting, 2.5 * timeout)[0]
    assert long.cancel() if busy_end == "here" else pair.target.run(lambda it: it.long.cancel())
    assert [transfer.exception(DEADLINE) for transfer in waiting] == [None, None]
    assert pair.link_id() != old_link
