"""Keeps GPU memory allocated for as long as a same-host peer may have it mapped by CUDA IPC."""

import asyncio
import contextlib
from collections.abc import Iterable

from meshrdma import _core
from meshrdma._base.event_loop import poll
from meshrdma._memory.registry import Registration
from meshrdma._transports import _shm

_PATIENCE = 1.0  # how long a call waits for mappings of memory that it can keep allocated instead

# The holds of every link are here too, so that those of a frozen peer outlive their agent.
_holds: set[_core.Hold] = set()


class IpcExports:
    """The GPU regions that one link has given its peer. Only the event loop thread may use it.

    CUDA forbids freeing memory that another process has mapped. So each region gets a hold of its
    own, which ends when the peer has released the region or, after the link has closed, when the
    peer has closed all its mappings or has exited.
    """

    def __init__(self, core: _core.Link, transport: str) -> None:
        self._core, self._can_export = core, transport == "local"
        self._regions: dict[int, _core.Hold | None] = {}  # A raw pointer has no hold.

    def add(self, entries: Iterable[Registration | None]) -> None:
        for entry in entries if self._can_export else ():
            if entry is not None and entry.span.gpu and entry.id not in self._regions:
                hold = self._regions[entry.id] = entry.span.hold and entry.span.hold.copy()
                if hold is not None:
                    _holds.add(hold)

    def discard(self, region: int) -> None:
        if (hold := self._regions.pop(region, None)) is not None:
            _holds.remove(hold)
            hold.release()

    def have_ended(self) -> bool:
        """Tell whether the closed link's peer has nothing mapped, and if so release the holds."""
        if self._regions and _shm.is_unmapped(self._core):
            for region in list(self._regions):
                self.discard(region)
        return not self._regions

    async def until_safe_to_drop(self, regions: Iterable[int] | None = None) -> None:
        """Wait until the program may drop these regions' memory, or all. The link must be closed.

        Nothing can keep the program from freeing a raw pointer, so that wait has no limit here.
        """
        chosen = self._regions.keys() & (self._regions if regions is None else regions)
        if chosen:
            are_held = all(self._regions[region] is not None for region in chosen)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE if are_held else None):
                    await poll(self.have_ended)
