"""Which of a caller's tensors have bytes in common."""

import bisect
import functools
import itertools
from collections.abc import Iterator

from msgspec import structs

from meshrdma._memory.strided import Strided
from meshrdma._weights.state import Local, Locals

_MOST_WORK = 10_000  # on two interleaved views; beyond it they count as overlapping


class Footprint:
    """Where some tensors lie. It keeps none of them alive, and is false if they have no bytes."""

    def __init__(self, locals: Locals = ()) -> None:
        self._identities: dict[str, object] = {}
        self._memories: dict[object, Strided] = {}  # by identity
        for key, local in locals:
            self._identities[key] = identity = local.identity
            if local.memory.nbytes:
                self._memories[identity] = structs.replace(local.memory, keeper=None)

    def __bool__(self) -> bool:
        return bool(self._memories)

    def has(self, key: str, local: Local) -> bool:
        """Whether that is the very tensor that it has under that key."""
        return self._identities.get(key) == local.identity

    def touches(self, locals: Locals) -> bool:
        return any(_overlap(local.memory, it) for _, local in locals for it in self._near(local))

    def clashes_with(self, local: Local) -> bool:
        """Whether it overlaps one that it is not tied to."""
        own = self._memories.get(local.identity)
        return any(it is not own and _overlap(local.memory, it) for it in self._near(local))

    def _near(self, local: Local) -> Iterator[Strided]:
        """Those whose extents meet its extent."""
        (low, high), (spans, reaches) = local.memory.extent, self._index
        index = bisect.bisect_left(spans, high, key=lambda span: span[0]) if low < high else 0
        while index and reaches[index - 1] > low:
            index -= 1
            _, end, memory = spans[index]
            if end > low:
                yield memory

    @functools.cached_property
    def _index(self) -> tuple[list[tuple[int, int, Strided]], list[int]]:
        """The extents in order, and how far those up to each reach."""
        spans = sorted(((*it.extent, it) for it in self._memories.values()), key=lambda it: it[0])
        return spans, list(itertools.accumulate((high for _, high, _ in spans), max))


def overlapping(locals: list[tuple[str, Local]]) -> list[str]:
    """The keys of those that have bytes in common with another that they are not tied to."""
    import numpy

    # Few extents meet, and only those need the slower look.
    memories = [local.memory for _, local in locals]
    reaches = [_reach(it.shape, it.strides, it.unit, it.itemsize) for it in memories]
    origins = numpy.array([it.origin for it in memories], numpy.int64)
    lows, highs = (origins + [reach[end] for reach in reaches] for end in (0, 1))
    order = numpy.argsort(lows)
    meets = lows[order][1:] < numpy.maximum.accumulate(highs[order])[:-1]
    suspects = [locals[index] for index in numpy.union1d(order[1:][meets], order[:-1][meets])]
    footprint = Footprint(suspects)
    return [key for key, local in suspects if footprint.clashes_with(local)]


@functools.lru_cache(maxsize=1024)
def _reach(
    shape: tuple[int, ...], strides: tuple[int, ...], unit: int, itemsize: int
) -> tuple[int, int]:
    return Strided(0, shape, strides, unit, itemsize, None).extent


def _overlap(one: Strided, other: Strided) -> bool:
    """Extents may meet where bytes do not, as with the columns of a fused tensor."""
    import numpy

    # It goes by addresses and reads nothing, so a device's memory will do.
    return numpy.may_share_memory(one._array(), other._array(), _MOST_WORK)  # type: ignore[arg-type]
