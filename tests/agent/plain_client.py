"""Connects to an agent's port with bare sockets, in order to send what no agent would."""

import contextlib
import socket
import struct

import msgspec

from ctrlplane._schema.models import ConnectionSpec
from ctrlplane._schema.pair_keys import dialler_name, pair_key
from meshrdma._wireup import auth
from meshrdma._wireup.protocol import (
    MAGIC,
    PROTOCOL_VERSION,
    Challenge,
    Failure,
    Hello,
    LaneHello,
    LinkRequest,
    Proof,
    Step,
    Welcome,
)
from tests.agent.support import record_of
from tests.support.waiting import DEADLINE

HEADER = struct.Struct("<4sHI")


def frame(message, version=PROTOCOL_VERSION):
    body = message if isinstance(message, bytes) else msgspec.msgpack.encode(message)
    return HEADER.pack(MAGIC, version, len(body)) + body


def read_exactly(sock, length):
    data = b""
    while len(data) < length:
        more = sock.recv(length - len(data))
        assert more, "the agent hung up"
        data += more
    return data


def receive(sock, expected):
    _, _, length = HEADER.unpack(read_exactly(sock, HEADER.size))
    return msgspec.msgpack.decode(read_exactly(sock, length), type=expected)


def is_hung_up(sock):
    """Wait for the agent to close the socket. Returns False if a byte arrives instead."""
    try:
        return sock.recv(1) == b""
    except ConnectionResetError:
        return True


def refusal(sock):
    """Return the Failure that the agent answers with before it hangs up."""
    failure = receive(sock, Failure)
    assert is_hung_up(sock)
    return failure


class PlainClient(contextlib.ExitStack):
    """It derives its key from the agent's secret, unless it is given one."""

    def __init__(self, agent, scope, alias="plain-client", run="0" * 32, key=None):
        super().__init__()
        self.record = record_of(agent)
        self.hello = Hello(
            scope,
            alias,
            run,
            self.record.run,
            bytes(16),
            loopback=self.record.contact.loopback,
        )
        self.key = key or pair_key(self.record.contact.secret, dialler_name(scope, alias, run))
        params = {"tcp": msgspec.Raw(msgspec.msgpack.encode(1))}
        self.request = LinkRequest(1, 30.0, "lo", ConnectionSpec(), params, {})

    def connect(self, data=b""):
        address = "127.0.0.1", self.record.contact.port
        sock = self.enter_context(socket.create_connection(address, DEADLINE))
        sock.sendall(data)
        return sock

    def send_hello(self):
        """Return a socket on which the agent awaits a proof, and the challenge that it sent."""
        sock = self.connect(frame(self.hello))
        return sock, receive(sock, Challenge)

    def sign(self, challenge, purpose, secret=None):
        secret = secret or self.key
        key = auth._handshake_key(
            auth._member_key(b"", secret), self.hello, challenge.nonce, challenge.encrypts
        )
        return auth._sign(key, purpose)

    def open_lane(self):
        """Set up a tcp link as a member would. Returns a socket that takes data requests."""
        control, challenge = self.send_hello()

        def exchange(value=None):
            control.sendall(frame(Step(msgspec.Raw(msgspec.msgpack.encode(value)))))
            receive(control, Step)

        control.sendall(frame(Proof(self.sign(challenge, "dialler"), self.request)))
        receive(control, Welcome)
        exchange(2)  # pairs of sockets
        lane_tokens = [self.sign(challenge, f"socket {index}") for index in range(4)]
        lanes = [self.connect(frame(LaneHello(lane_token))) for lane_token in lane_tokens]
        exchange()
        exchange()
        return lanes[0]
