"""Reads chunks and pieces of a version from its holders, checks them, and replaces lost holders."""

import collections
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy

import meshrdma
from meshrdma._core import Transfer
from meshrdma._errors import (
    ChecksumMismatch,
    MeshError,
    PeerUnavailable,
    RegionNotFound,
    StaleRegion,
)
from meshrdma._memory.describe import describe
from meshrdma._memory.strided import Strided
from meshrdma.weights import _manifest
from meshrdma.weights._boxes import Piece
from meshrdma.weights._holders import Holder, Move
from meshrdma.weights._manifest import CHUNK_BYTES, Integers, integers
from meshrdma.weights._sources import POLL_SECONDS, Sources
from meshrdma.weights._store import ABSENT, PROMISED, READY, offset_of, region_of, state_of

_TRIES = 3
_BATCHES_IN_FLIGHT = 2
_LARGEST_BATCH = 8 * 2**20
_BATCHES_IN_A_CHAIN = 128  # Each reader in a chain lags the one before it by a batch.
_PROMISE_POLL_SECONDS = 0.002
_PROMISE_SECONDS = 2.0
_SCRATCH_BYTES = 64 * 2**20

OnBytes = Callable[[int], object]


@dataclass(eq=False)
class _Queue:
    """The chunks that one holder is to send, as positions in the read's arrays."""

    holder: Holder
    waiting: Integers
    in_flight: dict[Transfer, Integers] = field(default_factory=dict)
    heard_at: float = field(default_factory=time.monotonic)


