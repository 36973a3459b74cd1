"""The regions of this agent that others have asked it to keep. It is for the owner to honour."""

import asyncio
from collections.abc import Iterable


class Retentions:
    """For the event loop's thread."""

    def __init__(self) -> None:
        self._by_alias: dict[str, tuple[str, frozenset[int]]] = {}  # with the run that set them
        self._changed = asyncio.Event()  # replaced each time that it is set

    def set(self, alias: str, run: str, regions: Iterable[int]) -> None:
        if retained := frozenset(regions):
            self._by_alias[alias] = (run, retained)
        else:
            self._by_alias.pop(alias, None)
        self._changed.set()
        self._changed = asyncio.Event()

    def run_of(self, alias: str) -> str | None:
        """None if it has pinned nothing."""
        return self._by_alias[alias][0] if alias in self._by_alias else None

    def is_retained(self, region: int) -> bool:
        return any(region in retained for _, retained in self._by_alias.values())

    async def until_free(self, region: int) -> None:
        while self.is_retained(region):
            await self._changed.wait()
