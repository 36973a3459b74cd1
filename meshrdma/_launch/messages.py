"""What ranks put in the store, and how it is signed and encrypted."""

import functools
import hmac
import os
from typing import TYPE_CHECKING, Annotated, TypeVar

import msgspec
from msgspec import Struct, json

from ctrlplane._schema.tokens import link_key
from meshrdma._errors import AuthError

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
    from cryptography.hazmat.primitives.hpke import Suite

_NO_SCOPE = ""  # No scope has this name, so no scoped token leads to an administrator's key.


class Question(Struct, frozen=True, tag=True):
    rank: int
    attempt: bytes  # the nonce of rank 0's call
    nonce: bytes  # the nonce of this rank's call
    public_key: Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]


class Answer(Struct, frozen=True, tag=True):
    question: Question
    invitation: bytes  # It is encrypted to the question's key, or is empty to refuse the question.


class Invitation(Struct, frozen=True):
    url: str
    token: str | None  # None stands for the token that the ranks were given.
    confirmation: str

    def __repr__(self) -> str:
        return f"<invitation to {self.url}>"


class _Signed(Struct, frozen=True):
    message: msgspec.Raw
    signature: bytes


M = TypeVar("M", Question, Answer)


class Signer:
    """Signs with the token that this rank was given. Without one, anyone can sign alike."""

    def __init__(self, token: str | None) -> None:
        self._key = hmac.digest(link_key(token, _NO_SCOPE), b"launch", "sha256")

    def encode(self, message: Question | Answer) -> bytes:
        encoded = json.encode(message)
        return json.encode(_Signed(msgspec.Raw(encoded), self._sign(encoded)))

    def decode(self, value: bytes | None, kind: type[M]) -> tuple[M | None, bool]:
        """Return the message, if the value is one, and whether the same token has signed it."""
        try:
            signed = json.decode(value or b"", type=_Signed)
            message = json.decode(signed.message, type=kind)
        except (ValueError, RecursionError):
            return None, False
        return message, hmac.compare_digest(signed.signature, self._sign(bytes(signed.message)))

    def _sign(self, encoded: bytes) -> bytes:
        return hmac.digest(self._key, encoded, "sha256")


def own_public_key() -> bytes:
    return _private_key(os.getpid()).public_key().public_bytes_raw()


def encrypt(invitation: Invitation, question: Question) -> Answer:
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey

    key, plain = X25519PublicKey.from_public_bytes(question.public_key), json.encode(invitation)
    try:
        return Answer(question, _suite().encrypt(plain, key, json.encode(question)))
    except ValueError as error:
        raise AuthError(f"someone has asked as rank {question.rank} with an invalid key") from error


def decrypt(answer: Answer) -> Invitation:
    from cryptography.exceptions import InvalidTag

    key = _private_key(os.getpid())
    try:
        plain = _suite().decrypt(answer.invitation, key, json.encode(answer.question))
        return json.decode(plain, type=Invitation)
    except (InvalidTag, ValueError) as error:
        raise AuthError(f"someone has altered rank {answer.question.rank}'s invitation") from error


@functools.cache
def _private_key(pid: int) -> "X25519PrivateKey":
    """A process keeps its key, so that rank 0 knows it when it repeats a call that has failed."""
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

    return X25519PrivateKey.generate()


@functools.cache
def _suite() -> "Suite":
    from cryptography.hazmat.primitives.hpke import AEAD, KDF, KEM, Suite

    return Suite(KEM.X25519, KDF.HKDF_SHA256, AEAD.AES_256_GCM)
