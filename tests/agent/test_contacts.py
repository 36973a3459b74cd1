"""What a contact looks like, which ones are refused, and where a direct agent may listen."""

import base64
import json
import select
import socket
from urllib.parse import quote

import msgspec
import pytest

from meshrdma import AuthError, PeerUnavailable
from meshrdma._base.network import loopback_id
from meshrdma._testing import Hooks
from meshrdma._wireup import auth, contacts
from meshrdma._wireup.protocol import Challenge, Hello, LinkRequest, Proof, Signature
from tests.agent.plain_client import frame, receive, refusal
from tests.support.mesh import Mesh
from tests.support.waiting import DEADLINE

GUARDED = {"token": "shared", "host": "127.0.0.1"}


@pytest.fixture
def mesh():
    with Mesh(None) as mesh:
        yield mesh


def fields_of(contact):
    return contacts._decode(contact.removeprefix(contacts.PREFIX).partition(".")[0])


def altered(contact, *, sign=False, **changes):
    """Change fields of a contact. With `sign`, sign it again as an agent without a token would."""
    fields = msgspec.structs.replace(fields_of(contact), **changes)
    signed = contacts.PREFIX + contacts._encode(msgspec.msgpack.encode(fields))
    return f"{signed}.{contacts._signature(b'', signed) if sign else contact[-22:]}"


def test_a_contact_is_short_needs_no_escaping_and_hides_the_token(mesh):
    contact = mesh.agent('a "strange" älias/?&', **GUARDED).contact
    assert len(contact) < 200
    assert quote(contact, safe="") == json.dumps(contact)[1:-1] == contact
    assert b"shared" not in base64.urlsafe_b64decode(contact[5:-23] + "==")
    assert mesh.agent(**GUARDED).connect_to(contact).peer_alias == 'a "strange" älias/?&'


def test_an_altered_contact_is_refused_before_anything_is_dialled(mesh):
    agent, contact = mesh.agent(**GUARDED), mesh.agent(**GUARDED).contact
    with socket.create_server(("127.0.0.1", 0)) as server:
        changes = {"port": server.getsockname()[1], "address": "127.0.0.2", "alias": "other"}
        changes |= {"run": bytes(16), "public_key": bytes(32), "secret": bytes(16)}
        for field, value in changes.items():
            with pytest.raises(AuthError, match="altered"):
                agent.connect_to(altered(contact, **{field: value}))
        for index in range(len(contact)):
            other = "B" if contact[index] == "A" else "A"
            with pytest.raises((AuthError, ValueError)):
                agent.connect_to(contact[:index] + other + contact[index + 1 :])
        assert Hooks(agent).peers() == {}
        assert select.select([server], [], [], 0)[0] == []


@pytest.mark.parametrize(
    ("ours", "theirs", "cause"),
    [
        (GUARDED, GUARDED | {"token": "other"}, "another token"),
        (GUARDED, {}, "without a token"),
        ({}, GUARDED, "this agent has none"),
        ({"insecure": True}, GUARDED, "this agent has none"),
        ({}, {"scope": "elsewhere"}, "scope 'elsewhere'"),
    ],
)
def test_a_stranger_is_refused_with_the_cause(mesh, ours, theirs, cause):
    with pytest.raises(AuthError, match=cause):
        mesh.agent(**ours).connect_to(mesh.agent(**theirs).contact)


def test_a_malformed_contact_is_a_value_error(mesh):
    agent, contact = mesh.agent(), mesh.agent().contact
    wrong = ["", "nonsense", "mesh~", contact[:-1], contact[1:], contact + "\n", contact * 100]
    wrong += [contact[:-1] + "é", f"mesh~A.{contacts._signature(b'', 'mesh~A')}", agent.contact]
    changes = [
        {"port": 0},
        {"alias": "\n"},
        {"address": "a..b"},
        {"run": b"1"},
        {"public_key": b"1"},
    ]
    for text in wrong + [altered(contact, sign=True, **change) for change in changes]:
        with pytest.raises(ValueError, match=r"contact|peer"):
            agent.connect_to(text)
    with pytest.raises(TypeError, match="must be a str"):
        agent.connect_to(contact.encode())
    assert Hooks(agent).peers() == {}


def test_a_contact_without_the_token_opens_no_link(mesh):
    fields = fields_of(mesh.agent(**GUARDED).contact)
    hello = Hello(
        fields.scope,
        "guest",
        "0" * 32,
        fields.run.hex(),
        bytes(16),
        by_contact=True,
        loopback=loopback_id(),
    )
    request = LinkRequest(1, 1.0, "lo", {}, {}, {})
    with socket.create_connection(("127.0.0.1", fields.port), DEADLINE) as sock:
        sock.sendall(frame(hello))
        nonce = receive(sock, Challenge).nonce
        receive(sock, Signature)
        key = auth._handshake_key(
            auth._sign(b"", f"link {fields.secret.hex()}"), hello, nonce, False
        )
        sock.sendall(frame(Proof(auth._sign(key, "dialler"), request)))
        assert "proof of membership" in refusal(sock).message


def test_without_a_token_an_agent_listens_on_loopback(mesh, monkeypatch):
    monkeypatch.setenv("MESHRDMA_CTRL_URL", "not even a URL")
    for options in ({}, {"insecure": True}, {"advertise": "localhost"}):
        agent = mesh.agent(**options)
        assert contacts.is_loopback(agent.get_resource()["host"]["address"])
        mesh.agent().connect_to(agent.contact).wait(DEADLINE)
    with pytest.raises(TypeError, match="insecure must be a bool"):
        mesh.agent(insecure="false")


def test_the_environment_gives_the_token_and_the_host(mesh, monkeypatch):
    monkeypatch.setenv("MESHRDMA_TOKEN", "shared")
    monkeypatch.setenv("MESHRDMA_HOST", "127.0.0.2")
    contact = mesh.agent().contact
    assert fields_of(contact).address == "127.0.0.2"
    agent = mesh.agent(**GUARDED)
    assert fields_of(agent.contact).address == "127.0.0.1"
    agent.connect_to(contact).wait(DEADLINE)


def test_a_port_that_another_program_has_taken_means_that_the_peer_is_gone(mesh):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(DEADLINE)
        agent, port = mesh.agent(timeout=10 * DEADLINE), server.getsockname()[1]
        elsewhere = mesh.agent(transports=["tcp"])  # It has no Unix socket.
        peer = agent.connect_to(altered(elsewhere.contact, sign=True, port=port)).peer_alias
        lookup = agent.remote_async(peer, "data")
        agent.stats()  # The event loop has begun the lookup once it has answered this.
        with server.accept()[0] as sock:
            sock.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            with pytest.raises(PeerUnavailable, match="not a meshrdma agent"):
                lookup.wait(DEADLINE)
