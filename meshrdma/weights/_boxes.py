"""Arithmetic on the parts of a tensor that shards have and that readers want."""

import bisect
from collections.abc import Iterable, Iterator

from msgspec import Struct

from meshrdma._memory.strided import Strided, dense
from meshrdma.weights._catalogue import Shard
from meshrdma.weights._manifest import CHUNK_BYTES, Shape

Ranges = tuple[range, ...]  # It has the indexes along each axis.


class Piece(Struct, frozen=True, gc=False):
    """The part of one shard that a reader wants."""

    shard: Shard
    ranges: Ranges  # within the shard
    positions: Ranges  # within what the reader wants

    @property
    def is_whole(self) -> bool:
        return self.ranges == tuple(map(range, self.shard.kind.size))

    def within(self, origin: int) -> Strided:
        """Describe the piece, in a dense copy of its shard that starts at `origin`."""
        kind = self.shard.kind
        return dense(origin, kind.size, kind.itemsize).part(self.ranges)

    def chunk_range(self) -> range:
        """Return which of the shard's chunks lie between the piece's lowest and highest bytes."""
        low, high = self.within(0).extent
        return range(low // CHUNK_BYTES, -(-high // CHUNK_BYTES))


def box(start: Shape, size: Shape) -> Ranges:
    return tuple(range(first, first + count) for first, count in zip(start, size, strict=True))


def cut(shards: Iterable[Shard], wanted: Ranges) -> Iterator[Piece]:
    """Yield the pieces of a tensor's shards that make up the wanted indexes of the whole tensor."""
    for shard in shards:
        start = shard.kind.start
        positions = tuple(map(_positions_within, wanted, box(start, shard.kind.size)))
        if all(positions):
            chosen = (it[at.start : at.stop] for it, at in zip(wanted, positions, strict=True))
            yield Piece(shard, tuple(map(shifted, chosen, start)), positions)


def joined(spans: Iterable[range]) -> list[range]:
    """Return the spans in order, with those that overlap or touch made one."""
    result: list[range] = []
    for span in sorted(spans, key=lambda it: it.start):
        if result and span.start <= result[-1].stop:
            result[-1] = range(result[-1].start, max(result[-1].stop, span.stop))
        else:
            result.append(span)
    return result


def shifted(indexes: range, start: int) -> range:
    return range(indexes.start - start, indexes.stop - start, indexes.step)


def _positions_within(indexes: range, bounds: range) -> range:
    rising = indexes if indexes.step > 0 else indexes[::-1]
    first, end = (bisect.bisect_left(rising, limit) for limit in (bounds.start, bounds.stop))
    return range(first, end) if rising is indexes else range(len(rising) - end, len(rising) - first)
