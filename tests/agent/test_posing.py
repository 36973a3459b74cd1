"""A hostile member of the scope cannot pass for another alias, at either end of a link."""

import asyncio
import contextlib
import socket
import threading
from types import SimpleNamespace

import httpx
import pytest
from msgspec import structs

import ctrlplane
from ctrlplane._client.membership import Membership
from ctrlplane._schema.models import Changes, ConnectionSpec, Contact
from meshrdma import AuthError, MeshError, PeerUnavailable
from meshrdma._links import vetting
from meshrdma._testing import Hooks
from meshrdma._wireup import auth
from meshrdma._wireup.cards import Card, Signer
from meshrdma._wireup.channel import SetupSocket
from meshrdma._wireup.contacts import Contacts
from meshrdma._wireup.protocol import Challenge, Hello, LinkRequest, Proof, Signature
from tests.agent.plain_client import PlainClient
from tests.agent.support import record_of
from tests.agent.test_direct import holding, number_at
from tests.control.support import record
from tests.support.mesh import Mesh
from tests.support.waiting import DEADLINE, eventually

REQUEST = LinkRequest(1000, 30.0, "lo", ConnectionSpec(), {}, {})
KINDS = {
    "link": REQUEST,
    "trial": structs.replace(REQUEST, current_transport="tcp"),
    "question": structs.replace(REQUEST, asks_to_publish=True),
}


@pytest.fixture
def server():
    with ctrlplane.embedded() as server:
        yield server


@pytest.fixture
def mesh(server):
    with Mesh(server.url, "tcp") as mesh:
        yield mesh


@pytest.fixture
def join(mesh):
    """Joins a member that does only what the test makes it do."""
    client = mesh.enter_context(ctrlplane.Client(mesh.url, scope=mesh.scope))

    def join(alias, **options):
        member = Membership(client, timeout=DEADLINE)
        member.join(record(alias), Changes(), **options)
        return member

    return join


def identity(mesh, alias, run, secret="", contacts=None):
    return auth.Identity(mesh.scope, alias, run, secret, b"", contacts, False, "")


def dial(me, target, request=REQUEST):
    """Run the real handshake up to its Welcome."""

    async def run():
        sock = socket.create_connection(("127.0.0.1", target.contact.port), DEADLINE)
        with contextlib.closing(SetupSocket(sock, DEADLINE)) as channel:
            return await auth.authenticate_as_dialler(channel, me, target, request)

    return asyncio.run(run())


def accept(me, listening):
    async def run():
        with contextlib.closing(SetupSocket(listening.accept()[0], DEADLINE)) as channel:
            await auth.authenticate_as_acceptor(channel, me, await channel.receive(Hello))

    listening.settimeout(DEADLINE)
    asyncio.run(run())


def link_of(agent, alias):
    state = Hooks(agent).peers().get(alias)
    return state and state.link


def test_no_member_learns_a_secret_or_the_key_of_another(mesh, join):
    agent, one, two = mesh.agent("agent"), join("one"), join("two")
    keys = [it.lookup("agent").contact.secret for it in (one, two)]
    assert len({*keys, record_of(agent).contact.secret}) == 3
    with contextlib.closing(one.watch(everyone=True)) as watch:
        (view,) = (it for it in next(watch).views if it.alias == "agent")
    assert view.record.contact.secret == keys[0]
    query = {"scope": mesh.scope, "alias": "agent"}
    found = httpx.get(f"{mesh.url}/v1/record", params=query, trust_env=False).json()
    assert found["record"]["contact"]["secret"] == ""
    join("one", replace=True)
    two.leave(DEADLINE)
    for former in (one, two):
        with pytest.raises(ctrlplane.ControlPlaneError, match=r"another run|does not know"):
            former.lookup("agent")


@pytest.mark.parametrize("kind", KINDS)
def test_a_member_can_dial_only_as_itself(mesh, join, kind):
    agent, victim, hostile = mesh.agent("agent"), mesh.agent("victim"), join("hostile")
    agent.connect_to("victim").wait(DEADLINE)
    link, target, run = link_of(agent, "victim"), hostile.lookup("agent"), record_of(victim).run
    for name in [("victim", run), ("victim", hostile.run), ("hostile", run), ("free", hostile.run)]:
        with pytest.raises(AuthError):
            dial(identity(mesh, *name), target, KINDS[kind])
    assert dial(identity(mesh, "hostile", hostile.run), target, KINDS[kind]).alias == "agent"
    assert link_of(agent, "victim") == link


