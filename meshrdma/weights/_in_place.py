"""Pulls straight into a caller's tensors, with no copy in between."""

from typing import Any

from meshrdma._memory import dtypes
from meshrdma._memory.describe import allocate, describe
from meshrdma._memory.strided import Strided
from meshrdma.weights import _boxes, _convert, _manifest, _reading, _staging, _state
from meshrdma.weights._boxes import Piece
from meshrdma.weights._catalogue import Shard
from meshrdma.weights._destination import Destination
from meshrdma.weights._manifest import Integers, integers
from meshrdma.weights._matching import Target
from meshrdma.weights._progress import Progress, reporting
from meshrdma.weights._sources import Sources
from meshrdma.weights._store import READY, Store, state_of


def pull(
    sources: Sources, destination: Destination, progress: Progress, *, verify: bool, offer: bool
) -> Any:
    """Fill the destination, and return its state."""
    new, new_targets = destination.allocate_new()
    try:
        destination.prepare_in_place()
        targets = [it for it in (*destination.targets, *new_targets) if it.twin is None]
        # An offer of these same tensors is about to change. Its readers check, and go elsewhere.
        sources.channel.withdraw_offer(timeout=0)
        _Read(sources, targets).run(progress, destination.probes(), verify=verify, offer=offer)
    finally:
        _state.release(it.local for it in new_targets)
    return destination.finish_in_place(new)


class _Read:
    """Whole shards that land densely in host memory are read as chunks, and the rest as pieces."""

    def __init__(self, sources: Sources, targets: list[Target]) -> None:
        self._sources, self._version = sources, sources.version
        self._store = Store(len(self._version.catalogue.sizes))
        self._store.is_in_place = True
        # Each has a whole shard, the number of the region that it lands in, and its memory there.
        self._whole: dict[int, tuple[Shard, int, Strided]] = {}
        self._pieces: list[tuple[Piece, Strided]] = []
        self._copies: list[tuple[Strided, Strided]] = []  # These are tied only where published.
        self._casts: list[Target] = []
        for target in targets:
            self._add(target)

    def run(
        self, progress: Progress, probes: _staging.Probes, *, verify: bool, offer: bool
    ) -> None:
        sources, store, version = self._sources, self._store, self._version
        ids = self._place([it for it in self._whole.values() if not it[2].gpu])
        _staging.keep_right(version, store, _staging.probe(version, probes, within=store)[0])
        missing = ids[state_of(store.index[ids]) != READY]
        total = int(version.catalogue.sizes[missing].sum()) + sum(
            it.nbytes for _, it in self._pieces
        )
        with reporting(progress, version, total) as on_bytes:
            _staging.fill(
                sources, store, missing, on_bytes, offered=ids if offer else None, verify=verify
            )
            _reading.read_pieces(sources, self._pieces, on_bytes, verify=verify)
        for target, source in self._copies:
            target.copy_from(source)
        for cast in self._casts:
            self._cast(cast, verify)
        if offer and len(on_gpu := self._place([it for it in self._whole.values() if it[2].gpu])):
            store.set_ready(on_gpu)
            _staging.complete_offer(sources, store)

    def _add(self, target: Target) -> None:
        assert target.key is not None
        shards, memory = self._version.catalogue.shards[target.key], target.local.memory
        if shards[0].kind.dtype != memory.dtype:
            self._casts.append(target)
            return
        region = None
        cuts = (
            [(None, memory)]
            if target.plain
            else [(piece, memory.part(piece.positions)) for piece in _boxes.cut(shards, target.box)]
        )
        for piece, part in cuts:
            shard = shards[0] if piece is None else piece.shard
            is_whole = piece is None or (piece.is_whole and part.is_dense and memory.is_dense)
            if is_whole and shard.first in self._whole:
                self._copies.append((part, self._whole[shard.first][2]))
                continue
            if is_whole:
                region = (
                    self._store.add([(target.local.tensor, memory)]) if region is None else region
                )
                self._whole[shard.first] = shard, region, part
            if piece is not None and (part.gpu or not is_whole):
                self._pieces.append((piece, part))

    def _place(self, shards: list[tuple[Shard, int, Strided]]) -> Integers:
        rows = [(it.first, it.kind.chunks, region, memory.origin) for it, region, memory in shards]
        firsts, counts, regions, origins = integers(rows).reshape(-1, 4).T
        ids, addresses = _manifest.chunks_from(firsts, counts, origins)
        self._store.place(ids, regions.repeat(counts), addresses)
        return ids

    def _cast(self, target: Target, verify: bool) -> None:
        assert target.key is not None
        shards, memory = self._version.catalogue.shards[target.key], target.local.memory
        tensor = allocate(memory.shape, dtypes.from_name(shards[0].kind.dtype, memory.library))
        scratch = describe(tensor)
        pieces = [(it, scratch.part(it.positions)) for it in _boxes.cut(shards, target.box)]
        _reading.read_pieces(self._sources, pieces, lambda _: None, verify=verify)
        memory.copy_from(describe(_convert.converted(tensor, memory.dtype)))
