"""Authenticates a control socket by challenge and response, without sending any secret.

The key combines the control plane's token with the secret of the acceptor's run, which the control
plane gives only to the agents that it admits. So an outsider is refused even where there is no
token. A dial by contact has another key, which `contacts` derives from the token and the contact.
"""

import hmac
import secrets
from dataclasses import dataclass, field

import msgspec

from meshrdma._errors import AuthError
from meshrdma._wireup.channel import SetupSocket
from meshrdma._wireup.contacts import Card, Contacts, Record
from meshrdma._wireup.protocol import (
    Challenge,
    Failure,
    Hello,
    LinkRequest,
    PeerGone,
    Proof,
    Welcome,
)

_NONCE_BYTES = 16


@dataclass(frozen=True)
class Identity:
    """This agent, as it presents itself in a handshake. `run` is its random run id."""

    scope: str
    alias: str
    run: str
    secret: str = field(repr=False)
    token: str | None = field(repr=False)
    contacts: Contacts = field(repr=False)


@dataclass(frozen=True)
class Handshake:
    """A finished handshake. `alias`, `run` and `request` are those of the authenticated peer."""

    channel: SetupSocket
    is_dialler: bool
    alias: str
    run: str
    request: LinkRequest
    key: bytes = field(repr=False)
    card: Card | None = None  # that of a peer that has dialled this agent by its contact

    def lane_token(self, purpose: str) -> bytes:
        """Derive a secret of the two ends, which authenticates another socket of the link."""
        return _sign(self.key, purpose)


async def authenticate_as_dialler(
    channel: SetupSocket, me: Identity, record: Record, request: LinkRequest
) -> Handshake:
    """Run the dialler's half of the handshake with the agent that `record` describes."""
    if isinstance(record, Card):
        membership, contact = me.contacts.key_to_dial(record), me.contacts.own
    else:
        membership, contact = _member_key(me.token, record.contact.secret), ""
    nonce = secrets.token_bytes(_NONCE_BYTES)
    hello = Hello(me.scope, me.alias, me.run, record.run, nonce, by_contact=bool(contact))
    await channel.send(hello)
    challenge = await channel.receive(Challenge | Failure)
    if isinstance(challenge, Failure):
        raise challenge.error()
    key = _handshake_key(membership, hello, challenge.nonce)
    if not hmac.compare_digest(challenge.proof, _sign(key, "acceptor")):
        raise AuthError(
            f"peer {record.alias!r} has another token than this agent; "
            "give both the same token= or MESHRDMA_TOKEN"
        )
    await channel.send(Proof(_sign(key, "dialler"), request, contact))
    welcome = await channel.receive(Welcome | Failure)
    if isinstance(welcome, Failure):
        raise welcome.error()
    return Handshake(channel, True, record.alias, record.run, welcome.request, key)


async def authenticate_as_acceptor(channel: SetupSocket, me: Identity, hello: Hello) -> Handshake:
    """Run the acceptor's half of the handshake, except for the Welcome.

    The caller sends the Welcome once it has decided to admit the peer.
    """
    if (hello.scope, hello.wanted_run) != (me.scope, me.run):
        raise PeerGone("another agent answers at its address")
    nonce = secrets.token_bytes(_NONCE_BYTES)
    if hello.by_contact:
        membership = me.contacts.key_to_accept(channel)
    else:
        membership = _member_key(me.token, me.secret)
    key = _handshake_key(membership, hello, nonce)
    await channel.send(Challenge(nonce, _sign(key, "acceptor")))
    proof = await channel.receive(Proof)
    if not hmac.compare_digest(proof.proof, _sign(key, "dialler")):
        raise AuthError("the proof of membership is wrong; check the token")
    card = _card_of_dialler(me, hello, proof) if hello.by_contact else None
    return Handshake(channel, False, hello.alias, hello.run, proof.request, key, card)


def _card_of_dialler(me: Identity, hello: Hello, proof: Proof) -> Card:
    try:
        card = me.contacts.check(proof.contact)
    except (ValueError, AuthError) as error:
        raise AuthError(f"it refuses the dialler's own contact: {error}") from None
    if card.run != hello.run:
        raise AuthError("the dialler gave the contact of another run as its own")
    return card


def _member_key(token: str | None, secret: str) -> bytes:
    return _sign((token or "").encode(), secret)


def _handshake_key(membership: bytes, hello: Hello, nonce: bytes) -> bytes:
    return _mac(membership, msgspec.msgpack.encode((hello, nonce)))


def _sign(key: bytes, text: str) -> bytes:
    return _mac(key, text.encode())


def _mac(key: bytes, message: bytes) -> bytes:
    return hmac.new(key, message, "sha256").digest()  # hmac.digest would release the GIL.
