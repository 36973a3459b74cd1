"""Agrees with the peer on how many rails a link may have, and how many queue pairs on each."""

import contextlib
from typing import Annotated, NamedTuple

from msgspec import Meta

from meshrdma._base import file_limit
from meshrdma._wireup.negotiation import Setup


class Size(NamedTuple):
    most_rails: int
    width: int  # the lanes on each rail
    note: str | None = None


_SHORT = "as one end is short of open files (`ulimit -n`)"


def sizes(asked: int, to_fill: int, most_rails: int, most_lanes: int) -> list[Size]:
    """Return the sizes that a link may have, best first. `asked` is 0 if nobody set the width."""
    one_rail = Size(1, asked or 1, f"it uses one pair of NICs, {_SHORT}")
    if asked:
        return [Size(min(most_rails, most_lanes // asked), asked), one_rail]
    return [
        Size(most_rails, min(to_fill, most_lanes // most_rails)),
        Size(most_rails, 1, f"it has one queue pair on each pair of NICs, {_SHORT}"),
        one_rail,
    ]


async def agree(
    setup: Setup, options: list[Size], rails: int, pipes: int, claims: contextlib.ExitStack
) -> Size:
    """Return the best size for which both ends have descriptors. Each queue pair takes one."""
    by_cost: dict[int, Size] = {}
    for size in options:
        by_cost.setdefault(min(rails, size.most_rails) * (size.width + pipes), size)
    last = len(by_cost) - 1
    granted = (claims.enter_context(file_limit.claim_if_plentiful(cost)) for cost in by_cost)
    choice = next((index for index, is_granted in enumerate(granted) if is_granted), last)
    if last:
        choice = max(choice, await setup.exchange(choice, Annotated[int, Meta(ge=0, le=last)]))
    return list(by_cost.values())[choice]
