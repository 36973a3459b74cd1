"""Records which of this agent's regions its peers retain. See `PeerAgent.retain`."""

import asyncio
from collections.abc import Iterable, Set


class Retentions:
    """The names of the retained regions, by peer. Only the event loop thread may use it."""

    def __init__(self) -> None:
        self._by_alias: dict[str, tuple[str, frozenset[str]]] = {}  # with the peer's run id
        self._changed = asyncio.Event()  # The event is replaced each time that it is set.

    def set(self, alias: str, run: str, names: Iterable[str]) -> None:
        if retained := frozenset(names):
            self._by_alias[alias] = (run, retained)
        else:
            self._by_alias.pop(alias, None)
        self._changed.set()
        self._changed = asyncio.Event()

    def run_of(self, alias: str) -> str | None:
        """Return the run id of the peer with that alias, or None if it retains nothing."""
        return self._by_alias[alias][0] if alias in self._by_alias else None

    async def until_released(self, names: Set[str]) -> None:
        while any(not names.isdisjoint(retained) for _, retained in self._by_alias.values()):
            await self._changed.wait()
