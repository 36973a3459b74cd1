"""Decodes etcd's replies, and sorts its errors by what the caller should do about them."""

from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from ctrlplane._server.store.interface import StoreError

T = TypeVar("T")

# These are gRPC's status codes for cancelled, unknown, deadline exceeded and unavailable.
_WORTH_REPEATING = (1, 2, 4, 14)


class LeaseEnded(StoreError):
    """The request named a lease that etcd does not have."""


class NoSuchRevision(StoreError):
    """The revision has been compacted, or etcd has not reached it."""


class MemberFailed(StoreError):
    """The request failed, but may succeed at another member or later."""


class Overloaded(StoreError):
    """etcd turned the request away without acting on it."""


class TokenRefused(StoreError):
    """The request needs a token, or a newer one. etcd has not acted on it."""


class AuthIsOff(StoreError):
    """etcd has no use for a password."""


# One status code covers several of these, so etcd's own client also tells them apart by their text.
_KINDS = {
    "lease not found": LeaseEnded,
    "required revision": NoSuchRevision,
    "too many requests": Overloaded,
    "waiting for the applied index": Overloaded,
    "user name is empty": TokenRefused,
    "invalid auth token": TokenRefused,
    "revision of auth store is old": TokenRefused,
    "revision in header is old": TokenRefused,
    "authentication is not enabled": AuthIsOff,
}
_EXPLANATIONS = {
    "database space exceeded": (
        "etcd has filled its storage quota and refuses writes (the alarm NOSPACE); run "
        "`etcdctl compact REVISION`, `etcdctl defrag --cluster` and `etcdctl alarm disarm`, "
        "or raise its --quota-backend-bytes"
    ),
    "authentication failed": "etcd refused the user or password in ETCDCTL_USER and _PASSWORD",
    "permission denied": (
        "etcd denied permission; the user needs a role with readwrite on the store's prefix"
    ),
}


class _ErrorReply(Struct):
    """An error from the gateway. In a stream, the same fields are nested in `error`."""

    error: Any = None
    code: int | None = None
    message: str = ""


def decode(content: bytes, model: type[T]) -> T:
    try:
        reply = msgspec.json.decode(content, type=_ErrorReply)
        if reply.error is None and reply.code is None:
            # Decoding is not strict, because the gateway writes 64-bit numbers as strings.
            return msgspec.json.decode(content, type=model, strict=False)
    except msgspec.DecodeError:
        if content.startswith(b"CommonName of client"):
            raise StoreError(
                "with its auth on, etcd's gateway refuses a client certificate that has a common "
                "name; give ETCDCTL_CERT one without, and set ETCDCTL_USER and ETCDCTL_PASSWORD"
            ) from None
        if content.startswith(b"404 page not found"):
            raise MemberFailed(
                "it has no JSON gateway; use etcd 3.4 or later, and if it starts from a "
                "configuration file, put `enable-grpc-gateway: true` there"
            ) from None
        raise MemberFailed(
            f"its answer is not that of etcd 3.4 or later: {content[:200]!r}"
        ) from None
    code, message = reply.code, reply.message
    if isinstance(inner := reply.error, dict):
        code, message = inner.get("grpc_code", inner.get("code")), inner.get("message", "")
    for text, kind in _KINDS.items():
        if text in message:
            raise kind(message)
    for text, explanation in _EXPLANATIONS.items():
        if text in message:
            raise StoreError(explanation)
    if code in _WORTH_REPEATING:
        raise MemberFailed(message)
    raise StoreError(f"etcd refused a request: {message}")