def test_a_member_cannot_answer_for_another(mesh, join):
    agent, hostile = mesh.agent("agent"), join("hostile")
    with socket.create_server(("127.0.0.1", 0)) as listening:
        # The victim has died, and the hostile member has its port.
        victim = join("victim")
        place = Contact("127.0.0.1", listening.getsockname()[1], "the victim's secret")
        victim.join(structs.replace(record("victim"), contact=place), Changes())
        connection = agent.connect_to("victim")
        me = identity(mesh, "victim", victim.run, hostile.lookup("victim").contact.secret)
        with pytest.raises((MeshError, OSError)):
            accept(me, listening)
        eventually(lambda: connection.state == "failed")
        assert link_of(agent, "victim") is None


@pytest.mark.parametrize("kind", ["link", "trial"])
@pytest.mark.parametrize("is_watched", [False, True])
def test_an_earlier_holder_of_an_alias_is_refused(mesh, join, kind, is_watched):
    agent, former = mesh.agent("agent"), join("name")
    me, target = identity(mesh, "name", former.run), former.lookup("agent")
    join("name", replace=True)
    if is_watched:
        agent.connect_to("name")
        eventually(lambda: (it := Hooks(agent).peers().get("name")) and it.is_listed)
    with pytest.raises(PeerUnavailable, match="lists another run"):
        dial(me, target, KINDS[kind])


@pytest.mark.parametrize("declares", [False, True])
def test_a_link_ends_when_another_run_takes_its_alias(mesh, join, declares):
    agent, former = mesh.agent("agent", timeout=10 * DEADLINE), join("name")
    key = former.lookup("agent").contact.secret
    with PlainClient(agent, mesh.scope, "name", former.run, key) as client:
        client.request.timeout = 10.0 * DEADLINE
        former.update(Changes(specs={"agent": ConnectionSpec() if declares else None}))
        client.open_lane()
        eventually(lambda: link_of(agent, "name"))
        former.update(Changes(specs={"agent": None}))
        former.leave(DEADLINE)
        mesh.agent("other").connect_to("agent").wait(DEADLINE)  # The watch has caught up.
        assert link_of(agent, "name")
        join("name")
        eventually(lambda: not link_of(agent, "name"), "the end of the link")


def test_a_link_that_was_let_in_unchecked_is_checked_later(mesh, join, monkeypatch):
    monkeypatch.setattr(vetting, "_ANSWER_WAIT", 0.01)
    agent, former = mesh.agent("agent", timeout=10 * DEADLINE), join("name")
    key, answer = former.lookup("agent").contact.secret, threading.Event()
    mesh.callback(answer.set)
    Hooks(agent).replace_lookups(lambda alias: answer.wait(DEADLINE) and None)
    join("name", replace=True)
    agent.connect_to("name")
    eventually(lambda: (it := Hooks(agent).peers().get("name")) and it.is_listed)
    with PlainClient(agent, mesh.scope, "name", former.run, key) as client:
        client.request.timeout = 10.0 * DEADLINE
        client.open_lane()
        eventually(lambda: link_of(agent, "name"))
        eventually(lambda: not link_of(agent, "name"), "the end of the link")


def test_a_serial_from_the_future_does_not_hide_the_next_run(join):
    hostile, onlooker = join("name"), join("onlooker")
    hostile._serial = 2**62
    hostile.join(record("name"), Changes())

    def serial():
        with contextlib.closing(onlooker.watch(everyone=True)) as watch:
            return next(watch).views[0].serial

    before = serial()
    hostile.leave(DEADLINE)
    join("name")
    assert serial() > before


@pytest.mark.parametrize("trouble", ["expired", "down"])
def test_a_key_is_enough_while_nobody_else_is_listed(server, mesh, join, trouble):
    agent, member = mesh.agent(), join("name")
    target = member.lookup(agent.alias)
    member.leave(DEADLINE) if trouble == "expired" else server.close()
    assert dial(identity(mesh, "name", member.run), target).alias == agent.alias


def test_a_declared_link_costs_no_lookup(mesh, monkeypatch):
    monkeypatch.setattr(vetting, "_WATCH_WAIT", DEADLINE)
    agents, lookups = [mesh.agent() for _ in range(3)], []
    for agent in agents:
        Hooks(agent).replace_lookups(lookups.append)
    for connection in [
        one.connect_to(two.alias) for one in agents for two in agents[:1] if one is not two
    ]:
        connection.wait(DEADLINE)
    assert lookups == []


# The rest is about links by contact.


