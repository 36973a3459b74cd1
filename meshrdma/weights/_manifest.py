"""The manifest, in which one rank describes what it has published.

A *shard* is the box of one tensor that one rank has. A shard's bytes, in row-major order, are cut
into *chunks*, which are the unit of hashing, of reuse and of spreading.
"""

import math
from typing import Any

import msgspec
import numpy
import xxhash
from msgspec import Struct
from numpy.typing import NDArray

from meshrdma import _core

CHUNK_BYTES = 2**20
# A key with this prefix is a module's non-persistent buffer, which is no part of its state.
BUFFER_PREFIX = "\0"

Shape = tuple[int, ...]
Integers = NDArray[numpy.int64]
Hashes = NDArray[numpy.uint64]  # It has a row of two words for each chunk.


class Kind(Struct, frozen=True, array_like=True, gc=False):
    """All that describes a shard, other than its key. The layers of a model share a few kinds."""

    dtype: str
    itemsize: int
    library: str
    shape: Shape  # of the whole tensor
    start: Shape
    size: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.size) * self.itemsize

    @property
    def chunks(self) -> int:
        return -(-self.nbytes // CHUNK_BYTES)


class Layout(Struct, frozen=True):
    """A rank's shards. Its chunks are those of its keys in order, leaving out the tied keys."""

    keys: list[str]
    kinds: list[Kind]
    kind_of: list[int]
    ties: dict[int, int]  # It maps a key's position to that of an earlier key with the same memory.


class Manifest(Struct, frozen=True):
    layout: bytes  # It stays encoded, so that a reader sees at once when it has not changed.
    hashes: bytes
    tree: Any  # See _tree.py.
    metadata: dict[str, Any]


encode = msgspec.msgpack.Encoder().encode
decode_layout = msgspec.msgpack.Decoder(Layout).decode
decode_manifests = msgspec.msgpack.Decoder(list[Manifest]).decode


def digest_of(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(encode(value))


def chunks_of(sizes: Integers, origins: Integers) -> tuple[Integers, Integers]:
    """Cut byte ranges into chunks. Return each chunk's size, and its start."""
    counts = -(-sizes // CHUNK_BYTES)
    offsets = steps_within(counts) * CHUNK_BYTES
    chunk_sizes = numpy.minimum(sizes.repeat(counts) - offsets, CHUNK_BYTES)
    return chunk_sizes, origins.repeat(counts) + offsets


def chunks_from(firsts: Integers, counts: Integers, origins: Integers) -> tuple[Integers, Integers]:
    """Expand runs of consecutive chunks. Return each chunk's id, and its start."""
    steps = steps_within(counts)
    return firsts.repeat(counts) + steps, origins.repeat(counts) + steps * CHUNK_BYTES


def steps_within(counts: Integers) -> Integers:
    """Return `range(count)` for each count, all joined into one array."""
    steps: Integers = numpy.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    return steps


def integers(values: Any) -> Integers:
    return numpy.array(values, numpy.int64)


def hash_chunks(addresses: Integers, sizes: Integers) -> Hashes:
    """Hash chunks in host memory."""
    views = map(_core.view_memory, addresses.copy().data, sizes.copy().data)
    return hashes_from(b"".join(map(xxhash.xxh3_128_digest, views)))


def hashes_from(digests: bytes) -> Hashes:
    return numpy.frombuffer(digests, numpy.uint64).reshape(-1, 2)


def are_equal(one: Hashes, other: Hashes) -> NDArray[numpy.bool_]:
    equal: NDArray[numpy.bool_] = (one[:, 0] == other[:, 0]) & (one[:, 1] == other[:, 1])
    return equal
