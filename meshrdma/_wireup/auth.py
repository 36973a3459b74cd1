"""Challenge and response: each end proves that it is a member, without sending any secret.

The key combines the token with the accepting run's own secret, which the control plane gives only
to those that it admits. So a stranger is refused even where there is no token.
"""

import hmac
import secrets
from dataclasses import dataclass, field

import msgspec

from ctrlplane._schema.models import AgentRecord
from meshrdma._errors import AuthError
from meshrdma._wireup.channel import Channel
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
    scope: str
    alias: str
    run: str
    secret: str = field(repr=False)
    token: str | None = field(repr=False)


@dataclass(frozen=True)
class Handshake:
    """An authenticated peer on the other end of `channel`."""

    channel: Channel
    is_dialler: bool
    alias: str
    run: str
    request: LinkRequest
    key: bytes = field(repr=False)

    def lane_token(self, purpose: str) -> bytes:
        """A value that only the two ends of this meeting can know."""
        return _sign(self.key, purpose)


async def introduce(
    channel: Channel, me: Identity, peer: AgentRecord, request: LinkRequest
) -> Handshake:
    """The dialler's half."""
    hello = Hello(me.scope, me.alias, me.run, peer.run, secrets.token_bytes(_NONCE_BYTES))
    await channel.send(hello)
    challenge = await channel.receive(Challenge | Failure)
    if isinstance(challenge, Failure):
        raise challenge.error()
    key = _handshake_key(me.token, peer.contact.secret, hello, challenge.nonce)
    if not hmac.compare_digest(challenge.proof, _sign(key, "acceptor")):
        raise AuthError(
            f"peer {peer.alias!r} has another token than this agent; "
            "give both the same token= or MESHRDMA_TOKEN"
        )
    await channel.send(Proof(_sign(key, "dialler"), request))
    welcome = await channel.receive(Welcome | Failure)
    if isinstance(welcome, Failure):
        raise welcome.error()
    return Handshake(channel, True, peer.alias, peer.run, welcome.request, key)


async def challenge(channel: Channel, me: Identity, hello: Hello) -> Handshake:
    """The acceptor's half, up to the Welcome, which is for the caller to send or withhold."""
    if (hello.scope, hello.wanted_run) != (me.scope, me.run):
        raise PeerGone("it has exited, and another agent now listens at its address")
    nonce = secrets.token_bytes(_NONCE_BYTES)
    key = _handshake_key(me.token, me.secret, hello, nonce)
    await channel.send(Challenge(nonce, _sign(key, "acceptor")))
    proof = await channel.receive(Proof)
    if not hmac.compare_digest(proof.proof, _sign(key, "dialler")):
        raise AuthError("the proof of membership is wrong; check the token")
    return Handshake(channel, False, hello.alias, hello.run, proof.request, key)


def _handshake_key(token: str | None, secret: str, hello: Hello, nonce: bytes) -> bytes:
    membership = _sign((token or "").encode(), secret)
    return hmac.digest(membership, msgspec.msgpack.encode((hello, nonce)), "sha256")


def _sign(key: bytes, text: str) -> bytes:
    return hmac.digest(key, text.encode(), "sha256")
