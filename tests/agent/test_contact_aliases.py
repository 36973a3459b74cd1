"""An alias that a contact has been given stands for that run alone."""

import pytest

from meshrdma import PeerUnavailable, StaleRegion
from meshrdma._links import contact_book
from meshrdma._testing import Hooks
from tests.agent.test_direct import PATIENT, assert_gone, holding, number_at
from tests.support.mesh import Mesh
from tests.support.waiting import DEADLINE, eventually


@pytest.fixture
def direct():
    with Mesh(None) as mesh:
        yield mesh


@pytest.fixture
def members(ctrl_url, direct):
    with Mesh(ctrl_url) as members:
        members.scope = direct.scope
        yield members


@pytest.fixture(params=["direct", "members"])
def either(request):
    return request.getfixturevalue(request.param)


def linked(agent):
    return [alias for alias, it in agent.get_connections().items() if it[alias].is_connected()]


def made_up(mesh):
    return mesh.agent(**PATIENT)


@pytest.mark.parametrize("start", [lambda mesh: mesh.agent("p"), made_up])
def test_the_alias_of_a_dead_contact_does_not_reach_its_successor(either, start):
    agent, first = either.agent("a", **PATIENT), holding(start(either), 1)
    first.shutdown()
    second = holding(either.agent(first.alias), 2)
    old = agent.connect_to(first.contact).peer_alias
    assert_gone(agent, first.contact, "nothing listens")
    assert number_at(agent, agent.connect_to(second.contact).peer_alias) == 2
    agent.connect_to(old)
    with pytest.raises(PeerUnavailable, match="nothing listens"):
        number_at(agent, old)


@pytest.mark.parametrize("dials", [True, False])
def test_the_first_run_that_a_direct_agent_meets_keeps_the_alias(direct, dials):
    agent, first, second = direct.agent(), *(holding(direct.agent("p"), it) for it in (1, 2))
    assert agent.connect_to(first.contact).peer_alias == "p"
    (agent.connect_to(second.contact) if dials else second.connect_to(agent.contact)).wait(DEADLINE)
    later = agent.connect_to(second.contact).peer_alias
    assert later.startswith("p@")
    assert [number_at(agent, peer) for peer in ("p", later)] == [1, 2]


@pytest.mark.parametrize("start", [lambda mesh: mesh.agent("p"), made_up])
def test_the_alias_of_a_forgotten_contact_is_not_given_again(direct, monkeypatch, start):
    monkeypatch.setattr(contact_book, "CONTACTS_REMEMBERED", 1)
    agent, gone = direct.agent(**PATIENT), [start(direct), direct.agent("q"), direct.agent("r")]
    for each in gone:
        each.shutdown()
        assert_gone(agent, each.contact, "nothing listens")
    for each in gone:
        old = agent.connect_to(each.contact).peer_alias
        assert agent.connect_to(direct.agent(each.alias).contact).peer_alias != old


def test_a_made_up_alias_stays_plain_unless_both_agents_are_members(direct, members):
    for mesh, alias in ((members, "a"), (members, None), (direct, "a")):
        agent = mesh.agent(alias)
        for other in map(made_up, [direct, members] if mesh is direct else [direct]):
            assert agent.connect_to(other.contact).peer_alias == other.alias
            agent.notify(other.alias, b"").wait(DEADLINE)
            other.notify(other.next_notification().wait(DEADLINE).peer, b"").wait(DEADLINE)
            assert agent.next_notification().wait(DEADLINE).peer == other.alias


@pytest.mark.parametrize("contact_first", [True, False])
@pytest.mark.parametrize("start", [lambda mesh: mesh.agent("a"), made_up])
def test_links_by_contact_and_by_alias_do_not_replace_each_other(members, start, contact_first):
    agent, other = holding(start(members), 0), holding(members.agent("p"), 1)
    names = [other.contact, "p"] if contact_first else ["p", other.contact]
    peers = [agent.connect_to(name).wait(DEADLINE).peer_alias for name in names]
    links = [Hooks(agent).peers()[peer].link for peer in peers]
    assert len(set(links)) == 2
    for peer in peers:
        agent.notify(peer, b"").wait(DEADLINE)
        assert number_at(other, other.next_notification().wait(DEADLINE).peer) == 0
    assert [number_at(agent, peer) for peer in peers] == [1, 1]
    assert [Hooks(agent).peers()[peer].link for peer in peers] == links


@pytest.mark.parametrize("dials", [True, False])
def test_a_declared_connection_survives_a_restart_though_a_contact_was_used(members, dials):
    agent, first = members.agent("a"), members.agent("p")
    declared = agent.connect_to("p").wait(DEADLINE)
    Hooks(agent).break_link("p")
    (agent.connect_to(first.contact) if dials else first.connect_to(agent.contact)).wait(DEADLINE)
    first.shutdown()
    assert_gone(agent, first.contact, "nothing listens")
    holding(members.agent("p"), 2)
    eventually(declared.is_connected, "a link to the next run")
    assert number_at(agent, "p") == 2


def test_a_disconnected_run_stays_refused_when_another_has_its_alias(direct):
    agent, first = holding(direct.agent(), 0), direct.agent("p", **PATIENT)
    assert number_at(first, first.connect_to(agent.contact).peer_alias) == 0
    agent.disconnect("p")
    direct.agent("p").connect_to(agent.contact).wait(DEADLINE)
    assert_gone(first, agent.contact, "disconnected")


@pytest.mark.parametrize("is_linked_twice", [True, False])
@pytest.mark.parametrize("by_contact", [True, False])
def test_disconnect_ends_the_access_of_a_run_under_every_alias(
    members, by_contact, is_linked_twice
):
    agent, other = holding(members.agent("a"), 0), holding(members.agent("p"), 1)
    name, second = (other.contact, "p") if by_contact else ("p", other.contact)
    if is_linked_twice:
        agent.connect_to(second).wait(DEADLINE)
    peer = agent.connect_to(name).wait(DEADLINE).peer_alias
    eventually(lambda: len(linked(other)) == 1 + is_linked_twice, "the other end of each link")
    handles = [other.remote(alias, "number") for alias in linked(other)]
    agent.disconnect(peer)
    for handle in handles:
        with pytest.raises(PeerUnavailable):
            handle.read().wait(DEADLINE)
    eventually(lambda: not linked(other), "noticing the closed links")
    with pytest.raises(PeerUnavailable, match="disconnected"):
        other.connect_to(agent.contact).wait(DEADLINE)

    def is_refused_by_alias():
        with pytest.raises(PeerUnavailable) as caught:
            other.connect_to("a").wait(0.05)
        return "must call connect_to again" in str(caught.value)

    eventually(is_refused_by_alias, "a refusal")
    with pytest.raises(PeerUnavailable, match="was disconnected"):
        number_at(agent, "p")
    assert number_at(agent, agent.connect_to(second).wait(DEADLINE).peer_alias) == 1


@pytest.mark.parametrize("size", [1, 2 << 20])
def test_a_join_does_not_notify_a_later_run(members, size):
    agent = members.agent("a")
    sent = agent.send("p", bytes(size))
    parts = [sent, agent.join([sent])]
    first = members.agent("p")
    first.recv("a", bytearray(size)).wait(DEADLINE)
    agent.join(parts, notify=b"first").wait(DEADLINE)
    assert first.next_notification().wait(DEADLINE).payload == b"first"
    first.shutdown()
    second = holding(members.agent("p"), 2)
    assert number_at(agent, "p") == 2
    for part in parts:
        with pytest.raises(StaleRegion):
            agent.join([part], notify=b"second").wait(DEADLINE)
    assert second.poll_notifications() == []
