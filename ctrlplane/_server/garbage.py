"""Collects the garbage of a server that has a process to itself.

Heartbeats create no reference cycles, but their allocations would trigger a collection every few
seconds. With 5,000 agents each one pauses the server for a third of a second. So a slow timer
collects instead, and only if objects have piled up, which they do not in a steady fleet.
"""

import asyncio
import gc
import sys

_CHECK_SECONDS = 120.0
_GROWTH = 0.01  # the new objects that call for a collection, as a share of all allocations


def collect_only_on_growth() -> None:
    gc.freeze()
    gc.disable()
    _check_later()


def _check_later() -> None:
    asyncio.get_running_loop().call_later(_CHECK_SECONDS, _check)


def _check() -> None:
    # The first count is of the objects made since the last collection, less those freed.
    if gc.get_count()[0] > _GROWTH * sys.getallocatedblocks():
        gc.collect()
    _check_later()
