"""Connects a reader to the holders of one version, and replaces those that are lost."""

import asyncio
import collections
import itertools
import logging
import threading
import time
import weakref
from collections.abc import Callable

from ctrlplane._schema.models import Holder, ServedVersion
from meshrdma._errors import ControlPlaneError, MeshError, PeerUnavailable, VersionUnavailable
from meshrdma._runtime.runtime import Runtime
from meshrdma._weights import manifest
from meshrdma._weights.lookup import LAST_VERSION, find
from meshrdma._weights.source import OwnSource, Source

# Once there are enough holders, the others get this long to answer, since a holder that has died
# stays listed for a while.
_STRAGGLER_SECONDS = 1.0
_RETRY_SECONDS = 0.02
_TRIES_FOR_A_HOLDER = 3

_log = logging.getLogger("meshrdma")


class SourceSet:
    """The sources from which one reader reads one version, which it retains until `close`.

    Any thread may use it.
    """

    def __init__(self, runtime: Runtime, name: str, version: int | None, timeout: float) -> None:
        self.name = name
        self._ready: list[Source] = []
        self._lost = weakref.WeakSet[Source]()
        self._runtime = runtime
        self._opened: list[Source] = []  # Only the event loop's thread may use this.
        self._is_closed = False
        # These holders are tried again even if the control plane no longer lists them.
        self._known: dict[Holder, None] = {}
        self._lock = threading.RLock()
        deadline = time.monotonic() + timeout
        least, most = (0, LAST_VERSION) if version is None else (version, version)
        last_failure = None
        while True:
            found = find(runtime, name, least, most, deadline)
            assert found.version is not None
            self.version = found.version
            try:
                self._connect(found.holders)
                return
            except (VersionUnavailable, PeerUnavailable) as error:
                self._release_all()
                # The version may have just been evicted, or its holder may have just died.
                is_lasting = found.holders == last_failure and time.monotonic() >= deadline
                if is_lasting or self.sources:
                    raise self.unavailable(str(error)) from error
                last_failure = found.holders
                time.sleep(_RETRY_SECONDS)
            except BaseException:
                self.close()
                raise

    @property
    def sources(self) -> list[Source]:
        return [each for each in self._ready.copy() if each not in self._lost]

    def unavailable(self, reason: str) -> VersionUnavailable:
        return VersionUnavailable(f"cannot read version {self.version} of {self.name!r}: {reason}")

    def drop(self, source: Source, error: MeshError) -> None:
        """Stop using a source.

        This takes no lock, since the event loop calls it while `add_sources` waits for the loop.
        """
        _log.info("carrying on without %r: %s", source.holder.alias, error)
        self._lost.add(source)

    def add_sources(self, tries: collections.Counter[Holder]) -> bool:
        """Connect to holders that are new or reachable again. Return False if none answers.

        `tries` counts one fetch's attempts, so that the fetch ends even if a holder keeps failing.
        """
        with self._lock:
            before = self.sources
            try:
                found = find(self._runtime, self.name, self.version, self.version, 0)
            except (VersionUnavailable, ControlPlaneError) as error:
                _log.debug("going by the holders that are known: %s", error)
                listed = []
            else:
                listed = [each for each in found.holders if self._is_of_this_version(each)]
            present = {source.holder for source in before}
            holders = [
                holder
                for holder in dict.fromkeys([*listed, *self._known])
                if holder not in present and tries[holder] < _TRIES_FOR_A_HOLDER
            ]
            tries.update(holders)
            self._known |= dict.fromkeys(holders)
            ready, _ = self._runtime.event_loop.call(self._open(holders, bool, lambda _: True))
            self._ready = self.sources + ready
            return bool(ready)

    def close(self) -> None:
        self._is_closed, self._ready = True, []
        self._release_all()

    def _release_all(self) -> None:
        def release() -> None:
            while self._opened:
                self._opened.pop().release()

        self._runtime.event_loop.post(release)

    def _connect(self, holders: list[Holder]) -> None:
        """Open enough of the holders to read the whole version, and build its catalogue."""
        ranks = _complete_ranks(holders)
        self._digests = [holder.served.digest for holder in ranks]
        if ranks:
            self.digest = manifest.digest_of_version(self._digests)
        else:
            self.digest = next(it.served.digest for it in holders if it.served.is_whole)

        def is_enough(ready: list[Source]) -> bool:
            return _has_all(ready, len(ranks)) or any(it.holder.served.is_whole for it in ready)

        def is_retained(served: ServedVersion) -> bool:
            return served.rank is not None or (served.is_whole and not ranks)

        holders = [holder for holder in holders if self._is_of_this_version(holder)]
        ready, errors = self._runtime.event_loop.call(self._open(holders, is_enough, is_retained))
        if not is_enough(ready):
            raise errors[0] if errors else VersionUnavailable("this agent alone offers it")
        self._known = dict.fromkeys(source.holder for source in ready)
        self._ready = ready
        if _has_all(ready, len(ranks)):
            by_rank = {source.holder.served.rank: source.manifest.shards for source in ready}
            shards = itertools.chain.from_iterable(by_rank[rank] for rank in range(len(ranks)))
            self.catalogue = manifest.catalogue_of(shards)
        else:
            whole = next(source for source in ready if source.holder.served.is_whole)
            self._runtime.event_loop.post(whole.retain)
            self.catalogue = manifest.catalogue_of(whole.manifest.published or [])

    def _is_of_this_version(self, holder: Holder) -> bool:
        served = holder.served
        if served.rank is None:  # This agent may be about to overwrite its own offer.
            return served.digest == self.digest and holder.alias != self._runtime.alias
        return self._digests[served.rank : served.rank + 1] == [served.digest]

    async def _open(
        self,
        holders: list[Holder],
        is_enough: Callable[[list[Source]], bool],
        is_retained: Callable[[ServedVersion], bool],
    ) -> tuple[list[Source], list[MeshError]]:
        ready: list[Source] = []
        errors: list[MeshError] = []

        async def open_one(holder: Holder) -> None:
            kind = OwnSource if holder.alias == self._runtime.alias else Source
            self._opened.append(source := kind(self._runtime, holder))
            try:
                await source.open(retained=is_retained(holder.served))
            except MeshError as error:
                errors.append(error)
                source.release()
                self._opened = [each for each in self._opened if each is not source]
            else:
                ready.append(source)
            finally:
                if self._is_closed:  # The thread that was waiting for this was interrupted.
                    source.release()

        pending = {asyncio.ensure_future(open_one(holder)) for holder in holders}
        try:
            while pending and not is_enough(ready):
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()
            if pending:
                await asyncio.wait(pending, timeout=_STRAGGLER_SECONDS)
        finally:
            for task in pending:
                task.cancel()
        return list(ready), errors


def _complete_ranks(holders: list[Holder]) -> list[Holder]:
    """Return one publisher for each rank, or an empty list if a rank is missing.

    If a rank has several publishers, the latest is chosen.
    """
    by_size: dict[int, dict[int, Holder]] = {}
    complete: list[Holder] = []
    for holder in holders:
        rank, size = holder.served.rank, holder.served.world_size
        if rank is not None and rank < size:
            ranks = by_size.setdefault(size, {})
            ranks[rank] = holder
            if len(ranks) == size:
                complete = [ranks[each] for each in range(size)]
    return complete


def _has_all(sources: list[Source], world_size: int) -> bool:
    return 0 < world_size == len({source.holder.served.rank for source in sources} - {None})
