"""What holders announce through the control plane, and which versions follow from that.

Publishers announce under one topic and offers under another, so that the many readers who wait for
a new version are not woken by each other's offers.
"""

import collections
from collections.abc import Iterable
from typing import NamedTuple

import msgspec
from msgspec import Struct

from ctrlplane._schema.spelling import did_you_mean
from meshrdma._api.agent import PeerAgent
from meshrdma._errors import ControlPlaneError
from meshrdma.weights._manifest import digest_of


class Part(Struct, frozen=True):
    """One rank's part of a version."""

    number: int
    rank: int
    world_size: int
    digest: str  # of its manifest
    prefix: str = ""  # of its regions
    order: int = 0  # A later publication has a higher one.
    is_in_place: bool = False
    # Parts combine only if these two are equal. _group.py explains them.
    group: str | None = ""
    attempt: int = 0
    # Each is the number and the order of a version with which the publisher began or went back.
    restarts: tuple[tuple[int, int], ...] = ()


class Member(Struct, frozen=True):
    """One rank's standing in its group of ranks."""

    id: str
    rank: int
    world_size: int
    group: str | None
    invited: list[str | None] = []  # Only rank 0 has this: the id of the member for each rank.
    is_sealed: bool = False


class Publisher(Struct, frozen=True):
    parts: list[Part]
    member: Member | None = None


class Offer(Struct, frozen=True):
    number: int
    id: str
    order: int
    prefix: str
    share: str  # It is equal for readers that want the same chunks.
    rank: int = 0
    world_size: int | None = None  # The offers of so many ranks together keep the version.
    is_whole: bool = False  # It wants every chunk.
    is_complete: bool = False  # It has all that it wants.


class Listed(NamedTuple):
    """A version that is available, and who holds it."""

    number: int
    id: str
    order: int
    parts: list[tuple[str, Part]]
    offers: list[tuple[str, Offer]]  # They are in the order of their announcements.


class Directory:
    """The announcements for one name."""

    def __init__(self, agent: PeerAgent, name: str) -> None:
        self._agent, self._name = agent, name

    def set_publisher(self, record: Publisher | None) -> None:
        self._agent.announce(f"weights/{self._name}", msgspec.to_builtins(record))

    def set_offer(self, record: Offer | None) -> None:
        self._agent.announce(f"weight-offers/{self._name}", msgspec.to_builtins(record))

    def publishers(
        self, since: str | None = None, timeout: float = 0
    ) -> tuple[dict[str, Publisher], str]:
        """Return them by alias, and a tag. With `since`, wait until the tag is another."""
        found = self._agent.announcements(f"weights/{self._name}", since=since, timeout=timeout)
        return msgspec.convert(found.by_peer, dict[str, Publisher]), found.tag

    def nearest_names(self) -> str:
        """Return a suggestion for an error, from the names that are published in the scope."""
        try:
            topics = self._agent.topics("weights/")
        except ControlPlaneError as error:
            return f"; {error}"
        return did_you_mean(self._name, {it.removeprefix("weights/") for it in topics})

    def offers(self) -> dict[str, Offer]:
        found = self._agent.announcements(f"weight-offers/{self._name}")
        return msgspec.convert(found.by_peer, dict[str, Offer])


def keepers(offers: Iterable[Offer]) -> list[Offer]:
    """Return the offers that keep their versions available, alone or with their other ranks."""
    complete = [it for it in offers if it.is_complete]
    ranks = collections.defaultdict(set)
    for offer in complete:
        ranks[offer.id, offer.world_size].add(offer.rank)
    return [
        it for it in complete if it.is_whole or len(ranks[it.id, it.world_size]) == it.world_size
    ]


def list_versions(publishers: dict[str, Publisher], offers: dict[str, Offer]) -> list[Listed]:
    """Return the available versions, in the order in which they were published."""
    attempts = collections.defaultdict[object, list[tuple[str, Part]]](list)
    for peer, publisher in publishers.items():
        for part in publisher.parts:
            if part.group is not None:
                group = part.group or peer  # A lone publisher has no group.
                attempts[part.number, group, part.attempt, part.world_size].append((peer, part))

    versions: dict[str, Listed] = {}
    for parts in attempts.values():
        parts.sort(key=lambda it: it[1].rank)
        first = parts[0][1]
        if len(parts) == first.world_size:
            id = digest_of([first.number, [part.digest for _, part in parts]])
            # Replicas that have published the same bytes share the load.
            twin = versions.get(id, Listed(first.number, id, 0, [], []))
            versions[id] = twin._replace(
                order=max(twin.order, first.order), parts=twin.parts + parts
            )
    for offer in keepers(offers.values()):
        versions.setdefault(offer.id, Listed(offer.number, offer.id, offer.order, [], []))
    for peer, offer in offers.items():
        if offer.id in versions:
            versions[offer.id].offers.append((peer, offer))

    marks = {(it.number, it.order) for it in versions.values()}
    marks.update(
        mark for it in versions.values() for _, part in it.parts[:1] for mark in part.restarts
    )

    def is_rolled_back(it: Listed) -> bool:
        return not it.parts and any(
            number <= it.number and order > it.order for number, order in marks
        )

    return sorted(
        (it for it in versions.values() if not is_rolled_back(it)), key=lambda it: it.order
    )
