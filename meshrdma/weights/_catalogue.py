"""Joins the ranks' manifests into one version, and checks that they fit together."""

import array
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy
from msgspec import Struct

from meshrdma._errors import VersionUnavailable
from meshrdma.weights import _manifest, _tree
from meshrdma.weights._manifest import BUFFER_PREFIX, Integers, Kind, Manifest, Shape, integers

_KEYS_LISTED = 8


class Shard(Struct, frozen=True, gc=False):
    kind: Kind
    first: int  # the id of its first chunk; the others follow it
    nbytes: int

    @property
    def ids(self) -> Integers:
        return numpy.arange(self.first, self.first + self.kind.chunks)


class Catalogue:
    """Which shards make up each tensor. It does not depend on their values, so versions share it.

    It gives every distinct chunk an id. Tied keys share ids, and so do ranks with the same box.
    """

    def __init__(self, layouts: list[bytes]) -> None:
        self.layouts = layouts
        self.shards: dict[str, tuple[Shard, ...]] = {}
        # For each rank, the ids of the chunks that it has, and their positions among its own.
        self.ranks: list[tuple[Integers, Integers]] = []
        self.plan_for_all: Any = None  # _staging.py keeps its plan for every tensor here.
        self._shard_bytes: list[int] = []
        self._chunks = 0
        for layout in layouts:
            self._add_rank(_manifest.decode_layout(layout))
        sizes = integers(self._shard_bytes)
        self.sizes, _ = _manifest.chunks_of(sizes, sizes)
        del self._shard_bytes
        self._check_tiling()

    @functools.cached_property
    def keys(self) -> list[str]:
        return [key for key in self.shards if not key.startswith(BUFFER_PREFIX)]

    def keys_with(self, ids: Integers) -> str:
        """Name the tensors that hold any of those chunks, for an error message."""
        wanted = set(ids.tolist())
        keys = [
            repr(key.removeprefix(BUFFER_PREFIX))
            for key, shards in self.shards.items()
            if any(not wanted.isdisjoint(shard.ids.tolist()) for shard in shards)
        ]
        return ", ".join(keys[:_KEYS_LISTED]) + (", ..." if len(keys) > _KEYS_LISTED else "")

    def _add_rank(self, layout: _manifest.Layout) -> None:
        figures = [(kind, kind.chunks, kind.nbytes) for kind in layout.kinds]
        tied_to = set(layout.ties.values())
        own: dict[int, tuple[Shard, int]] = {}  # It has their shards and positions in this rank.
        rows, end = array.array("q"), 0
        for index, (key, kind_index) in enumerate(zip(layout.keys, layout.kind_of, strict=True)):
            kind, chunks, nbytes = figures[kind_index]
            if (tie := layout.ties.get(index)) is None:
                twin, position, end = None, end, end + chunks
            else:
                twin, position = own[tie]
            known = self.shards.get(key, ())
            if known and key.startswith(BUFFER_PREFIX):
                # Such a buffer is often a cache, which may differ between ranks.
                own[index] = known[0], position
                continue
            if (shard := _with_same_box(key, known, kind) if known else None) is None:
                if (shard := twin) is None:
                    shard = Shard(kind, self._chunks, nbytes)
                    self._chunks += chunks
                    self._shard_bytes.append(nbytes)
                self.shards[key] = (*known, shard)
            if index in tied_to:
                own[index] = shard, position
            rows.extend((shard.first, position, chunks))
        firsts, positions, counts = integers(rows).reshape(-1, 3).T
        steps = _manifest.steps_within(counts)
        ids, positions = firsts.repeat(counts) + steps, positions.repeat(counts) + steps
        order = ids.argsort(kind="stable")
        self.ranks.append((ids[order], positions[order]))

    def _check_tiling(self) -> None:
        # Layers are alike, so there are few distinct sets of boxes to check.
        distinct = {
            tuple(shard.kind for shard in shards): key
            for key, shards in self.shards.items()
            if len(shards) > 1 or shards[0].kind.size != shards[0].kind.shape
        }
        for kinds, key in distinct.items():
            if not _cover_once(kinds[0].shape, kinds):
                raise VersionUnavailable(
                    f"the published shards of {key!r} do not cover it exactly once; every rank of "
                    "its device mesh must publish, with its own rank= and the same world_size="
                )


class Version:
    """One set of bytes under a number. It never changes."""

    def __init__(
        self, name: str, number: int, manifests: list[Manifest], earlier: Catalogue | None
    ) -> None:
        """`earlier` is reused if the ranks' layouts have not changed since."""
        self.name, self.number, self.manifests = name, number, manifests
        layouts = [manifest.layout for manifest in manifests]
        self.catalogue = earlier if earlier and earlier.layouts == layouts else Catalogue(layouts)
        self.hashes = self._join_hashes()
        self.tree = _tree.merge([manifest.tree for manifest in manifests])
        self.metadata: dict[str, Any] = {}
        for manifest in manifests:
            for key, value in manifest.metadata.items():
                _tree.check_equal(
                    f"the metadata {key!r}", self.metadata.setdefault(key, value), value
                )

    def __str__(self) -> str:
        return f"version {self.number} of {self.name!r}"

    def contents_of(self, key: str) -> object:
        """Return a value that is equal for keys that were published with equal boxes and bytes."""
        return {(it.kind, self.hashes[it.ids].tobytes()) for it in self.catalogue.shards[key]}

    def _join_hashes(self) -> _manifest.Hashes:
        hashes = numpy.zeros((len(self.catalogue.sizes), 2), numpy.uint64)
        claims = [
            (ids, _manifest.hashes_from(manifest.hashes)[positions])
            for (ids, positions), manifest in zip(self.catalogue.ranks, self.manifests, strict=True)
        ]
        for ids, claimed in claims:
            hashes[ids] = claimed
        for rank, (ids, claimed) in enumerate(claims):
            if not (agrees := _manifest.are_equal(hashes[ids], claimed)).all():
                raise VersionUnavailable(
                    f"rank {rank} and another have published different values for the same "
                    f"elements of {self.catalogue.keys_with(ids[~agrees])}; give each rank's "
                    "tensor a key of its own, or make it a DTensor over all the ranks"
                )
        return hashes


def _with_same_box(key: str, known: Sequence[Shard], kind: Kind) -> Shard | None:
    first = known[0].kind
    if (kind.dtype, kind.shape) != (first.dtype, first.shape):
        raise VersionUnavailable(
            f"one rank published {key!r} as {first.dtype} {first.shape} and another as "
            f"{kind.dtype} {kind.shape}; a sharded tensor must be a DTensor"
        )
    return next(
        (it for it in known if (it.kind.start, it.kind.size) == (kind.start, kind.size)), None
    )


def _cover_once(shape: Shape, kinds: Sequence[Kind]) -> bool:
    def overlap(one: Kind, other: Kind) -> bool:
        axes = zip(one.start, one.size, other.start, other.size, strict=True)
        return all(max(a, b) < min(a + m, b + n) for a, m, b, n in axes)

    covered = sum(math.prod(kind.size) for kind in kinds)
    pairs = itertools.combinations(kinds, 2)
    return covered == math.prod(shape) and not any(itertools.starmap(overlap, pairs))
