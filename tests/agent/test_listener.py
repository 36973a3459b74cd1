"""The agent's port refuses anything but a member's handshake, and goes on serving members."""

import msgspec
import pytest

from meshrdma._wireup.protocol import MAGIC, PROTOCOL_VERSION, LaneHello, Proof, Welcome
from tests.agent.plain_client import HEADER, PlainClient, frame, is_hung_up, receive, refusal
from tests.agent.support import check_reads
from tests.support.mesh import random_bytes


@pytest.fixture
def client(mesh):
    agent = mesh.agent(transports=["tcp"])
    with PlainClient(agent, mesh.scope) as client:
        yield client
        check_reads(mesh.agent(), agent)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        pytest.param(b"GET / HTTP", "not a meshrdma agent", id="another-protocol"),
        pytest.param(frame(b"", PROTOCOL_VERSION + 1), "same meshrdma release", id="version"),
        pytest.param(HEADER.pack(MAGIC, PROTOCOL_VERSION, 2**32 - 1), "the limit", id="oversized"),
        pytest.param(frame(b""), "malformed", id="empty"),
        pytest.param(frame(random_bytes(999, 0).tobytes()), "malformed", id="garbage"),
        pytest.param(frame(b"\x81\xa1x" + b"\x91" * 200_000), "malformed", id="deeply-nested"),
        pytest.param(frame({"type": "Hello", "scope": 7}), "malformed", id="wrong-fields"),
        pytest.param(frame(LaneHello(bytes(32))), "no link is waiting", id="unknown-lane-token"),
    ],
)
def test_a_bad_hello_is_refused_with_the_reason(client, data, reason):
    assert reason in refusal(client.connect(data)).message


@pytest.mark.parametrize("field", ["scope", "wanted_run"])
def test_a_hello_meant_for_another_agent_gets_no_challenge(client, field):
    hello = msgspec.structs.replace(client.hello, **{field: "other"})
    assert "another agent" in refusal(client.connect(frame(hello))).message


def test_a_proof_cannot_come_before_its_challenge(client):
    assert "malformed" in refusal(client.connect(frame(Proof(bytes(32), client.request)))).message


@pytest.mark.parametrize(
    "prove",
    [
        pytest.param(lambda client, challenge: b"", id="empty"),
        pytest.param(lambda client, challenge: challenge.proof, id="the-agents-own"),
        pytest.param(
            lambda client, challenge: client.sign(challenge, "dialler", secret="wrong"),
            id="wrong-secret",
        ),
    ],
)
def test_a_wrong_proof_is_refused(client, prove):
    sock, challenge = client.send_hello()
    sock.sendall(frame(Proof(prove(client, challenge), client.request)))
    assert refusal(sock).kind == "AuthError"


def test_a_proof_holds_only_for_its_own_challenge(client):
    (first, challenge), (second, _) = client.send_hello(), client.send_hello()
    proof = frame(Proof(client.sign(challenge, "dialler"), client.request))
    second.sendall(proof)
    assert refusal(second).kind == "AuthError"
    first.sendall(proof)
    assert "tcp" in receive(first, Welcome).request.params


def test_a_client_may_hang_up_anywhere_in_its_hello(client):
    hello = frame(client.hello)
    for length in range(0, len(hello) + 1, 3):
        client.connect(hello[:length]).close()
    assert len(client.send_hello()[1].nonce) == 16


def test_hundreds_of_silent_clients_lock_nobody_out(client):
    silent = [client.connect() for _ in range(400)]
    silent[0].settimeout(5)  # This is sooner than the agent's own timeout for a Hello.
    assert is_hung_up(silent[0])
    assert len(client.send_hello()[1].nonce) == 16
