"""`Snapshot`, which reads parts of a version from its holders as they are asked for."""

import functools
import threading
import weakref
from typing import Any, final

import numpy

from meshrdma._core import Transfer
from meshrdma._cuda.streams import wait_for_events
from meshrdma._memory.strided import Strided
from meshrdma.weights import _boxes, _reading, _staging
from meshrdma.weights._background import Worker
from meshrdma.weights._boxes import Ranges
from meshrdma.weights._sources import Sources
from meshrdma.weights._staging import Staged
from meshrdma.weights._state import events_before
from meshrdma.weights._store import Store
from meshrdma.weights._tensors import Tensors


@final
class Snapshot(Tensors):
    """One version of some weights, as a mapping of names to `ShardedTensor` objects.

    It retains the version, so that its holders keep it, until `close` or the end of a `with` block.
    Any thread may use it.

    Example:
        >>> with weights.open(agent, "policy") as snapshot:
        ...     list(snapshot)
        ['w']
    """

    def __init__(self, sources: Sources, *, verify: bool, offer: bool) -> None:
        super().__init__(sources.version)
        self._reader = _Reader(sources, verify=verify, offer=offer)
        self._close = weakref.finalize(self, self._reader.close)
        self._close.atexit = False

    def close(self) -> None:
        """Stop retaining the version, as soon as the reads that are under way have ended.

        Example:
            >>> weights.open(agent, "policy").close()
        """
        self._close()

    def _read(
        self,
        key: str,
        ranges: Ranges,
        into: Strided,
        result: Any,
        stream: Any,
        timeout: float | None,
    ) -> Transfer:
        if not self._close.alive:
            raise ValueError("the snapshot is closed; read within its `with` block")
        events = events_before(stream, into)
        work = functools.partial(self._reader.read, key, ranges, into, events, result)
        return self._reader.worker.submit(work, timeout)


class _Reader:
    """Only the worker's thread uses the sources, so the snapshot can be collected meanwhile."""

    def __init__(self, sources: Sources, *, verify: bool, offer: bool) -> None:
        self.worker = Worker(sources.agent)
        self._sources, self._verify = sources, verify
        self._staged = None
        if offer:
            self._staged = Staged(sources.version, Store(len(sources.version.catalogue.sizes)))
            _staging.begin_offer(sources, self._staged.store, numpy.arange(0))

    def read(
        self,
        key: str,
        ranges: Ranges,
        into: Strided,
        events: object,
        result: Any,
        stop: threading.Event,
    ) -> Any:
        sources, staged = self._sources, self._staged
        try:
            sources.stop = stop
            wait_for_events(events, stop)
            pieces = list(_boxes.cut(sources.version.catalogue.shards[key], ranges))
            if staged is None:
                parts = [(piece, into.part(piece.positions)) for piece in pieces]
                _reading.read_pieces(sources, parts, lambda _: None, verify=self._verify)
            else:
                _staging.stage_lazily(sources, staged, pieces)
                for positions, memory in staged.sources_of(key, ranges):
                    into.part(positions).copy_from(memory)
            return result
        finally:
            into.release()

    def close(self) -> None:
        self.worker.post(self._close)

    def _close(self) -> None:
        self._sources.close()
        if (staged := self._staged) is not None:
            self._staged = None
            _staging.complete_offer(self._sources, staged.store)
