"""DLSlime's handles, which are integers."""

import itertools
import threading
from typing import Any

import meshrdma

Region = meshrdma.LocalRegion | meshrdma.RemoteRegion


class Handles:
    """Numbers an agent's handles. No number is reused, so an old one cannot reach new bytes."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._counter = itertools.count()
        self._regions: dict[int, Region] = {}
        self._numbers: dict[tuple[str | None, str], int] = {}  # by peer and name

    def number(self, region: Region) -> int:
        peer = region.peer if isinstance(region, meshrdma.RemoteRegion) else None
        with self._lock:
            number = self._numbers.get((peer, region.name))
            if number is None or self._regions[number] is not region:
                self.forget(region.name, peer)
                number = self._numbers[peer, region.name] = next(self._counter)
                self._regions[number] = region
            return number

    def forget(self, name: str, peer: str | None = None) -> None:
        with self._lock:
            if (number := self._numbers.pop((peer, name), None)) is not None:
                del self._regions[number]

    def resolve(self, assign: Any) -> Any:
        """Put handles in place of their numbers. As in DLSlime, the first row sets the form."""
        match assign:
            case [[first, _, _, _, _], *_] if not isinstance(first, str | Region):
                return [(self._find(ours), self._find(its), *rest) for ours, its, *rest in assign]
        return assign

    def _find(self, number: int) -> Region:
        if (region := self._regions.get(number)) is None:
            raise meshrdma.StaleRegion(
                f"{number!r} is not the handle of a current registration; call get_handle again"
            )
        return region
