"""`Announcements`, which `PeerAgent.announcements` gives."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Announcements:
    """What the live agents of a scope have announced under one topic.

    Attributes:
        by_peer: Each agent's value by its alias, in the order of their last changes.
        tag: A string that changes whenever `by_peer` does.

    Example:
        >>> other.announce("ready", {"step": 3})
        >>> agent.announcements("ready").by_peer
        {'prefill': {'step': 3}}
    """

    by_peer: dict[str, Any]
    tag: str
