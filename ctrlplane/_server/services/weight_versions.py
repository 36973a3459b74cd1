"""Lists the versions of weights that agents announce, with their holders, for the status page.

The models here have the few fields that it needs of those in meshrdma/weights/_directory.py.
"""

import logging
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec
from msgspec import Struct

from ctrlplane._server.services.announcements import Announcements
from ctrlplane._server.services.pacing import paced

T = TypeVar("T")

_log = logging.getLogger("ctrlplane")


class _Part(Struct):
    number: int
    rank: int
    world_size: int
    group: str | None = ""
    attempt: int = 0


class _Publisher(Struct):
    parts: list[_Part]


class _Offer(Struct):
    number: int
    id: str
    rank: int = 0
    world_size: int | None = None
    is_whole: bool = False
    is_complete: bool = False


@dataclass
class Version:
    publishers: list[str] = field(default_factory=list)
    complete: list[str] = field(default_factory=list)
    fetching: list[str] = field(default_factory=list)
    # These are the ranks present in each group that could serve the version, by its id and size.
    groups: defaultdict[tuple[object, int], set[int]] = field(
        default_factory=lambda: defaultdict(set)
    )

    @property
    def problem(self) -> str | None:
        if not self.groups:
            return "nobody holds all of it"
        missing, size = min((size - len(ranks), size) for (_, size), ranks in self.groups.items())
        return f"only {size - missing} of {size} ranks hold it" if missing > 0 else None


async def weight_versions(found: Announcements, scope: str) -> dict[tuple[str, int], Version]:
    """Return the scope's versions by name and number."""
    versions = defaultdict[tuple[str, int], Version](Version)
    async for name, alias, publisher in _announced(found, scope, "weights/", _Publisher):
        for part in publisher.parts:
            version = versions[name, part.number]
            if alias not in version.publishers[-1:]:
                version.publishers.append(alias)
            version.groups[(part.group or alias, part.attempt), part.world_size].add(part.rank)
    async for name, alias, offer in _announced(found, scope, "weight-offers/", _Offer):
        version = versions[name, offer.number]
        (version.complete if offer.is_complete else version.fetching).append(alias)
        size = 1 if offer.is_whole else offer.world_size
        if offer.is_complete and size is not None:
            version.groups[offer.id, size].add(offer.rank)
    return versions


async def _announced(
    found: Announcements, scope: str, prefix: str, model: type[T]
) -> AsyncIterator[tuple[str, str, T]]:
    async for name, alias, value in paced(found.of_scope(scope, prefix)):
        try:
            yield name, alias, msgspec.json.decode(value, type=model)
        except msgspec.ValidationError as error:  # A program may announce anything on any topic.
            _log.debug("%r announces no weights under %r: %s", alias, prefix + name, error)
