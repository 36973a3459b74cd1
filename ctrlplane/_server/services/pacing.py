"""Lets a request that visits a whole fleet share the event loop with lookups and heartbeats."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

T = TypeVar("T")

_TURN_SECONDS = 0.001
# Another request takes several turns of the loop, so a pause of one turn would be too short.
_PAUSE_SECONDS = 0.0005


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """Yield the items, and pause after each millisecond. The cache may change during a pause."""
    turn_ends_at = time.monotonic() + _TURN_SECONDS
    for item in items:
        yield item
        if time.monotonic() > turn_ends_at:
            await asyncio.sleep(_PAUSE_SECONDS)
            turn_ends_at = time.monotonic() + _TURN_SECONDS
    await asyncio.sleep(0)  # Otherwise several short loops would add up to one long turn.
