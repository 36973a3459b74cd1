"""The versions that one agent serves: listing them, and ending them once nobody has them pinned."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ctrlplane._limits import MAX_HOLDINGS
from ctrlplane._models import Holding
from meshrdma._core import Transfer
from meshrdma._errors import MeshError
from meshrdma._links.context import Context
from meshrdma._threads import own_work, role

if TYPE_CHECKING:
    from meshrdma._weights.packing import Parcel

_REUSE_SECONDS = 0.25  # for readers to let go of an evicted version; a frozen one never does

_log = logging.getLogger("meshrdma")


@dataclass(frozen=True, eq=False)
class Held:
    holding: Holding
    parcel: "Parcel"


class Shelf:
    """For callers' threads. Whoever changes it does so within `changing`."""

    def __init__(self, context: Context) -> None:
        self.last_publish: Transfer | None = None  # each waits for the one before
        self._lock = threading.RLock()
        self._queue_lock = threading.Lock()  # guards `last_publish` and `newest`
        self._threads_inside: list[int] = []
        self.newest: dict[str, int] = {}  # the version last given to `publish`, by name
        self.own_pins: list[int] = []  # for the event loop's thread
        self._context = context
        self._listed: list[Held] = []
        self._unended: dict[int, Held] = {}  # by manifest; also those that only pins keep
        self._revoking: set[Held] = set()  # ended, but a reader may not have let go yet

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """A publish in the background may be waiting for this, and a shutdown for that."""
        with self._inside(), own_work(may_wait=role.may_wait), self._lock:
            yield

    @contextlib.contextmanager
    def queueing(self) -> Iterator[None]:
        if threading.get_ident() in self._threads_inside:
            raise MeshError(
                "this thread is in the middle of publishing or pulling, so a signal handler, "
                "finalizer or generator on it cannot publish or unpublish"
            )
        with self._inside(), self._queue_lock:
            yield

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        self._threads_inside.append(threading.get_ident())
        try:
            yield
        finally:
            self._threads_inside.remove(threading.get_ident())

    def listed(self, name: str) -> list[Held]:
        return [held for held in self._listed.copy() if held.holding.name == name]

    def offers(self, name: str) -> list[Held]:
        return [held for held in self.listed(name) if held.holding.rank is None]

    def find(self, manifest: int) -> Held | None:
        return self._unended.get(manifest)

    @contextlib.contextmanager
    def filling(self, parcel: "Parcel") -> Iterator[None]:
        """Takes the parcel's loans back if the block fails."""
        try:
            yield
        except BaseException:
            self._context.registry.take_back(*parcel.loans)
            raise

    def add(self, holding: Holding, parcel: "Parcel") -> None:
        if len(self._listed) >= MAX_HOLDINGS:
            raise MeshError(f"an agent can serve {MAX_HOLDINGS} versions; unpublish some")
        self._listed.append(held := Held(holding, parcel))
        self._unended[holding.manifest] = held
        presence = self._context.presence
        presence.await_published(self._publish({str(holding.manifest): holding}), 1)

    def withdraw(self, helds: list[Held], patience: float | None = None) -> list[Any]:
        """Unlist them, and end them now or once they are unpinned. Returns slabs for reuse.

        With `patience`, those that are served in place have ended on return, pinned or not.
        """
        presence, reactor = self._context.presence, self._context.reactor
        if not helds:
            return []
        self._listed = [held for held in self._listed if held not in helds]
        version = self._publish({str(held.holding.manifest): None for held in helds})
        urgent = [held for held in helds if patience is not None and held.parcel.footprint]
        for held in urgent:
            reactor.call(self._close(held, patience))
            self._take_back(held)
        slabs = []
        for held in reactor.call(self._evict([held for held in helds if held not in urgent])):
            slabs += held.parcel.slabs
            held.parcel.slabs = []
        presence.await_published(version, len(helds))
        return slabs

    def in_place(self, test: Callable[[Held], bool]) -> list[Held]:
        """Those that `test` picks among the ones that use callers' memory, listed or not."""
        helds = dict.fromkeys([*self._unended.copy().values(), *self._revoking.copy()])
        return [held for held in helds if held.parcel.footprint and test(held)]

    def forget_all(self) -> None:
        self._listed, self._unended, self._revoking, self.last_publish = [], {}, set(), None

    def _publish(self, holdings: dict[str, Holding | None]) -> int:
        return self._context.reactor.run(lambda: self._context.presence.publish_holdings(holdings))

    async def _close(self, held: Held, patience: float | None) -> None:
        """Keep new readers from it, once it is unpinned or `patience` has run out."""
        try:
            async with asyncio.timeout(patience):
                await self._context.pins.until_free(held.holding.manifest)
        except TimeoutError:
            level = logging.WARNING if patience else logging.INFO
            what = f"version {held.holding.version} of {held.holding.name!r}"
            _log.log(level, "%s is still pinned, but its memory is needed back", what)
        # In the same turn of the loop as the look at the pins, so that none comes between.
        self._revoking.add(held)
        self._unended.pop(held.holding.manifest, None)
        self._context.registry.stop_granting(held.parcel.loans)

    async def _evict(self, helds: list[Held]) -> list[Held]:
        """Returns those that end promptly. The rest end later by themselves."""
        pins, reactor = self._context.pins, self._context.reactor
        endings = {held: reactor.spawn(self._end_when_free(held)) for held in helds}
        if due := [it for held, it in endings.items() if not pins.is_pinned(held.holding.manifest)]:
            await asyncio.wait(due, timeout=_REUSE_SECONDS)
        return [held for held, ending in endings.items() if ending.done() and ending.result()]

    async def _end_when_free(self, held: Held) -> bool:
        await self._close(held, None)
        try:
            await self._context.reactor.offload(lambda: self._take_back(held))
        except MeshError as error:
            _log.warning("an old version's memory stays held: %s", error)
            return False
        return True

    def _take_back(self, held: Held) -> None:
        self._context.registry.take_back(*held.parcel.loans)
        self._revoking.discard(held)
