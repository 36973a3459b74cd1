"""Records the regions of this agent that readers have asked it to keep.

A reader retains a version of some weights while it reads them. This module only keeps the record;
the version store waits on it before it frees a version.
"""

import asyncio
from collections.abc import Iterable


class Retentions:
    """The retained regions, by reader. Only the event loop thread may use it."""

    def __init__(self) -> None:
        self._by_alias: dict[str, tuple[str, frozenset[int]]] = {}  # with the reader's run id
        self._changed = asyncio.Event()  # The event is replaced each time that it is set.

    def set(self, alias: str, run: str, regions: Iterable[int]) -> None:
        if retained := frozenset(regions):
            self._by_alias[alias] = (run, retained)
        else:
            self._by_alias.pop(alias, None)
        self._changed.set()
        self._changed = asyncio.Event()

    def run_of(self, alias: str) -> str | None:
        """Return the run id of the reader with that alias, or None if it retains nothing."""
        return self._by_alias[alias][0] if alias in self._by_alias else None

    def is_retained(self, region: int) -> bool:
        return any(region in retained for _, retained in self._by_alias.values())

    async def until_free(self, region: int) -> None:
        while self.is_retained(region):
            await self._changed.wait()
