"""Agents without a control plane: who is known under which alias, and peers that go."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from meshrdma import (
    ConnectTimeout,
    MeshError,
    PeerUnavailable,
    TransportUnavailable,
    weights,
)
from meshrdma._links import contact_book
from meshrdma._testing import Hooks
from tests.agent.support import check_reads
from tests.agent.test_contacts import fields_of
from tests.support.mesh import Mesh
from tests.support.waiting import DEADLINE, eventually

PATIENT = {"timeout": 10 * DEADLINE}  # What fails within DEADLINE has not waited for the timeout.


@pytest.fixture
def mesh():
    with Mesh(None) as mesh:
        yield mesh


@pytest.fixture
def members(ctrl_url, mesh):
    with Mesh(ctrl_url) as members:
        members.scope = mesh.scope
        yield members


@pytest.fixture
def agent(mesh):
    return mesh.agent(**PATIENT)


def holding(agent, number):
    agent.register_tensor("number", np.array([number]))
    return agent


def number_at(agent, peer):
    return agent.remote_async(peer, "number").wait(DEADLINE).read().wait(DEADLINE).item()


def assert_gone(agent, contact, cause):
    connection = agent.connect_to(contact)
    peer = connection.peer_alias
    for call in (
        lambda: connection.wait(DEADLINE),
        lambda: number_at(agent, peer),
        lambda: agent.notify(peer, b"").wait(DEADLINE),
        lambda: agent.recv(peer, bytearray(1)).wait(DEADLINE),
    ):
        with pytest.raises(PeerUnavailable, match=cause) as caught:
            call()
        assert not isinstance(caught.value, TimeoutError)
    eventually(lambda: peer not in Hooks(agent).peers(), "forgetting the peer")
    assert connection.state == "failed"


def test_both_may_dial_at_once(mesh):
    with ThreadPoolExecutor(2) as pool:
        for _ in range(10):
            one, two = mesh.agent(), mesh.agent()
            start = threading.Barrier(2, timeout=DEADLINE)

            def dial(agent, other, start=start):
                start.wait()
                peer = agent.connect_to(other.contact).peer_alias
                agent.notify(peer, b"hello").wait(DEADLINE)
                return agent.next_notification().wait(DEADLINE).peer

            assert list(pool.map(dial, (one, two), (two, one))) == [two.alias, one.alias]


def test_repeating_a_contact_needs_no_other_thread_and_keeps_the_link(mesh, agent):
    other, release = mesh.agent(), threading.Event()
    connection = agent.connect_to(other.contact).wait(DEADLINE)
    link = Hooks(agent).peers()[other.alias].link
    with ThreadPoolExecutor(1) as pool:
        Hooks(agent).post_to_event_loop(lambda: release.wait(2 * DEADLINE))
        try:
            assert pool.submit(agent.connect_to, other.contact).result(DEADLINE) == connection
        finally:
            release.set()
    assert Hooks(agent).peers()[other.alias].link == link


def test_a_peer_that_went_before_the_first_dial_fails_at_once(mesh, agent):
    gone = mesh.agent("prefill")
    gone.shutdown()
    assert_gone(agent, gone.contact, "nothing listens")
    successor = holding(mesh.agent("prefill", port=fields_of(gone.contact).port), 2)
    assert_gone(agent, gone.contact, "another agent answers")
    assert Hooks(successor).peers() == {}
    assert number_at(agent, agent.connect_to(successor.contact).peer_alias) == 2


def test_a_stream_of_requests_does_not_hide_that_a_peer_is_gone(mesh, agent):
    gone = mesh.agent()
    gone.shutdown()
    lookups = [
        agent.remote_async(agent.connect_to(gone.contact).peer_alias, "number") for _ in range(300)
    ]
    assert {type(lookup.exception(DEADLINE)).__name__ for lookup in lookups} == {"PeerGone"}


@pytest.mark.parametrize("dials", [True, False])
def test_either_end_notices_a_departure_and_then_keeps_nothing_running(mesh, agent, dials):
    events, other = queue.Queue(), holding(mesh.agent(), 1)
    agent.on_peer(lambda *event: events.put(event))
    (agent.connect_to(other.contact) if dials else other.connect_to(agent.contact)).wait(DEADLINE)
    assert events.get(timeout=DEADLINE) == (other.alias, "joined")
    assert number_at(agent, other.alias) == 1
    Hooks(agent).break_link(other.alias)
    assert number_at(agent, other.alias) == 1
    assert events.empty()
    other.shutdown()
    assert events.get(timeout=DEADLINE) == (other.alias, "lost")
    eventually(lambda: not Hooks(agent).peers(), "forgetting the peer")
    assert agent.stats()["peers"] == {}
    with pytest.raises(PeerUnavailable, match="nothing listens"):
        number_at(agent, other.alias)


def test_only_the_latest_contacts_and_those_in_use_are_remembered(mesh, agent, monkeypatch):
    monkeypatch.setattr(contact_book, "CONTACTS_REMEMBERED", 3)
    live, gone = mesh.agent(), [mesh.agent() for _ in range(4)]
    agent.connect_to(live.contact).wait(DEADLINE)
    for each in gone:
        each.shutdown()
        assert_gone(agent, each.contact, "nothing listens")
    for each in gone[:2]:
        with pytest.raises(ValueError, match="neither a contact nor"):
            agent.connect_to(each.alias)
    agent.connect_to(live.alias).wait(DEADLINE)
    assert_gone(agent, gone[0].contact, "nothing listens")


@pytest.mark.parametrize("dials", [True, False])
def test_a_later_run_does_not_wait_for_a_frozen_one(mesh, agent, dials):
    frozen = mesh.target("prefill", transports=["tcp"])
    agent.connect_to(frozen.contact).wait(DEADLINE)
    frozen.freeze()
    later = holding(mesh.agent("prefill"), 2)
    (agent.connect_to(later.contact) if dials else later.connect_to(agent.contact)).wait(DEADLINE)
    assert number_at(agent, agent.connect_to(later.contact).peer_alias) == 2


def test_live_agents_with_one_alias_are_told_apart(mesh):
    agent, earlier, later = (holding(mesh.agent("same"), number) for number in range(3))
    reader = mesh.agent()
    assert reader.connect_to(later.contact).wait(DEADLINE).peer_alias == "same"
    link = Hooks(reader).peers()["same"].link
    qualified = reader.connect_to(earlier.contact).peer_alias
    assert qualified.startswith("same@")
    assert [number_at(reader, peer) for peer in (qualified, "same")] == [1, 2]
    agent.notify(agent.connect_to(reader.contact).peer_alias, b"").wait(DEADLINE)
    assert number_at(reader, reader.next_notification().wait(DEADLINE).peer) == 0
    assert Hooks(reader).peers()["same"].link == link
    assert number_at(agent, agent.connect_to(later.contact).peer_alias) == 2


def test_a_disconnected_peer_is_refused_until_it_is_connected_again(mesh, agent):
    other = holding(mesh.agent(**PATIENT), 1)
    holding(agent, 0).connect_to(other.contact).wait(DEADLINE)
    theirs = other.connect_to(agent.contact).wait(DEADLINE)
    agent.disconnect(other.alias)
    with pytest.raises(PeerUnavailable):
        number_at(other, agent.alias)
    # Until the refused end sees its link close, `wait` finds that link.
    eventually(lambda: theirs.state != "connected", "the end of the link")
    assert_gone(other, agent.contact, "disconnected")
    with pytest.raises(PeerUnavailable, match="was disconnected"):
        number_at(agent, other.alias)
    agent.connect_to(other.alias, transport="tcp").wait(DEADLINE)
    assert number_at(other, agent.alias) == 0
    assert other.query_connection(agent.alias).transport == "tcp"


def test_peers_with_no_common_transport_say_so_and_stop_dialling(mesh):
    one, two = (mesh.agent(transports=[name], timeout=0.1) for name in ("local", "tcp"))
    connections = [one.connect_to(two.contact), two.connect_to(one.contact)]
    with pytest.raises(TransportUnavailable):
        connections[0].wait(DEADLINE)
    eventually(lambda: not (Hooks(one).peers() or Hooks(two).peers()), "the end of the dialling")
    assert [it.state for it in connections] == ["failed", "failed"]


def test_a_receive_may_wait_for_a_peer_that_has_yet_to_dial(mesh, agent):
    arrival = agent.recv("client", buffer := bytearray(2))
    client = mesh.agent("client")
    client.send(client.connect_to(agent.contact).peer_alias, b"hi").wait(DEADLINE)
    arrival.wait(DEADLINE)
    assert buffer == b"hi"
    with pytest.raises(ConnectTimeout, match="no peer with that alias has dialled"):
        mesh.agent(timeout=0.05).remote("nobody", "number")


def test_a_contact_does_not_take_an_alias_that_is_linked_through_the_control_plane(mesh, members):
    member, _ = members.agent(), holding(members.agent("prefill"), 1)
    assert number_at(member, "prefill") == 1
    peer = member.connect_to(holding(mesh.agent("prefill"), 2).contact).peer_alias
    assert [number_at(member, it) for it in ("prefill", peer)] == [1, 2]


def test_members_may_use_both_a_contact_and_the_control_plane(members):
    member, first = members.agent(**PATIENT), holding(members.agent("prefill"), 1)
    assert number_at(member, "prefill") == 1
    link = Hooks(member).peers()["prefill"].link
    assert member.connect_to(first.contact).wait(DEADLINE).peer_alias.startswith("prefill@")
    assert Hooks(member).peers()["prefill"].link == link
    check_reads(first, member)
    first.shutdown()
    assert_gone(member, first.contact, "nothing listens")
    holding(members.agent("prefill"), 2)
    assert number_at(member, "prefill") == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda agent: agent.list_agents(),
        lambda agent: agent.list_mem_keys("other"),
        lambda agent: agent.get_resource("other"),
        lambda agent: agent.announce("topic", 1),
        lambda agent: agent.announcements("topic"),
        lambda agent: agent.on_command("name", print),
        lambda agent: weights.publish(agent, "policy", {"w": np.eye(2)}, version=1).wait(DEADLINE),
        lambda agent: weights.pull(agent, "policy"),
        lambda agent: weights.latest(agent, "policy"),
    ],
)
def test_what_needs_a_control_plane_says_so(agent, call):
    with pytest.raises(MeshError, match="a direct agent has none"):
        call(agent)


def test_an_agent_describes_itself(mesh):
    agent = holding(mesh.agent(labels={"role": "decode"}), 1)
    agent.set_status({"ready": True})
    resource = agent.get_resource()
    assert agent.list_mem_keys() == resource["memory_keys"] == ["number"]
    assert (resource["labels"], resource["status"]) == ({"role": "decode"}, {"ready": True})
    assert resource["alias"] == agent.alias != mesh.agent().alias
