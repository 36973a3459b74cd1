"""Remembers the peers that an agent knows by their contacts, and gives each an alias.

No control plane says when such a peer has gone, or which of two runs holds an alias. The agent
decides the first from its own dials, and the second from the times in the contacts.
"""

import time
from collections.abc import Container
from dataclasses import dataclass

from ctrlplane._schema.models import ConnectionSpec
from meshrdma._errors import MeshError
from meshrdma._wireup.contacts import Card
from meshrdma._wireup.protocol import PeerGone

CONTACTS_REMEMBERED = 16_384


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

    def __init__(self, in_use: Container[str]) -> None:
        self._by_alias: dict[str, KnownContact] = {}  # oldest first
        self._in_use = in_use
        self.get = self._by_alias.get

    def alias_of(self, card: Card) -> str | None:
        """Return the alias under which the card's run is known, if it is."""
        for alias in (card.alias, qualified_alias(card)):
            if (known := self._by_alias.get(alias)) and known.card == card:
                return alias
        return None

    def add(self, alias: str, card: Card) -> KnownContact:
        self.forget(alias)
        if len(self._by_alias) >= CONTACTS_REMEMBERED:
            self.forget(next((it for it in self._by_alias if it not in self._in_use), alias))
        known = self._by_alias[alias] = KnownContact(card)
        return known

    def forget(self, alias: str) -> None:
        self._by_alias.pop(alias, None)


def qualified_alias(card: Card) -> str:
    """Return the alias for a run whose own alias belongs to another. It fits the limit on names."""
    return f"{card.alias[:56]}@{card.run[:16]}"
