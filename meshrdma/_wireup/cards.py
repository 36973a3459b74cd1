"""What a contact says, and the signatures by which a run proves that a card is its own.

Every member can write a contact, and a contact passes through many hands. So a card holds a public
key, and agents know a peer by a hash of its whole card. Any thread may use this module.
"""

import hashlib
import secrets
from typing import TYPE_CHECKING, Self

import msgspec
from msgspec import Struct

from ctrlplane._schema.models import Contact

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

KEY_BYTES = 32


class Card(Struct, frozen=True):
    """What a contact says about one run of an agent. `contact` is as in the control plane."""

    alias: str
    run: str
    contact: Contact
    public_key: bytes
    id: str  # a hash of the rest
    is_alias_made_up: bool  # The alias comes from the id, so no other card has it.

    @classmethod
    def of(cls, alias: str, run: str, contact: Contact, public_key: bytes) -> Self:
        """Make a card, and make up its alias if that is empty."""
        id = hashlib.sha256(msgspec.msgpack.encode((alias, run, contact, public_key))).hexdigest()
        return cls(alias or f"agent-{id[:16]}", run, contact, public_key, id, not alias)

    def has_signed(self, message: bytes, signature: bytes) -> bool:
        from cryptography.exceptions import InvalidSignature
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

        key = Ed25519PublicKey.from_public_bytes(self.public_key)
        try:
            key.verify(signature, self.id.encode() + message)
        except InvalidSignature:
            return False
        return True


class Signer:
    """This run's card and private key, which are made on first use, as most runs need neither."""

    def __init__(self, alias: str, run: str, contact: Contact) -> None:
        self._fields, self._seed = (alias, run, contact), secrets.token_bytes(KEY_BYTES)
        self._made: tuple[Card, Ed25519PrivateKey] | None = None

    @property
    def card(self) -> Card:
        return self._make()[0]

    def sign(self, message: bytes) -> bytes:
        card, key = self._make()
        return key.sign(card.id.encode() + message)

    def _make(self) -> "tuple[Card, Ed25519PrivateKey]":
        """Two threads may both make them, since they get the same result."""
        if self._made is None:
            from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

            key = Ed25519PrivateKey.from_private_bytes(self._seed)
            self._made = Card.of(*self._fields, key.public_key().public_bytes_raw()), key
        return self._made