class ChunkRead:
    """One read of chunks into host memory. When `run` ends, nothing touches that memory."""

    def __init__(
        self,
        sources: Sources,
        ids: Integers,
        addresses: Integers,
        on_ready: Callable[[Integers], object],
        *,
        verify: bool,
    ) -> None:
        """`on_ready` gets the ids of the chunks as they arrive, after any check."""
        self._sources, self._ids, self._addresses = sources, ids, addresses
        self._on_ready, self._verify = on_ready, verify
        self._version = sources.version
        self._sizes = self._version.catalogue.sizes[ids]
        self._entries = numpy.zeros(len(ids), numpy.int64)
        self._unassigned = [numpy.arange(len(ids))] if len(ids) else []
        self._queues: list[_Queue] = []
        self._tries = collections.Counter[Holder]()
        self._wrong: dict[Holder, Integers] = {}  # These chunks failed their check.
        self._error: MeshError | None = None
        share = int(self._sizes.sum()) // _BATCHES_IN_A_CHAIN
        self._batch_bytes = (
            max(min(share, _LARGEST_BATCH), CHUNK_BYTES) if sources.share else _LARGEST_BATCH
        )

    def run(self) -> None:
        try:
            while self._unassigned or self._queues:
                self._sources.check_not_stopped()
                if self._unassigned:
                    self._assign()
                self._for_each_queue(self._submit)
                self._wait()
                self._for_each_queue(self._collect)
        finally:
            cancel_all([transfer for queue in self._queues for transfer in queue.in_flight])

    def _assign(self) -> None:
        left = numpy.sort(numpy.concatenate(self._unassigned))
        self._unassigned = []
        self._sources.relist(at_once=(is_listed := self._error is not None))
        while len(left):
            tries = self._tries.total()
            for tier in self._sources.tiers():
                if len(left := self._share_among(tier, left)) == 0:
                    return
            if self._tries.total() == tries:
                if is_listed:
                    raise self._failure(left)
                self._sources.relist(at_once=(is_listed := True))

    def _share_among(self, tier: list[Holder], left: Integers) -> Integers:
        """Give the holders the chunks that they have, in turns. Return the other chunks."""
        tier = [holder for holder in tier if self._tries[holder] < _TRIES]
        for holder in tier:
            holder.begin()
        found = []
        for holder in tier:
            try:
                entries = holder.locate(
                    self._version.catalogue, self._ids[left], self._sources.finish
                )
            except MeshError as error:
                self._blame(holder, error)
                continue
            has = state_of(entries) >= (PROMISED if holder.is_ahead else READY)
            if holder in self._wrong:
                has &= ~numpy.isin(left, self._wrong[holder])
            if has.any():
                found.append((holder, numpy.flatnonzero(has), entries[has]))
        counts = numpy.zeros(len(left), numpy.int64)
        for _, at, _ in found:
            counts[at] += 1
        turns = (self._sizes[left].cumsum() // CHUNK_BYTES // 2) % counts.clip(min=1)
        for holder, at, entries in found:
            if (is_its_turn := turns[at] == 0).any():
                self._entries[left[at[is_its_turn]]] = entries[is_its_turn]
                self._queues.append(_Queue(holder, left[at[is_its_turn]]))
            turns[at] -= 1
        return left[numpy.flatnonzero(counts == 0)]

    def _for_each_queue(self, step: Callable[[_Queue], None]) -> None:
        for queue in self._queues.copy():
            try:
                step(queue)
            except _HolderFailed as failed:
                cancel_all(list(queue.in_flight))
                self._queues.remove(queue)
                self._unassigned += [queue.waiting, *queue.in_flight.values()]
                self._blame(queue.holder, failed.args[0])
            else:
                if not queue.in_flight and not len(queue.waiting):
                    self._queues.remove(queue)

    def _submit(self, queue: _Queue) -> None:
        while len(queue.waiting) and len(queue.in_flight) < _BATCHES_IN_FLIGHT:
            batch = queue.waiting[:4096]
            batch = batch[: self._sizes[batch].cumsum().searchsorted(self._batch_bytes) + 1]
            try:
                if not len(batch := self._ready_part(queue.holder, batch)):
                    return
                arrays = self._entries[batch], self._sizes[batch], self._addresses[batch]
                transfer = queue.holder.read_chunks(*arrays, self._sources.finish)
            except MeshError as error:
                raise _HolderFailed(error) from None
            queue.waiting = queue.waiting[len(batch) :]
            if not queue.in_flight:
                queue.heard_at = time.monotonic()
            if transfer is None:
                self._accept(queue.holder, batch)
            else:
                queue.in_flight[transfer] = batch

    def _ready_part(self, holder: Holder, batch: Integers) -> Integers:
        """Return the start of the batch, as far as the holder has its chunks by now."""
        if (state_of(self._entries[batch]) != READY).any():
            entries = holder.locate(self._version.catalogue, self._ids[batch], self._sources.finish)
            if (state_of(entries) == ABSENT).any():
                raise RegionNotFound(f"{holder.peer!r} has given up fetching it")
            self._entries[batch] = entries
        return batch[: numpy.append(state_of(self._entries[batch]) == READY, False).argmin()]

    def _wait(self) -> None:
        is_polling = any(
            len(it.waiting) and len(it.in_flight) < _BATCHES_IN_FLIGHT for it in self._queues
        )
        seconds = _PROMISE_POLL_SECONDS if is_polling else POLL_SECONDS
        if transfers := [transfer for queue in self._queues for transfer in queue.in_flight]:
            meshrdma.wait(transfers, seconds, "first")
        elif is_polling:
            time.sleep(seconds)

    def _collect(self, queue: _Queue) -> None:
        holder = queue.holder
        for transfer in [it for it in queue.in_flight if it.done()]:
            if (error := transfer.exception()) is not None:
                raise _HolderFailed(error)
            self._accept(holder, queue.in_flight.pop(transfer))
            queue.heard_at = time.monotonic()
        if queue.in_flight:
            limit = self._sources.stall_seconds(holder)
        else:
            # Those nearer the head of a chain give up first, and then feed the others again.
            limit = _PROMISE_SECONDS + POLL_SECONDS * self._sources.position
            limit = max(limit, self._sources.agent.timeout) if holder.failures else limit
        if time.monotonic() > queue.heard_at + limit:
            raise _HolderFailed(PeerUnavailable(f"{holder.peer!r} has stalled"))

    def _accept(self, holder: Holder, batch: Integers) -> None:
        self._sources.bytes_by_peer[holder.peer] += int(self._sizes[batch].sum())
        if self._verify or not holder.is_trusted:
            hashes = _manifest.hash_chunks(self._addresses[batch], self._sizes[batch])
            is_right = _manifest.are_equal(hashes, self._version.hashes[self._ids[batch]])
            if not is_right.all():
                wrong, batch = batch[~is_right], batch[is_right]
                self._wrong[holder] = numpy.append(self._wrong.get(holder, wrong[:0]), wrong)
                self._unassigned.append(wrong)
        self._on_ready(self._ids[batch])

    def _blame(self, holder: Holder, error: MeshError) -> None:
        self._sources.note_failure(holder, error)
        self._tries[holder] += _TRIES if isinstance(error, RegionNotFound | StaleRegion) else 1
        self._error = error

    def _failure(self, left: Integers) -> MeshError:
        for holder, wrong in self._wrong.items():
            if len(wrong := numpy.intersect1d(wrong, left)):
                keys = self._version.catalogue.keys_with(self._ids[wrong])
                return ChecksumMismatch(
                    f"in {self._version}, what {holder.peer!r} sent is not what was published for "
                    f"{keys}; it may have changed tensors that it serves in place"
                )
        if isinstance(self._error, RegionNotFound | StaleRegion | None):
            keys = self._version.catalogue.keys_with(self._ids[left])
            return self._sources.unavailable(f"its holders lack or have withdrawn some of {keys}")
        return self._sources.unavailable(self._error)


class _HolderFailed(Exception):
    """Its argument is the MeshError. This tells it from an error of a caller's callback."""


def read_pieces(
    sources: Sources, pieces: list[tuple[Piece, Strided]], on_bytes: OnBytes, *, verify: bool
) -> None:
    """Read each piece into its destination, which may be strided or on a GPU.

    Part of a chunk cannot be checked. So a piece is read exactly only from a trusted holder, and
    otherwise by way of the whole chunks around it.
    """
    if not verify:
        prefers_offers = sources.has_offers()
        exact = [it for it in pieces if not (prefers_offers and it[0].is_whole)]
        pieces = [it for it in pieces if prefers_offers and it[0].is_whole]
        pieces += _read_exactly(sources, exact, on_bytes)
    while pieces:
        ranges = [piece.chunk_range() for piece, _ in pieces]
        ends = integers([len(it) * CHUNK_BYTES for it in ranges]).cumsum()
        count = max(int(ends.searchsorted(_SCRATCH_BYTES)), 1)
        _read_by_chunks(sources, pieces[:count], ranges[:count], on_bytes)
        pieces = pieces[count:]


def _read_by_chunks(
    sources: Sources, pieces: list[tuple[Piece, Strided]], ranges: list[range], on_bytes: OnBytes
) -> None:
    ids = [
        piece.shard.ids[at.start : at.stop] for (piece, _), at in zip(pieces, ranges, strict=True)
    ]
    sizes = sources.version.catalogue.sizes[all_ids := numpy.concatenate(ids)]
    scratch = describe(numpy.empty(sizes.sum(), numpy.uint8))
    addresses = scratch.origin + sizes.cumsum() - sizes
    ChunkRead(sources, all_ids, addresses, lambda _: None, verify=True).run()
    firsts = itertools.accumulate(map(len, ids), initial=0)
    for (piece, target), chunks, first in zip(pieces, ranges, firsts, strict=False):
        target.copy_from(piece.within(int(addresses[first]) - chunks.start * CHUNK_BYTES))
        on_bytes(target.nbytes)


def _read_exactly(
    sources: Sources, pieces: list[tuple[Piece, Strided]], on_bytes: OnBytes
) -> list[tuple[Piece, Strided]]:
    """Return the pieces that no trusted holder has sent."""
    left = dict(enumerate(pieces))
    trusted = [it for tier in sources.tiers() for it in tier if it.is_trusted and not it.failures]
    reads: dict[Transfer, tuple[Holder, list[int]]] = {}
    missed: list[int] = []

    def count(holder: Holder, positions: list[int]) -> None:
        nbytes = sum(pieces[position][1].nbytes for position in positions)
        sources.bytes_by_peer[holder.peer] += nbytes
        on_bytes(nbytes)

    # Readers begin with different holders, so that ranks with the same tensors share the load.
    turn = hash(sources.agent.alias) % max(len(trusted), 1)
    try:
        for holder in (trusted[turn:] + trusted[:turn]) if left else ():
            try:
                if not (moves := _moves_from(sources, holder, left)):
                    continue
                transfer = holder.read(list(moves.values()), sources.finish)
            except MeshError as error:
                sources.note_failure(holder, error)
                continue
            if transfer is None:
                count(holder, list(moves))
            else:
                reads[transfer] = holder, list(moves)
            if not (left := {key: it for key, it in left.items() if key not in moves}):
                break
        for transfer, (holder, positions) in reads.items():
            try:
                sources.finish(holder, transfer)
            except MeshError as error:
                sources.note_failure(holder, error)
                missed += positions
            else:
                count(holder, positions)
    finally:
        cancel_all(list(reads))
    return [pieces[position] for position in (*left, *missed)]


def _moves_from(
    sources: Sources, holder: Holder, pieces: dict[int, tuple[Piece, Strided]]
) -> dict[int, Move]:
    """A publisher has each of its shards in one run of bytes, which its first chunk locates."""
    firsts = integers([piece.shard.first for piece, _ in pieces.values()])
    entries = holder.locate(sources.version.catalogue, firsts, sources.finish)
    places = zip(
        entries.tolist(), region_of(entries).tolist(), offset_of(entries).tolist(), strict=True
    )
    return {
        position: (region, piece.within(offset), target)
        for (position, (piece, target)), (entry, region, offset) in zip(
            pieces.items(), places, strict=True
        )
        if entry
    }


def cancel_all(transfers: list[Transfer]) -> None:
    """Return only once none touches its memory, even if Ctrl-C comes meanwhile."""
    interrupt = None
    for transfer in transfers:
        transfer.cancel()
    for transfer in transfers:
        while not transfer.done():
            try:
                transfer.exception()
            except KeyboardInterrupt as error:
                interrupt = error
    if interrupt is not None:
        raise interrupt
