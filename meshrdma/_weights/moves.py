"""Cuts the part of a tensor that a reader wants into moves."""

import bisect
from collections.abc import Iterator

from msgspec import Struct

from meshrdma._memory.strided import Strided
from meshrdma._weights.manifest import Shape, Shard

Ranges = tuple[range, ...]  # the indexes in the whole tensor, for each axis


class Move(Struct, frozen=True, gc=False):
    """A copy from within one published shard into the reader's memory."""

    shard: Shard
    ranges: Ranges | None  # None for the whole shard
    into: Strided
    nbytes: int

    def indexes(self) -> Ranges:
        return self.ranges or box(self.shard.start, self.shard.size)


def box(start: Shape, size: Shape) -> Ranges:
    return tuple(range(first, first + count) for first, count in zip(start, size, strict=True))


def whole(shard: Shard, into: Strided) -> Move:
    return Move(shard, None, into, shard.nbytes)


def cut(shards: list[Shard], ranges: Ranges, into: Strided) -> Iterator[Move]:
    """Yield the moves that bring `ranges` of a tensor into `into`, which has their shape."""
    for shard in shards:
        bounds = box(shard.start, shard.size)
        positions = tuple(map(_positions_within, ranges, bounds))
        if all(positions):
            part = into.part(positions)
            indexes = tuple(
                it[at.start : at.stop] for it, at in zip(ranges, positions, strict=True)
            )
            yield Move(shard, None if indexes == bounds else indexes, part, part.nbytes)


def split(move: Move, most_bytes: int) -> Iterator[Move]:
    """Split a move along its outermost divisible axis, so that the parts stay contiguous."""
    shape = move.into.shape
    axis = next((axis for axis, size in enumerate(shape) if size > 1), None)
    if axis is None or move.nbytes <= most_bytes:
        yield move
        return
    step, indexes = max(shape[axis] * most_bytes // move.nbytes, 1), move.indexes()
    for first in range(0, shape[axis], step):
        chosen = slice(first, first + step)
        part = move.into.along(axis, range(shape[axis])[chosen])
        ranges = (*indexes[:axis], indexes[axis][chosen], *indexes[axis + 1 :])
        yield from split(Move(move.shard, ranges, part, part.nbytes), most_bytes)


def within(stored: Shard, ranges: Ranges) -> Ranges | None:
    """Convert `ranges` to indexes into a holder's shard. Return None if it lacks any of them."""
    shifted = []
    for indexes, start, size in zip(ranges, stored.start, stored.size, strict=True):
        if not (start <= indexes[0] < start + size and start <= indexes[-1] < start + size):
            return None
        shifted.append(range(indexes.start - start, indexes.stop - start, indexes.step))
    return tuple(shifted)


def _positions_within(indexes: range, bounds: range) -> range:
    rising = indexes if indexes.step > 0 else indexes[::-1]
    first, end = (bisect.bisect_left(rising, limit) for limit in (bounds.start, bounds.stop))
    return range(first, end) if rising is indexes else range(len(rising) - end, len(rising) - first)
