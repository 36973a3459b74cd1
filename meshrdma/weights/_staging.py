"""Fetches a reader's share of a version into a copy in host memory."""

import array
import collections
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy

import meshrdma
from meshrdma._memory.describe import describe
from meshrdma._memory.strided import Strided, copy_ranges, dense
from meshrdma.weights import _boxes, _manifest, _reading
from meshrdma.weights._boxes import Piece, Ranges
from meshrdma.weights._catalogue import Catalogue, Shard, Version
from meshrdma.weights._channel import Cache
from meshrdma.weights._directory import Offer
from meshrdma.weights._manifest import CHUNK_BYTES, Integers, integers
from meshrdma.weights._progress import Progress, reporting
from meshrdma.weights._publisher import REUSE_SECONDS
from meshrdma.weights._slabs import ALIGNMENT, Bytes, Slab, aligned, check_room
from meshrdma.weights._sources import Sources
from meshrdma.weights._store import READY, Store, state_of

# Each is a key and a wanted box of that tensor, or None for all of it. A key may come again.
Wants = Collection[tuple[str, Ranges | None]]
# Each is a shard, and the address of a caller's dense tensor that may hold it already.
Probes = list[tuple[Shard, int]]

REMEDY = "pull with in_place=True, which needs no copy"


class Staged:
    """The chunks and pieces of one version that a reader has. They never change."""

    def __init__(self, version: Version, store: Store) -> None:
        self.version, self.store = version, store
        self.array: Bytes | None = None  # It holds everything, unless the copy grows as it is read.
        self.shards: dict[int, int] = {}  # A copy that grows has a region for each shard.
        # These are the pieces that were read exactly, by their shards' first chunks.
        self.exact = collections.defaultdict[int, list[tuple[Ranges, Strided]]](list)
        self._exact_hashes: list[tuple[Strided, _manifest.Hashes]] = []

    def add_exact(self, piece: Piece, memory: Strided) -> None:
        self.exact[piece.shard.first].append((piece.ranges, memory))
        self._exact_hashes.append((memory, _hash_of(memory)))

    def is_intact(self) -> bool:
        if self.store.is_suspect:
            ready = numpy.flatnonzero(state_of(self.store.index) == READY)
            self.store.is_suspect = not _is_intact(self.store, self.version, ready) or any(
                (_hash_of(memory) != was).any() for memory, was in self._exact_hashes
            )
        return not self.store.is_suspect

    def has_shards(self, firsts: Integers, nbytes: Integers) -> bool:
        return self.store.has(_manifest.chunks_from(firsts, -(-nbytes // CHUNK_BYTES), firsts)[0])

    def find(self, piece: Piece) -> Strided | None:
        """Return where the copy has that piece, if it does."""
        first, chunks = piece.shard.first, piece.chunk_range()
        if self.store.has(ids := numpy.arange(first + chunks.start, first + chunks.stop)):
            return piece.within(int(self.store.addresses[ids[0]]) - chunks.start * CHUNK_BYTES)
        for box, memory in self.exact.get(first, ()):
            if all(
                it[0] in own and it[-1] in own for it, own in zip(piece.ranges, box, strict=True)
            ):
                return memory.part(
                    tuple(map(_boxes.shifted, piece.ranges, (it.start for it in box)))
                )
        return None

    def sources_of(self, key: str, ranges: Ranges) -> list[tuple[Ranges, Strided]]:
        """Return each part of a box of a tensor: its position in the box, and its memory."""
        parts = []
        for piece in _boxes.cut(self.version.catalogue.shards[key], ranges):
            if (memory := self.find(piece)) is None:
                raise ValueError(
                    f"that part of {key!r} was not fetched; pass its tensor to `fetch`"
                )
            parts.append((piece.positions, memory))
        return parts


class _Plan(NamedTuple):
    """Where each wanted chunk and piece goes in a slab."""

    ids: Integers
    offsets: Integers
    exact: list[tuple[Piece, int]]
    nbytes: int


def stage(
    sources: Sources,
    wants: Wants,
    probes: Callable[[], Probes],
    progress: Progress,
    *,
    verify: bool,
    offer: bool,
) -> Staged:
    channel, version = sources.channel, sources.version
    plan = _plan(version.catalogue, wants, by_chunks=verify or offer)
    # A version that this agent offers already may have no other holder, so it stays until replaced.
    if (own := channel.offered(sources.listed.id)) is None:
        if (ending := channel.withdraw_offer(timeout=0)) is not None:
            meshrdma.wait([ending], REUSE_SECONDS)
    elif (
        offer
        and not own.is_in_place
        and len(own.regions) == 1
        and own.record is not None
        and (own.record.rank, own.record.world_size) == sources.rank_in_world
        and _is_intact(own, version, plan.ids)
    ):
        staged = Staged(version, own)
        staged.array = own.regions[0][0]
        return staged

    staged = Staged(version, store := Store(len(version.catalogue.sizes)))
    slab, staged.array, earlier = _take_slab(sources, plan)
    store.place(
        plan.ids, store.add([(staged.array, describe(staged.array))]), slab.address + plan.offsets
    )
    try:
        if earlier is not None:
            _adopt(staged, *_in_cache(earlier, version, plan.ids, store))
        else:
            _adopt(staged, *probe(version, probes(), within=store))
        del earlier
        missing = plan.ids[state_of(store.index[plan.ids]) != READY]
        pieces = [
            (
                piece,
                dense(slab.address + at, tuple(map(len, piece.ranges)), piece.shard.kind.itemsize),
            )
            for piece, at in plan.exact
        ]
        total = int(version.catalogue.sizes[missing].sum()) + sum(it.nbytes for _, it in pieces)
        with reporting(progress, version, total) as on_bytes:
            fill(
                sources, store, missing, on_bytes, offered=plan.ids if offer else None, verify=True
            )
            _reading.read_pieces(sources, pieces, on_bytes, verify=False)
    finally:
        ready = numpy.flatnonzero(state_of(store.index) == READY)
        channel.keep(Cache(slab, version.catalogue, version.hashes[ready], store.addresses[ready]))
    for piece, memory in pieces:
        staged.add_exact(piece, memory)
    if own is not None and not offer:
        channel.withdraw_offer(only=own, timeout=0)
    return staged


def fill(
    sources: Sources,
    store: Store,
    missing: Integers,
    on_bytes: _reading.OnBytes,
    *,
    offered: Integers | None,
    verify: bool,
) -> None:
    """Read chunks into their places in the store. With `offered`, serve them as they arrive."""
    sizes = sources.version.catalogue.sizes

    def on_ready(ids: Integers) -> None:
        store.set_ready(ids)
        on_bytes(int(sizes[ids].sum()))

    try:
        if offered is not None:
            begin_offer(sources, store, offered)
        _reading.ChunkRead(
            sources, missing, store.addresses[missing], on_ready, verify=verify
        ).run()
    except BaseException:
        store.index[state_of(store.index) != READY] = 0  # Nobody should wait for these any longer.
        if offered is not None:
            sources.channel.abandon_offer(store)
        raise
    if offered is not None:
        complete_offer(sources, store)


def begin_offer(sources: Sources, store: Store, ids: Integers) -> None:
    listed = sources.listed
    sources.share = _manifest.digest_of(ids.tobytes())
    store.manifests = sources.version.manifests
    record = Offer(
        listed.number, listed.id, listed.order, store.prefix, sources.share, *sources.rank_in_world
    )
    sources.channel.offer(record, store)
    sources.relist(at_once=True)


def complete_offer(sources: Sources, store: Store) -> None:
    catalogue = sources.version.catalogue
    sources.channel.complete_offer(store, is_whole=store.has(_plan_for_all(catalogue).ids))


def stage_lazily(sources: Sources, staged: Staged, pieces: list[Piece]) -> None:
    """Add the chunks around those pieces to a copy that grows a shard at a time."""
    store = staged.store
    wanted = []
    for piece in pieces:
        shard, chunks = piece.shard, piece.chunk_range()
        if shard.first not in staged.shards:
            check_room(shard.nbytes, "open it without offer=True")
            copy = numpy.empty(shard.nbytes, numpy.uint8)
            staged.shards[shard.first] = store.add([(copy, describe(copy))])
        region, ids = staged.shards[shard.first], shard.ids[chunks.start : chunks.stop]
        ids = ids[state_of(store.index[ids]) != READY]
        store.place(
            ids, region, store.regions[region][1].origin + (ids - shard.first) * CHUNK_BYTES
        )
        wanted.append(ids)
    if wanted:
        fill(sources, store, numpy.concatenate(wanted), lambda _: None, offered=None, verify=True)


def probe(version: Version, probes: Probes, within: Store) -> tuple[Integers, Integers]:
    """Return the chunks that a caller's tensors may hold already, with their addresses.

    Only the first chunk of each tensor is hashed here, since usually all of them have changed.
    """
    firsts, nbytes = (
        integers([it.first for it, _ in probes]),
        integers([it.nbytes for it, _ in probes]),
    )
    origins = integers([address for _, address in probes])
    hashes = _manifest.hash_chunks(origins, version.catalogue.sizes[firsts])
    same = _manifest.are_equal(hashes, version.hashes[firsts]) & (within.index[firsts] != 0)
    counts = -(-nbytes[same] // CHUNK_BYTES)
    return _manifest.chunks_from(firsts[same], counts, origins[same])


def keep_right(version: Version, store: Store, ids: Integers) -> None:
    """Mark as ready those of the chunks whose places in the store hold the right bytes."""
    hashes = _manifest.hash_chunks(store.addresses[ids], version.catalogue.sizes[ids])
    store.set_ready(ids[_manifest.are_equal(hashes, version.hashes[ids])])


def _adopt(staged: Staged, ids: Integers, addresses: Integers) -> None:
    """Take chunks from elsewhere in this process. They count only once they have been checked."""
    places, sizes = staged.store.addresses[ids], staged.version.catalogue.sizes[ids]
    moved = places != addresses
    copy_ranges(places[moved], addresses[moved], sizes[moved])
    keep_right(staged.version, staged.store, ids)


def _hash_of(memory: Strided) -> _manifest.Hashes:
    return _manifest.hash_chunks(integers([memory.origin]), integers([memory.nbytes]))


def _is_intact(store: Store, version: Version, ids: Integers) -> bool:
    if not store.has(ids):
        return False
    hashes = _manifest.hash_chunks(store.addresses[ids], version.catalogue.sizes[ids])
    return bool(_manifest.are_equal(hashes, version.hashes[ids]).all())


def _take_slab(sources: Sources, plan: _Plan) -> tuple[Slab, Bytes, Cache | None]:
    """Reuse the last fetch's slab if it is free, and its chunks lie where they will be needed."""
    channel = sources.channel
    with channel.lock:
        cache = channel.cache
        channel.keep(None)
        if (
            cache
            and cache.slab.is_free_for(plan.nbytes)
            and cache.catalogue is sources.version.catalogue
        ):
            return cache.slab, cache.slab.lend(), cache
    if cache and not numpy.isin(cache.hashes[:, 0], sources.version.hashes[plan.ids, 0]).any():
        cache = None  # It has nothing to give, so its memory is freed before more is taken.
    slab = Slab(plan.nbytes, REMEDY)
    return slab, slab.lend(), cache


def _in_cache(
    cache: Cache, version: Version, ids: Integers, store: Store
) -> tuple[Integers, Integers]:
    """Return the chunks that the cache has, by their hashes, with their addresses there."""
    if not len(cache.hashes) or not len(ids):
        return ids[:0], ids[:0]
    wanted, places = version.hashes[ids], store.addresses[ids]
    by_hash, by_address = cache.hashes[:, 0].argsort(), cache.addresses.argsort()
    last = len(by_hash) - 1
    at = by_hash[cache.hashes[by_hash, 0].searchsorted(wanted[:, 0]).clip(max=last)]
    # Of equal chunks, such as those of zeros, the one that needs no copy is best.
    there = by_address[cache.addresses[by_address].searchsorted(places).clip(max=last)]
    at = numpy.where(_manifest.are_equal(cache.hashes[there], wanted), there, at)
    has = _manifest.are_equal(cache.hashes[at], wanted)
    return ids[has], cache.addresses[at[has]]


def _plan(catalogue: Catalogue, wants: Wants, *, by_chunks: bool) -> _Plan:
    """With `by_chunks`, a part of a shard is fetched as the whole chunks around it."""
    if [None if box else key for key, box in wants] == catalogue.keys:
        return _plan_for_all(catalogue)
    return _make_plan(catalogue, wants, by_chunks=by_chunks)


def _plan_for_all(catalogue: Catalogue) -> _Plan:
    if catalogue.plan_for_all is None:
        catalogue.plan_for_all = _make_plan(
            catalogue, dict.fromkeys(catalogue.keys).items(), by_chunks=True
        )
    plan: _Plan = catalogue.plan_for_all
    return plan


def _make_plan(catalogue: Catalogue, wants: Wants, *, by_chunks: bool) -> _Plan:
    wanted: dict[int, tuple[Shard, list[range]]] = {}  # It has chunks by their shard's first.
    pieces: dict[tuple[int, Ranges], Piece] = {}
    for key, box in wants:
        if box is None:
            for shard in catalogue.shards[key]:
                if shard.nbytes:
                    wanted[shard.first] = shard, [range(-(-shard.nbytes // CHUNK_BYTES))]
            continue
        for piece in _boxes.cut(catalogue.shards[key], box):
            first = piece.shard.first
            if by_chunks or piece.is_whole:
                wanted.setdefault(first, (piece.shard, []))[1].append(piece.chunk_range())
            else:
                pieces[first, piece.ranges] = piece
    rows, end = array.array("q"), 0
    for first, (shard, spans) in wanted.items():
        # This leaves no gap between the shards of a tensor, so that they can be viewed as one.
        end += -end % min(shard.kind.itemsize & -shard.kind.itemsize, ALIGNMENT)
        for span in spans if len(spans) == 1 else _boxes.joined(spans):
            rows.extend((first + span.start, len(span), end))
            end += min(shard.nbytes, span.stop * CHUNK_BYTES) - span.start * CHUNK_BYTES
    exact = []
    for piece in pieces.values():
        exact.append((piece, end := aligned(end)))
        end += piece.within(0).nbytes
    return _Plan(*_manifest.chunks_from(*integers(rows).reshape(-1, 3).T), exact, end)