def forger(mesh, card, signer=None):
    """Return an identity that presents `card`, and signs with a key of its own."""
    signer = signer or Signer("hostile", card.run, card.contact)
    settings = SimpleNamespace(scope=mesh.scope, token=None, insecure=False)
    contacts = Contacts(
        settings, b"", SimpleNamespace(card=card, sign=signer.sign), is_exposed=False
    )
    return identity(mesh, card.alias, card.run, contacts=contacts)


def card_of(agent):
    return Hooks(agent).identity().contacts.signer.card


@pytest.mark.parametrize("is_known", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_having_a_contact_is_not_being_its_agent(mesh, is_known, kind):
    agent, victim = mesh.agent(), mesh.agent("victim")
    if is_known:
        agent.connect_to(victim.contact).wait(DEADLINE)
    before = Hooks(agent).peers()
    with pytest.raises(AuthError, match="contact of another run"):
        dial(forger(mesh, card_of(victim)), card_of(agent), KINDS[kind])
    assert Hooks(agent).peers() == before


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("alias", ["victim", None])
@pytest.mark.parametrize("is_direct", [False, True])
def test_a_forged_contact_gets_an_alias_of_its_own(mesh, is_direct, alias, is_first):
    agent = mesh.agent()
    mesh.url = None if is_direct else mesh.url
    victim = holding(mesh.agent(alias), 1)
    true = card_of(victim)
    if not is_first:
        link = link_of(agent, agent.connect_to(victim.contact).wait(DEADLINE).peer_alias)
    signer = Signer(true.alias, true.run, true.contact)
    dial(forger(mesh, signer.card, signer), card_of(agent))
    peer = agent.connect_to(victim.contact).peer_alias
    assert number_at(agent, peer) == 1
    assert is_first or link_of(agent, peer) == link
    assert agent.connect_to(forger(mesh, signer.card).contacts.own).peer_alias not in (
        peer,
        true.alias,
    )
    assert is_direct or number_at(agent, victim.alias) == 1


def test_the_holder_of_a_contact_cannot_answer_for_it(mesh):
    agent = mesh.agent()
    with socket.create_server(("127.0.0.1", 0)) as listening:
        place = Contact("127.0.0.1", listening.getsockname()[1], "0" * 32)
        me = forger(mesh, Signer("victim", "1" * 32, place).card)
        connection = agent.connect_to(me.contacts.own)
        with pytest.raises((MeshError, OSError)):
            accept(me, listening)
        with pytest.raises(AuthError, match="did not make that contact"):
            connection.wait(DEADLINE)


def test_a_contact_with_another_address_does_not_reach_its_agent(mesh):
    """Otherwise whoever gave it out could relay the handshake, and then speak for either end."""
    agent, victim = mesh.agent(), mesh.agent()
    true = card_of(victim)
    place = structs.replace(true.contact, address="localhost")
    moved = forger(mesh, Card.of(true.alias, true.run, place, true.public_key)).contacts.own
    with pytest.raises(AuthError, match="did not make that contact"):
        agent.connect_to(moved).wait(DEADLINE)
    assert Hooks(victim).peers() == {}


def test_the_holder_of_a_contact_cannot_stand_in_the_middle_of_its_links(mesh):
    """It knows the pre-shared key, so it can make a TLS session with each end."""

    async def intercept(listening, port, membership):
        near = SetupSocket(listening.accept()[0], DEADLINE)
        far = SetupSocket(socket.create_connection(("127.0.0.1", port), DEADLINE), DEADLINE)
        with contextlib.closing(near), contextlib.closing(far):
            await far.send(hello := await near.receive(Hello))
            await near.send(challenge := await far.receive(Challenge))
            key = auth._handshake_key(membership, hello, challenge.nonce, True)
            for channel in (near, far):
                channel.begin_tls(auth._sign(key, "tls control"), is_client=channel is far)
                await channel.finish_tls()
            await near.send(await far.receive(Signature))
            await near.receive(Proof)

    victim = mesh.agent(host="127.0.0.1", advertise="127.0.0.2", encrypt=True)
    with socket.create_server(("127.0.0.2", Hooks(victim).port())) as listening:
        listening.settimeout(DEADLINE)
        membership = Hooks(victim).identity().contacts.key_to_dial(card_of(victim))
        connection = mesh.agent().connect_to(victim.contact)
        with pytest.raises(ConnectionResetError):
            asyncio.run(intercept(listening, Hooks(victim).port(), membership))
        with pytest.raises(AuthError, match="did not make that contact"):
            connection.wait(DEADLINE)
