"""Lists the versions that an agent serves, and ends each once no reader retains it."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ctrlplane._schema.limits import MAX_SERVED_VERSIONS
from ctrlplane._schema.models import ServedVersion
from meshrdma._base.threads import own_work, role
from meshrdma._core import Transfer
from meshrdma._errors import MeshError
from meshrdma._links.context import Context
from meshrdma._weights.packing import VersionBuffers

# A publish waits this long for readers to stop using an evicted version, so that it can reuse the
# memory. A frozen reader never does.
_REUSE_SECONDS = 0.25

_log = logging.getLogger("meshrdma")


@dataclass(frozen=True, eq=False)
class Entry:
    """One served version: what the control plane lists, and the memory behind it."""

    served: ServedVersion
    buffers: VersionBuffers


class VersionStore:
    """The versions that one agent serves.

    Callers' threads use it, and must be inside `changing` to change it.
    """

    def __init__(self, context: Context) -> None:
        self.last_publish: Transfer | None = None  # Each publish waits for the one before it.
        self._lock = threading.RLock()
        self._queue_lock = threading.Lock()  # guards `last_publish` and `newest`
        self._threads_inside: list[int] = []
        self.newest: dict[str, int] = {}  # the version last given to `publish`, by name
        self.own_retentions: list[int] = []  # Only the event loop's thread may use this.
        self._context = context
        self._listed: list[Entry] = []
        # This is keyed by the manifest's region id. It includes unlisted versions that are
        # retained.
        self._readable: dict[int, Entry] = {}
        self._revoking: set[Entry] = set()  # These have ended, but a reader may still use them.

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Lock the store.

        This counts as the agent's own work: a background publish may be waiting for the lock, and a
        shutdown for that publish.
        """
        with self._inside(), own_work(may_wait=role.may_wait), self._lock:
            yield

    @contextlib.contextmanager
    def queueing(self) -> Iterator[None]:
        """Lock the order of publishes. Raise if this thread is already inside the store."""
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

    def listed(self, name: str) -> list[Entry]:
        return [entry for entry in self._listed.copy() if entry.served.name == name]

    def offers(self, name: str) -> list[Entry]:
        return [entry for entry in self.listed(name) if entry.served.rank is None]

    def find(self, manifest: int) -> Entry | None:
        return self._readable.get(manifest)

    @contextlib.contextmanager
    def filling(self, buffers: VersionBuffers) -> Iterator[None]:
        """Deregister the regions of `buffers` if the block raises."""
        try:
            yield
        except BaseException:
            self._context.registry.deregister_anonymous(*buffers.regions)
            raise

    def add(self, served: ServedVersion, buffers: VersionBuffers) -> None:
        if len(self._listed) >= MAX_SERVED_VERSIONS:
            raise MeshError(f"an agent can serve {MAX_SERVED_VERSIONS} versions; unpublish some")
        self._listed.append(entry := Entry(served, buffers))
        self._readable[served.manifest] = entry
        presence = self._context.presence
        presence.await_published(self._publish({str(served.manifest): served}), 1)

    def withdraw(self, entries: list[Entry], timeout: float | None = None) -> list[Any]:
        """Unlist versions, and end each once no reader retains it. Return slabs for reuse.

        If `timeout` is given, those that are served in place have ended when this returns, even if
        readers still retain them.
        """
        presence, event_loop = self._context.presence, self._context.event_loop
        if not entries:
            return []
        self._listed = [entry for entry in self._listed if entry not in entries]
        version = self._publish({str(entry.served.manifest): None for entry in entries})
        urgent = [entry for entry in entries if timeout is not None and entry.buffers.footprint]
        for entry in urgent:
            event_loop.call(self._close(entry, timeout))
            self._deregister(entry)
        slabs = []
        for entry in event_loop.call(
            self._evict([entry for entry in entries if entry not in urgent])
        ):
            slabs += entry.buffers.slabs
            entry.buffers.slabs = []
        presence.await_published(version, len(entries))
        return slabs

    def in_place(self, test: Callable[[Entry], bool]) -> list[Entry]:
        """Return the entries, listed or not, that use a caller's memory and pass `test`."""
        entries = dict.fromkeys([*self._readable.copy().values(), *self._revoking.copy()])
        return [entry for entry in entries if entry.buffers.footprint and test(entry)]

    def close(self) -> None:
        self._listed, self._readable, self._revoking, self.last_publish = [], {}, set(), None

    def _publish(self, served_versions: dict[str, ServedVersion | None]) -> int:
        return self._context.event_loop.run(
            lambda: self._context.presence.publish_served_versions(served_versions)
        )

    async def _close(self, entry: Entry, timeout: float | None) -> None:
        """Keep new readers from a version, once no reader retains it or `timeout` has passed."""
        try:
            async with asyncio.timeout(timeout):
                await self._context.retentions.until_free(entry.served.manifest)
        except TimeoutError:
            level = logging.WARNING if timeout else logging.INFO
            what = f"version {entry.served.version} of {entry.served.name!r}"
            _log.log(level, "%s is still retained by a reader, but its memory is needed back", what)
        # This is the same turn of the loop as the check of the retentions, so no new one comes
        # between.
        self._revoking.add(entry)
        self._readable.pop(entry.served.manifest, None)
        self._context.registry.hide_anonymous(entry.buffers.regions)

    async def _evict(self, entries: list[Entry]) -> list[Entry]:
        """Start to end the entries, and return those that end promptly. The rest end later."""
        retentions, event_loop = self._context.retentions, self._context.event_loop
        endings = {entry: event_loop.spawn(self._end_when_free(entry)) for entry in entries}
        if due := [
            it for entry, it in endings.items() if not retentions.is_retained(entry.served.manifest)
        ]:
            await asyncio.wait(due, timeout=_REUSE_SECONDS)
        return [entry for entry, ending in endings.items() if ending.done() and ending.result()]

    async def _end_when_free(self, entry: Entry) -> bool:
        await self._close(entry, None)
        try:
            await self._context.event_loop.offload(lambda: self._deregister(entry))
        except MeshError as error:
            _log.warning("an old version's memory stays held: %s", error)
            return False
        return True

    def _deregister(self, entry: Entry) -> None:
        self._context.registry.deregister_anonymous(*entry.buffers.regions)
        self._revoking.discard(entry)
