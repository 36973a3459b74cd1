"""Tokens, and the keys that come from them. Any thread may call these functions.

Every key descends from the administrator's token through scrypt, because whoever sees one of them,
or a signature that one has made, can test guesses of that token offline. A scoped token carries its
own secret and the server's public key, so the server stores nothing about it.
"""

import base64
import functools
import hashlib
import hmac
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey

SCOPED_PREFIX = "mesh-scoped."
_CHECKSUM_BYTES = 4  # It tells a token that was pasted badly from one of another server.


@dataclass(frozen=True)
class Grant:
    """What a scoped token says. Only the server, through `verifier`, can tell that it is true."""

    scope: str
    is_read_only: bool
    server_key: bytes
    secret: bytes = field(repr=False)


def make_scoped(admin_token: str, scope: str, *, read_only: bool = False) -> str:
    if grant := grant_of(admin_token):
        raise ValueError(
            f"the token is for scope {grant.scope!r}, and cannot make tokens; use the "
            "administrator's, which the control plane started with"
        )
    secret = _scope_secret(_root_key(admin_token), scope, read_only)
    body = msgspec.msgpack.encode((scope, read_only, server_public_key(admin_token), secret))
    return SCOPED_PREFIX + base64.urlsafe_b64encode(body + _checksum(body)).rstrip(b"=").decode()


def grant_of(token: str | None) -> Grant | None:
    """Return what a scoped token says, or None for any other. A damaged one raises ValueError."""
    if token is None or not token.startswith(SCOPED_PREFIX):
        return None
    try:
        data = base64.urlsafe_b64decode(token.removeprefix(SCOPED_PREFIX) + "==")
        body, checksum = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
        if checksum != _checksum(body):
            raise ValueError("its checksum is wrong")
        return Grant(*msgspec.msgpack.decode(body, type=tuple[str, bool, bytes, bytes]))
    except (ValueError, msgspec.DecodeError):
        raise ValueError(
            "the scoped token is cut short or altered; pass what `ctrlplane token` printed"
        ) from None


def verifier(admin_token: str) -> Callable[[Grant], bool]:
    """Return a test of whether a grant is genuine. It keeps the root key, so it is always fast."""
    root = _root_key(admin_token)

    def is_genuine(grant: Grant) -> bool:
        expected = _scope_secret(root, grant.scope, grant.is_read_only)
        return hmac.compare_digest(grant.secret, expected)

    return is_genuine


def wrong_scope(granted: str, asked: str) -> str:
    return (
        f"the token is for scope {granted!r}, not {asked!r}; name no scope, or use a token for "
        "that one"
    )


def link_key(token: str | None, scope: str) -> bytes:
    """Return the key that the agents of a scope share, whichever kind of token each one has."""
    if token is None:
        return b""
    grant = grant_of(token)
    return _derive(grant.secret if grant else _scope_secret(_root_key(token), scope, False), "link")


def server_private_key(admin_token: str) -> "EllipticCurvePrivateKey":
    """Return the key by which clients know the server. Browsers accept P-256, and not Ed25519."""
    from cryptography.hazmat.primitives.asymmetric import ec

    # A positive number of 255 bits is below the order of the curve.
    number = int.from_bytes(_derive(_root_key(admin_token), "server")) >> 1
    return ec.derive_private_key(number + 1, ec.SECP256R1())


def server_public_key(token: str) -> bytes:
    """Return the true server's public key, as a compressed point. Either kind of token will do."""
    if grant := grant_of(token):
        return grant.server_key
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    public = server_private_key(token).public_key()
    return public.public_bytes(Encoding.X962, PublicFormat.CompressedPoint)


def _scope_secret(root: bytes, scope: str, is_read_only: bool) -> bytes:
    return _derive(root, f"{'look' if is_read_only else 'join'} {scope}")


@functools.lru_cache(maxsize=16)
def _root_key(admin_token: str) -> bytes:
    """This takes 32 MiB and about a tenth of a second the first time, without the GIL.

    The salt is fixed, since two processes must reach the same key with nothing but the token.
    """
    text = admin_token.encode()
    return hashlib.scrypt(text, salt=b"meshrdma", n=2**15, r=8, p=1, maxmem=2**26, dklen=32)


def _derive(key: bytes, purpose: str) -> bytes:
    return hmac.new(key, purpose.encode(), "sha256").digest()


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).digest()[:_CHECKSUM_BYTES]
