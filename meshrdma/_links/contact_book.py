"""Remembers the peers that an agent knows by their contacts, and gives each an alias.

An alias that a contact has been given never stands for another run. No control plane says when
such a peer has gone, so the agent decides that from its own dials.
"""

import re
import time
from collections.abc import Container
from dataclasses import dataclass

from ctrlplane._schema.models import ConnectionSpec
from meshrdma._errors import MeshError
from meshrdma._wireup.cards import Card
from meshrdma._wireup.protocol import PeerGone

CONTACTS_REMEMBERED = 16_384

# These are the forms of made-up and qualified aliases, which a chosen alias must not pass for.
_RESERVED = re.compile(r"agent-[0-9a-f]{16}|.*@[0-9a-f]{16}")


@dataclass(eq=False, slots=True)
class KnownContact:
    """One run that is known by its contact. This outlives the reconciler for its alias."""

    card: Card
    spec: ConnectionSpec | None = None  # what this agent last declared
    is_active: bool = True  # While this is False, the agent has given up until the next use.
    is_present: bool = False  # It has had a link since the agent last gave up or disconnected it.
    loss: MeshError | None = None  # why the agent gave up, until there is a link again
    losses: int = 0  # how often the agent has given up
    failing_since: float | None = None

    def note_link(self) -> None:
        self.is_present, self.loss, self.failing_since = True, None, None

    def note_failure(self, error: Exception, *, was_reached: bool, timeout: float) -> bool:
        """Take in a failed attempt at a link, and return whether to give up.

        A peer that is merely silent gets `timeout` to come back, but it gets that only once.
        """
        now = time.monotonic()
        self.failing_since = self.failing_since or now
        is_still_lost = self.loss is not None and not was_reached
        return isinstance(error, PeerGone) or is_still_lost or now - self.failing_since >= timeout

    def give_up(self, error: MeshError) -> None:
        self.is_active = self.is_present = False
        self.loss = error
        self.losses += 1


class ContactBook:
    """The known contacts by alias. Any thread may read it, and the event loop thread changes it.

    It never forgets the aliases that are `in_use`.
    """

    def __init__(self, in_use: Container[str], has_control_plane: bool) -> None:
        self._by_alias: dict[str, KnownContact] = {}  # oldest first
        self._aliases: dict[str, str] = {}  # by the id of the card
        # This has the id of the card that got each chosen alias. The program may hold the alias
        # for ever, so nothing is removed, and once it is full, no more of them are given.
        self._first_cards: dict[str, str] = {}
        self._in_use, self._has_control_plane = in_use, has_control_plane
        self.get, self.alias_of = self._by_alias.get, self._aliases.get
        self.aliases = self._by_alias.keys()

    def aliases_of(self, run: str) -> set[str]:
        return {alias for alias, known in self._by_alias.items() if known.card.run == run}

    def may_have_own_alias(self, card: Card) -> bool:
        """Return whether no other run has had the card's alias here, or is entitled to it."""
        if card.alias in self._by_alias:
            return False
        if card.is_alias_made_up:
            return True
        # With a control plane, a chosen alias stands for whichever run holds it there.
        if self._has_control_plane or _RESERVED.fullmatch(card.alias):
            return False
        if card.alias in self._first_cards:
            return self._first_cards[card.alias] == card.id
        return len(self._first_cards) < CONTACTS_REMEMBERED

    def add(self, alias: str, card: Card) -> KnownContact:
        if len(self._by_alias) >= CONTACTS_REMEMBERED and (
            oldest := next((it for it in self._by_alias if it not in self._in_use), None)
        ):
            del self._aliases[self._by_alias.pop(oldest).card.id]
        if alias == card.alias and not card.is_alias_made_up:
            self._first_cards[alias] = card.id
        known = self._by_alias[alias] = KnownContact(card)
        self._aliases[card.id] = alias
        return known


def qualified_alias(alias: str, id: str) -> str:
    """Return the alias for a run that cannot have its own. It fits the limit on names."""
    return f"{alias[:56]}@{id[:16]}"
