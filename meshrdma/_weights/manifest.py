"""The manifest, which lists the shards that a holder serves.

It is MessagePack in an anonymous region of its own. The link protocol's version covers its format.
"""

import itertools
import math
from collections.abc import Iterable, Sequence

import msgspec
import xxhash
from msgspec import Struct

from meshrdma._errors import VersionUnavailable

Shape = tuple[int, ...]


class Shard(Struct, frozen=True, array_like=True, gc=False):
    """A box of one tensor, and the place in a holder's regions where it lies."""

    key: str
    dtype: str
    itemsize: int
    library: str | None
    shape: Shape  # of the whole tensor
    start: Shape
    size: Shape
    region: int
    origin: int
    strides: Shape  # in bytes
    digest: int | None  # XXH3 of its elements in row-major order; None in an offer
    tie: str | None  # an earlier key with the same memory

    @property
    def nbytes(self) -> int:
        return math.prod(self.size) * self.itemsize


class Manifest(Struct, frozen=True):
    shards: list[Shard]  # at most one of each key
    # An offer also lists the shards as they were published.
    published: list[Shard] | None = None


# A catalogue has, for each key, the published shards that together cover the tensor.
Catalogue = dict[str, list[Shard]]

encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Manifest).decode


def digest_of_rank(shards: Iterable[Shard]) -> str:
    contents = [(it.key, it.dtype, it.shape, it.start, it.size, it.digest) for it in shards]
    return xxhash.xxh3_128_hexdigest(encode(contents))


def digest_of_version(ranks: Sequence[str]) -> str:
    """Combine the ranks' digests into one.

    It tells apart two versions with the same number, as after a restart from a checkpoint.
    """
    return xxhash.xxh3_128_hexdigest(encode(ranks))


def catalogue_of(shards: Iterable[Shard]) -> Catalogue:
    """Group shards by key and check them. If several ranks published a box, the first is used."""
    catalogue: Catalogue = {}
    split = set()
    for shard in shards:
        if (known := catalogue.get(shard.key)) is None:
            catalogue[shard.key] = [shard]
            if shard.size != shard.shape:
                split.add(shard.key)
        elif (shard.dtype, shard.shape) != (known[0].dtype, known[0].shape):
            raise VersionUnavailable(
                f"one rank published {shard.key!r} as {known[0].dtype} {known[0].shape} and "
                f"another as {shard.dtype} {shard.shape}; a sharded tensor must be a DTensor"
            )
        elif all((shard.start, shard.size) != (it.start, it.size) for it in known):
            known.append(shard)
            split.add(shard.key)
    layouts = {  # Layers are alike, so there are few distinct layouts to check.
        (catalogue[key][0].shape, tuple((it.start, it.size) for it in catalogue[key])): key
        for key in split
    }
    for (shape, boxes), key in layouts.items():
        if not _tile(shape, boxes):
            raise VersionUnavailable(
                f"the published shards of {key!r} do not cover it exactly once; every rank of its "
                "device mesh must publish, with its own rank= and the same world_size="
            )
    return catalogue


def contents_of(shards: list[Shard]) -> frozenset[object]:
    """Return a value that is equal for keys that were published with equal boxes and values."""
    return frozenset((it.dtype, it.shape, it.start, it.size, it.digest) for it in shards)


def ties_of(catalogue: Catalogue) -> dict[str, str]:
    """Map each key that is tied on every rank to the earlier key that it is tied to."""
    return {
        key: tie
        for key, shards in catalogue.items()
        if (tie := shards[0].tie) is not None
        and all(shard.tie == tie for shard in shards)
        # The earlier key may have been taken from another rank, where it has other values.
        and contents_of(shards) == contents_of(catalogue.get(tie, []))
    }


def _tile(shape: Shape, boxes: Sequence[tuple[Shape, Shape]]) -> bool:
    """Tell whether the boxes cover a tensor of that shape exactly once."""

    def overlap(one: tuple[Shape, Shape], other: tuple[Shape, Shape]) -> bool:
        axes = zip(*one, *other, strict=True)
        return all(max(a, b) < min(a + m, b + n) for a, m, b, n in axes)

    covered = sum(math.prod(size) for _, size in boxes)
    pairs = itertools.combinations(boxes, 2)
    return covered == math.prod(shape) and not any(itertools.starmap(overlap, pairs))
