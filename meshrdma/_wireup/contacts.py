"""Writes and checks contacts, the strings by which agents reach each other without a control plane.

A contact is a prefix, a card and a signature. The card is not encrypted, and the signature is made
with the scope's link key, which `ctrlplane._schema.tokens` derives from the token.
"""

import base64
import contextlib
import hmac
import re
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ctrlplane._schema.arguments import check_name
from ctrlplane._schema.models import AgentRecord, Contact
from meshrdma._base.network import is_loopback
from meshrdma._base.settings import Settings
from meshrdma._errors import AuthError
from meshrdma._wireup.cards import KEY_BYTES, Card, Signer
from meshrdma._wireup.channel import SetupSocket

PREFIX = "mesh~"
_FORM = re.compile(rf"({PREFIX}([\w-]{{1,2000}}))\.([\w-]{{22}})", re.ASCII)
_SIGNATURE_BYTES = 16
SECRET_BYTES = 16

_Random = Annotated[bytes, Meta(min_length=16, max_length=16)]


Record = AgentRecord | Card  # Either is enough to dial a run.


class _Fields(Struct, array_like=True, forbid_unknown_fields=True):
    scope: str
    alias: str  # It is empty if it is made up.
    run: _Random
    address: str
    port: Annotated[int, Meta(ge=1, le=65535)]
    secret: _Random
    public_key: Annotated[bytes, Meta(min_length=KEY_BYTES, max_length=KEY_BYTES)]


_decoder = msgspec.msgpack.Decoder(_Fields)


class Contacts:
    """This agent's own contact, and its rules for those of others. Any thread may use it.

    `is_exposed` says that other hosts can reach the agent's port.
    """

    def __init__(
        self, settings: Settings, link_key: bytes, signer: Signer, is_exposed: bool
    ) -> None:
        self._scope, self.signer = settings.scope, signer
        self._key = link_key
        self._is_loopback_only = settings.token is None and not settings.insecure
        self._is_exposed = is_exposed

    @property
    def own(self) -> str:
        card = self.signer.card
        alias, place = "" if card.is_alias_made_up else card.alias, card.contact
        run, secret = bytes.fromhex(card.run), bytes.fromhex(place.secret)
        fields = _Fields(
            self._scope, alias, run, place.address, place.port, secret, card.public_key
        )
        signed = PREFIX + _encode(msgspec.msgpack.encode(fields))
        return f"{signed}.{_signature(self._key, signed)}"

    def check(self, text: str) -> Card:
        """Return the card of a contact that this agent may dial."""
        if (parts := _FORM.fullmatch(text)) is None:
            raise _malformed("it is cut short, or holds characters that no contact has")
        signed, body, signature = parts.groups()
        if not hmac.compare_digest(signature, _signature(self._key, signed)):
            with contextlib.suppress(ValueError):  # An altered contact may not decode.
                self._check_scope(_decode(body))  # Each scope has a key of its own.
            raise AuthError(self._why_not_signed(signed, signature))
        self._check_scope(fields := _decode(body))
        place = Contact(fields.address, fields.port, fields.secret.hex())
        card = Card.of(fields.alias, fields.run.hex(), place, fields.public_key)
        if self._is_loopback_only and not is_loopback(fields.address):
            raise AuthError(
                f"the contact of {card.alias!r} leads to {fields.address}, but an agent without "
                "a token dials only loopback; set token= or MESHRDMA_TOKEN, or pass insecure=True"
            )
        if card.run == self.signer.card.run:
            raise ValueError("that is this agent's own contact; a peer is another agent")
        return card

    def key_to_dial(self, card: Card) -> bytes:
        """Return the key that a dialler must prove it has. It takes the token and the contact."""
        return hmac.digest(self._key, f"link {card.contact.secret}".encode(), "sha256")

    def key_to_accept(self, channel: SetupSocket) -> bytes:
        # An agent that started on loopback may since have opened a port for other hosts' members.
        if self._is_loopback_only and (self._is_exposed or not channel.is_on_loopback()):
            raise AuthError(
                "it listens beyond loopback without a token, so it accepts no link by its contact; "
                "give it a token, or insecure=True"
            )
        return self.key_to_dial(self.signer.card)

    def _check_scope(self, fields: _Fields) -> None:
        if fields.scope != self._scope:
            raise AuthError(
                f"the contact is of scope {fields.scope!r}, and this agent of {self._scope!r}"
            )

    def _why_not_signed(self, signed: str, signature: str) -> str:
        if not self._key:
            cause = "was made with a token and this agent has none, or it has been altered"
        elif signature == _signature(b"", signed):
            cause = "was made without a token, and this agent has one"
        else:
            cause = "was made with another token than this agent's, or it has been altered"
        return f"the contact {cause}; give both agents the same token= or MESHRDMA_TOKEN"


def _signature(key: bytes, signed: str) -> str:
    return _encode(hmac.digest(key, signed.encode(), "sha256")[:_SIGNATURE_BYTES])


def _encode(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def _decode(body: str) -> _Fields:
    """Check every field, because anyone can sign a contact for an agent that has no token."""
    try:
        fields = _decoder.decode(base64.urlsafe_b64decode(body + "=" * (-len(body) % 4)))
        if fields.alias:
            check_name("its alias", fields.alias)
        check_name("its address", fields.address).encode("idna")
    except (ValueError, msgspec.DecodeError) as error:
        raise _malformed(str(error)) from None
    return fields


def _malformed(why: str) -> ValueError:
    return ValueError(f"the contact is malformed ({why}); pass a peer's `contact` unchanged")
