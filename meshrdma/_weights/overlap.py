"""Finds which of a caller's tensors have bytes in common."""

import bisect
import functools
import itertools
from collections.abc import Iterator

from msgspec import structs

from meshrdma._memory.strided import Strided
from meshrdma._weights.state import LocalShard, LocalShards

# numpy gives up on two interleaved views after this much work, and they count as overlapping.
_MOST_WORK = 10_000


class Footprint:
    """The memory that some tensors occupy.

    It keeps none of them alive. It is false if they have no bytes.
    """

    def __init__(self, local_shards: LocalShards = ()) -> None:
        self._identities: dict[str, object] = {}
        self._memories: dict[object, Strided] = {}  # by identity
        for key, local in local_shards:
            self._identities[key] = identity = local.identity
            if local.memory.nbytes:
                self._memories[identity] = structs.replace(local.memory, hold=None)

    def __bool__(self) -> bool:
        return bool(self._memories)

    def has(self, key: str, local: LocalShard) -> bool:
        """Tell whether `local` is the very tensor that this footprint has under `key`."""
        return self._identities.get(key) == local.identity

    def touches(self, local_shards: LocalShards) -> bool:
        return any(
            _overlap(local.memory, it) for _, local in local_shards for it in self._near(local)
        )

    def clashes_with(self, local: LocalShard) -> bool:
        """Tell whether `local` overlaps a tensor that it is not tied to."""
        own = self._memories.get(local.identity)
        return any(it is not own and _overlap(local.memory, it) for it in self._near(local))

    def _near(self, local: LocalShard) -> Iterator[Strided]:
        """Yield the tensors whose extents intersect the extent of `local`."""
        (low, high), (extents, highest_ends) = local.memory.extent, self._index
        index = bisect.bisect_left(extents, high, key=lambda extent: extent[0]) if low < high else 0
        while index and highest_ends[index - 1] > low:
            index -= 1
            _, end, memory = extents[index]
            if end > low:
                yield memory

    @functools.cached_property
    def _index(self) -> tuple[list[tuple[int, int, Strided]], list[int]]:
        """The extents in order of their starts, and the highest end among those up to each one."""
        extents = sorted(((*it.extent, it) for it in self._memories.values()), key=lambda it: it[0])
        return extents, list(itertools.accumulate((high for _, high, _ in extents), max))


def overlapping(local_shards: list[tuple[str, LocalShard]]) -> list[str]:
    """Return the keys of the tensors that overlap another one that they are not tied to."""
    import numpy

    # Few extents intersect, and only those need the slower, exact test.
    memories = [local.memory for _, local in local_shards]
    extents = [_relative_extent(it.shape, it.strides, it.itemsize) for it in memories]
    origins = numpy.array([it.origin for it in memories], numpy.int64)
    lows, highs = (origins + [extent[end] for extent in extents] for end in (0, 1))
    order = numpy.argsort(lows)
    meets = lows[order][1:] < numpy.maximum.accumulate(highs[order])[:-1]
    suspects = [local_shards[index] for index in numpy.union1d(order[1:][meets], order[:-1][meets])]
    footprint = Footprint(suspects)
    return [key for key, local in suspects if footprint.clashes_with(local)]


@functools.lru_cache(maxsize=1024)
def _relative_extent(
    shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int
) -> tuple[int, int]:
    return Strided(0, shape, strides, itemsize).extent


def _overlap(one: Strided, other: Strided) -> bool:
    """Test exactly: extents may intersect where bytes do not, as in a fused tensor's columns."""
    import numpy

    # numpy compares addresses and reads nothing, so this works for device memory too.
    return numpy.may_share_memory(one.as_array(), other.as_array(), _MOST_WORK)  # type: ignore[arg-type]
