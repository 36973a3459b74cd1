"""Spreads a reader's moves over a version's holders, and reassigns those of a lost holder."""

import collections
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ctrlplane._schema.models import Holder
from meshrdma._core import Transfer
from meshrdma._cuda.streams import NO_WAIT
from meshrdma._errors import MeshError, PeerUnavailable, StaleRegion
from meshrdma._weights.moves import Move, split
from meshrdma._weights.source import Source
from meshrdma._weights.source_set import SourceSet

# This bounds the work that a lost holder wastes, and is the step of a progress bar.
_MOST_BATCH_BYTES = 128 * 2**20
_LEAST_PART_BYTES = 256 * 2**10
_MOST_BATCH_MOVES = 1024  # This lets the first bytes move while the rest are being submitted.
_PARTS_FOR_A_SOURCE = 8
# A holder that offers a version has a share of 1. A publisher gets less, since it is training.
_PUBLISHER_SHARE = 0.5
_SAME_HOST_SHARE = 4.0

HOLDER_LOST = (PeerUnavailable, StaleRegion)


class Batch(NamedTuple):
    """The moves that one transfer reads from one source."""

    source: Source
    moves: list[Move]
    transfer: Transfer


class Fetch:
    """Reads moves from a source set. Only one thread at a time may use it."""

    def __init__(
        self, source_set: SourceSet, on_bytes: Callable[[int], object] = lambda _: None
    ) -> None:
        self.bytes_by_holder: collections.Counter[str] = collections.Counter()
        self.batches: collections.deque[Batch] = collections.deque()
        self._source_set = source_set
        self._on_bytes = on_bytes
        self._unassigned: list[Move] = []
        self._tries: collections.Counter[Holder] = collections.Counter()
        self._last_failure = "no holder has all of it"

    @property
    def has_unassigned(self) -> bool:
        return bool(self._unassigned)

    def begin(self, moves: Sequence[Move], stream: object = NO_WAIT) -> None:
        """Submit the moves. This never waits for a peer."""
        shares = self._share_out(moves)
        # The holders take turns, so that all are busy and waiting in this order keeps up with each.
        for turn in itertools.zip_longest(*(_batched(*share) for share in shares.items())):
            for source, some in filter(None, turn):
                try:
                    self.batches.append(Batch(source, some, source.submit(some, stream)))
                except HOLDER_LOST as error:
                    self._lose(source, some, error)
                except BaseException:
                    self._drain()
                    raise

    def finish(self) -> None:
        """Wait until every move is done. If this raises, no byte moves afterwards."""
        try:
            while True:
                self.collect()
                if not self._unassigned:
                    return
                self.begin(self.find_holders())
        except BaseException:
            self._drain()
            raise

    def collect(self) -> None:
        """Wait for the submitted batches. The moves of a lost holder become unassigned."""
        while self.batches:
            self._collect(self.batches[0])
            self.batches.popleft()

    def find_holders(self) -> list[Move]:
        """Find holders for the unassigned moves, and return those moves for `begin`.

        This blocks, and it moves no tensor data.
        """
        unassigned, self._unassigned = self._unassigned, []
        # Even if this call adds no source, another read may have added one that has the moves.
        if (
            self._is_covered(unassigned)
            or self._source_set.add_sources(self._tries)
            or self._is_covered(unassigned)
        ):
            return unassigned
        raise self._source_set.unavailable(self._last_failure)

    def _is_covered(self, moves: list[Move]) -> bool:
        sources = self._source_set.sources
        return all(any(source.has(move) for source in sources) for move in moves)

    def _drain(self) -> None:
        for batch in self.batches:
            batch.transfer.cancel()
        while self.batches:
            self.batches.popleft().transfer.exception()

    def _collect(self, batch: Batch) -> None:
        try:
            batch.transfer.wait()
        except HOLDER_LOST as error:
            self._lose(batch.source, batch.moves, error)
        else:
            nbytes = sum(move.nbytes for move in batch.moves)
            self.bytes_by_holder[batch.source.holder.alias] += nbytes
            self._on_bytes(nbytes)

    def _lose(self, source: Source, moves: list[Move], error: MeshError) -> None:
        self._source_set.drop(source, error)
        self._unassigned += moves
        withdrawn = f"{source.holder.alias!r} has withdrawn it"
        self._last_failure = withdrawn if isinstance(error, StaleRegion) else str(error)

    def _share_out(self, moves: Sequence[Move]) -> dict[Source, list[Move]]:
        random.shuffle(sources := self._source_set.sources)
        shares: dict[Source, list[Move]] = {source: [] for source in sources}
        busy = dict.fromkeys(sources, 0.0)
        most = _MOST_BATCH_BYTES
        is_plain = len(sources) == 1 and all(move.nbytes <= most for move in moves)
        if is_plain and all(map(sources[0].has, moves)):
            return {sources[0]: list(moves)}
        if len(sources) > 1:
            even = sum(move.nbytes for move in moves) // (_PARTS_FOR_A_SOURCE * len(sources))
            most = min(max(even, _LEAST_PART_BYTES), most)
        speed = {source: _speed_of(source) for source in sources}
        for whole in moves:
            for move in (whole,) if whole.nbytes <= most else split(whole, most):
                able = [source for source in sources if source.has(move)]
                if len(able) == 1:
                    (source,) = able
                elif able:
                    source = min(able, key=lambda it: (busy[it] + move.nbytes) / speed[it])
                else:
                    self._unassigned.append(move)
                    continue
                shares[source].append(move)
                busy[source] += move.nbytes
        return shares


def _speed_of(source: Source) -> float:
    share = 1.0 if source.holder.served.rank is None else _PUBLISHER_SHARE
    return share * _SAME_HOST_SHARE if source.is_on_this_host else share


def _batched(source: Source, moves: list[Move]) -> Iterator[tuple[Source, list[Move]]]:
    first = total = 0
    for index, move in enumerate(moves, 1):
        total += move.nbytes
        if total >= _MOST_BATCH_BYTES or index - first == _MOST_BATCH_MOVES or index == len(moves):
            yield source, moves[first:index]
            first, total = index, 0
