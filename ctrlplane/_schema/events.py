"""The history of a scope. Events are also stored, so their field names must not change."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from ctrlplane._schema.protocol import DEFAULT_SCOPE

EventKind = Literal["joined", "left", "replaced", "lost", "link-failed"]

DEFAULT_EVENTS = 100
MOST_EVENTS = 10_000  # in one response


class Event(Struct, frozen=True, gc=False):
    time: float  # Unix time, by the server's clock
    kind: EventKind
    alias: str
    host: str
    reason: str
    # Only a link failure has these two. `alias` is the end that reported it.
    peer: str | None = None
    transport: str | None = None


class EventsRequest(Struct, frozen=True):
    scope: str = DEFAULT_SCOPE
    alias: str | None = None
    limit: Annotated[int, Meta(ge=1, le=MOST_EVENTS)] = DEFAULT_EVENTS
