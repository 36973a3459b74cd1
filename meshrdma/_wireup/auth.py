"""Authenticates a control socket by challenge and response, and starts TLS on it if it needs that.

The key combines the scope's link key, which comes from the token, with a pair key, which the
control plane gives only to the run that the Hello names. So an outsider is refused even where there
is no token, and neither end can be another member. A dial by contact has another key, which
`contacts` derives. Whoever has the contact has that key, so both ends sign the handshake too.
"""

import hmac
import secrets
from dataclasses import dataclass, field

import msgspec

from ctrlplane._schema.pair_keys import dialler_name, pair_key
from meshrdma._errors import AuthError, TransportUnavailable
from meshrdma._wireup import encryption
from meshrdma._wireup.cards import Card
from meshrdma._wireup.channel import SetupSocket
from meshrdma._wireup.contacts import Contacts, Record
from meshrdma._wireup.protocol import (
    Challenge,
    Failure,
    Hello,
    LinkRequest,
    PeerGone,
    Proof,
    Signature,
    Welcome,
)

_NONCE_BYTES = 16


@dataclass(frozen=True)
class Identity:
    """This agent, as it presents itself in a handshake. `run` is its run id."""

    scope: str
    alias: str
    run: str
    secret: str = field(repr=False)
    link_key: bytes = field(repr=False)
    contacts: Contacts = field(repr=False)
    encrypt: bool | None
    loopback: str  # the id of its loopback interface


@dataclass(frozen=True)
class Handshake:
    """A finished handshake. `alias`, `run` and `request` are those of the authenticated peer."""

    channel: SetupSocket
    is_dialler: bool
    alias: str
    run: str
    request: LinkRequest
    key: bytes = field(repr=False)
    encrypts: bool  # whether the link's TCP sockets use TLS
    card: Card | None = None  # that of a peer that has dialled this agent by its contact

    def lane_token(self, purpose: str) -> bytes:
        """Derive the value by which the acceptor recognises another socket of the link."""
        return _sign(self.key, purpose)

    def tls_key(self, purpose: str) -> bytes:
        """Derive the key of that socket's TLS session. Unlike its lane token, it is never sent."""
        return _sign(self.key, f"tls {purpose}")


async def authenticate_as_dialler(
    channel: SetupSocket, me: Identity, record: Record, request: LinkRequest
) -> Handshake:
    """Run the dialler's half of the handshake with the agent that `record` describes."""
    if isinstance(record, Card):
        membership, contact = me.contacts.key_to_dial(record), me.contacts.own
    else:
        membership, contact = _member_key(me.link_key, record.contact.secret), ""
    nonce = secrets.token_bytes(_NONCE_BYTES)
    loopback = me.loopback if channel.is_on_loopback() else None
    hello = Hello(
        me.scope, me.alias, me.run, record.run, nonce, bool(contact), me.encrypt, loopback
    )
    await channel.send(hello)
    challenge = await channel.receive(Challenge | Failure)
    if isinstance(challenge, Failure):
        raise challenge.error()
    key = _handshake_key(membership, hello, challenge.nonce, challenge.encrypts)
    if not hmac.compare_digest(challenge.proof, _sign(key, "acceptor")):
        raise AuthError(
            f"peer {record.alias!r} has another token than this agent, or the handshake was "
            "altered on the way; give both the same token= or MESHRDMA_TOKEN"
        )
    if challenge.encrypts:
        key = await _start_tls(channel, key, is_dialler=True)
    elif encryption.is_needed(me.encrypt, False, stays_on_host=loopback is not None):
        raise AuthError(f"peer {record.alias!r} will not encrypt, and this agent requires that")
    signature = b""
    if isinstance(record, Card):
        theirs = await channel.receive(Signature)
        if not record.has_signed(_sign(key, "acceptor's card"), theirs.signature):
            raise AuthError(f"what answers for peer {record.alias!r} did not make that contact")
        signature = me.contacts.signer.sign(_sign(key, f"dialler's card for {record.id}"))
    await channel.send(Proof(_sign(key, "dialler"), request, contact, signature))
    welcome = await channel.receive(Welcome | Failure)
    if isinstance(welcome, Failure):
        raise welcome.error()
    return Handshake(
        channel, True, record.alias, record.run, welcome.request, key, challenge.encrypts
    )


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
        dialler = dialler_name(hello.scope, hello.alias, hello.run)
        membership = _member_key(me.link_key, pair_key(me.secret, dialler))
    encrypts = _decide_to_encrypt(channel, me, hello)
    key = _handshake_key(membership, hello, nonce, encrypts)
    await channel.send(Challenge(nonce, _sign(key, "acceptor"), encrypts))
    if encrypts:
        key = await _start_tls(channel, key, is_dialler=False)
    if hello.by_contact:
        await channel.send(Signature(me.contacts.signer.sign(_sign(key, "acceptor's card"))))
    proof = await channel.receive(Proof)
    if not hmac.compare_digest(proof.proof, _sign(key, "dialler")):
        raise AuthError("the proof of membership is wrong; check the token")
    card = _card_of_dialler(me, hello, proof, key) if hello.by_contact else None
    return Handshake(channel, False, hello.alias, hello.run, proof.request, key, encrypts, card)


def _decide_to_encrypt(channel: SetupSocket, me: Identity, hello: Hello) -> bool:
    """A tunnel can put both ends on loopback, but then each is on a loopback of its own."""
    shares_loopback = hello.loopback == me.loopback != ""  # An id that is unknown is empty.
    stays_on_host = channel.is_same_host or (channel.is_on_loopback() and shares_loopback)
    encrypts = encryption.is_needed(me.encrypt, hello.encrypt, stays_on_host=stays_on_host)
    if encrypts and not channel.is_same_host:
        try:
            encryption.load_library()
        except TransportUnavailable as error:
            raise TransportUnavailable(f"at {me.alias!r}, {error}") from None
    return encrypts


async def _start_tls(channel: SetupSocket, key: bytes, *, is_dialler: bool) -> bytes:
    """Return the link's key from here on, which is bound to this one TLS session.

    A third holder of a contact can start a session with each end, but cannot give them one key.
    """
    if channel.is_same_host:  # A Unix socket is on no wire, and has descriptors to carry.
        return key
    session = channel.begin_tls(_sign(key, "tls control"), is_client=is_dialler)
    await channel.finish_tls()
    return _mac(key, session.export_secret())


def _card_of_dialler(me: Identity, hello: Hello, proof: Proof, key: bytes) -> Card:
    try:
        card = me.contacts.check(proof.contact)
    except (ValueError, AuthError) as error:
        raise AuthError(f"it refuses the dialler's own contact: {error}") from None
    signed = _sign(key, f"dialler's card for {me.contacts.signer.card.id}")
    if card.run != hello.run or not card.has_signed(signed, proof.signature):
        raise AuthError("the dialler gave the contact of another run as its own")
    return card


def _member_key(link_key: bytes, secret: str) -> bytes:
    return _sign(link_key, secret)


def _handshake_key(membership: bytes, hello: Hello, nonce: bytes, encrypts: bool) -> bytes:
    return _mac(membership, msgspec.msgpack.encode((hello, nonce, encrypts)))


def _sign(key: bytes, text: str) -> bytes:
    return _mac(key, text.encode())


def _mac(key: bytes, message: bytes) -> bytes:
    return hmac.new(key, message, "sha256").digest()  # hmac.digest would release the GIL.
