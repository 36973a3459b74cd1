"""Keeps a listener up to date with the keys under one prefix of etcd.

Every commit under the prefix also writes a marker, which is a random value whose key is the prefix
itself. A replica has therefore seen all commits once its watch has reached the marker's revision.

A revision means something only within one history, and etcd starts another when it is wiped or
restored. Neither its cluster id nor its current revision need show that. So a watch resumes only if
etcd has the same marker at the last revision seen. Otherwise the keys are listed again.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from ctrlplane._server.store import etcd_messages as messages
from ctrlplane._server.store.etcd_cluster import Cluster
from ctrlplane._server.store.etcd_errors import NoSuchRevision, decode
from ctrlplane._server.store.etcd_messages import KeyValue, Range, end_of, entry_of
from ctrlplane._server.store.interface import Delete, Event, Listener, StoreError

_CATCH_UP_SECONDS = 7.0
# A watch on a frozen etcd member looks like an idle one, so the member is also polled.
_PROBE_SECONDS = 1.0
_PAUSE_SECONDS = 0.05

_log = logging.getLogger("ctrlplane")


class Follower:
    """`prepare` runs before each listing, since etcd may then be empty."""

    def __init__(
        self,
        cluster: Cluster,
        prefix: str,
        listener: Listener,
        prepare: Callable[[], Awaitable[None]],
    ) -> None:
        self._prefix = prefix
        self.listings = 0  # how often the keys have been listed
        self._cluster, self._listener, self._prepare = cluster, listener, prepare
        self._name = (cluster.root + prefix).encode()
        self._known: dict[str, int] = {}  # a hash of each entry that the listener knows
        self._marker: KeyValue | None = None
        self._seen_revision = 0
        self._is_verified = False  # whether `_seen_revision` is of etcd's present history
        self._progress = asyncio.Event()  # This is replaced each time that it is set.
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        await self._list()
        self._tasks = [asyncio.create_task(self._follow()), asyncio.create_task(self._probe())]

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def sync(self) -> None:
        before = self._marker
        found = await self._cluster.call("/v3/kv/range", {"key": self._name}, Range)
        revision = found.kvs[0].mod_revision if found.kvs else 0
        if before is not None and revision < before.mod_revision:
            self._restart_watch()
        await self.wait_for(revision)

    async def wait_for(self, revision: int) -> None:
        try:
            async with asyncio.timeout(_CATCH_UP_SECONDS):
                while not self._is_verified or self._seen_revision < revision:
                    await self._progress.wait()
        except TimeoutError:
            self._restart_watch()
            raise StoreError("this server has fallen behind etcd; try another replica") from None

    def _restart_watch(self) -> None:
        """Give up on a watch whose connection may have outlived its etcd, as it can at a proxy."""
        self._is_verified = False
        self._cluster.end_streams()

    def _advance(self, revision: int) -> None:
        self._seen_revision, self._is_verified = revision, True
        self._progress.set()
        self._progress = asyncio.Event()

    async def _list(self) -> None:
        """Tell the listener how the keys differ from those that it knows, in commit order."""
        await self._prepare()
        found, revision = await self._cluster.scan(self._name)
        self._marker = found.pop(0) if found and found[0].key == self._name else None
        found.sort(key=lambda each: each.mod_revision)
        entries = [entry_of(self._cluster.root, each) for each in found]
        before, self._known = self._known, {entry.key: hash(entry) for entry in entries}
        self.listings += 1
        self._advance(revision)
        gone: list[Event] = [Delete(key) for key in before if key not in self._known]
        self._listener(gone + [it for it in entries if before.get(it.key) != self._known[it.key]])

    async def _follow(self) -> None:
        while True:
            try:
                await self._watch()
                _log.warning("etcd was restored, wiped or compacted; reading all of its keys again")
                await self._list()
            except StoreError as error:
                self._is_verified = False
                _log.debug("the watch on etcd broke: %s", error)
                await asyncio.sleep(_PAUSE_SECONDS)

    async def _watch(self) -> None:
        """Pass etcd's events to the listener. Return if they do not continue what it knows."""
        # Start at the last revision seen, and not the next. A watch that starts exactly at a
        # compacted revision silently misses that revision's deletions.
        start = self._keys() | {"start_revision": str(self._seen_revision)}
        async with self._cluster.stream("/v3/watch", {"create_request": start}) as lines:
            # The watch is open already, so etcd cannot be replaced unnoticed after this check. The
            # check also renews a token that has expired, for the next try.
            if not await self._has_same_history():
                self._is_verified = False
                return
            self._advance(self._seen_revision)
            async for line in lines:
                result = decode(line, messages.WatchLine).result
                if result.canceled:
                    raise StoreError(f"etcd cancelled it: {result.cancel_reason}")
                seen = self._seen_revision
                if unseen := [each for each in result.events if each.kv.mod_revision > seen]:
                    if events := self._to_events(unseen):
                        self._listener(events)
                    self._advance(unseen[-1].kv.mod_revision)

    async def _has_same_history(self) -> bool:
        request = self._keys() | {"revision": str(self._seen_revision), "limit": 1}
        try:
            then = await self._cluster.call("/v3/kv/range", request, Range)
        except NoSuchRevision:
            return False
        # The marker is the first key. The count shows the ends of leases, which write no marker.
        marker = next((each for each in then.kvs if each.key == self._name), None)
        return marker == self._marker and then.count == len(self._known) + (marker is not None)

    def _keys(self) -> dict[str, object]:
        return {"key": self._name, "range_end": end_of(self._name)}

    def _to_events(self, changes: list[messages.Change]) -> list[Event]:
        events: list[Event] = []
        for change in changes:
            entry = entry_of(self._cluster.root, change.kv)
            if entry.key == self._prefix:
                self._marker = None if change.type == "DELETE" else change.kv
            elif change.type == "DELETE":
                self._known.pop(entry.key, None)
                events.append(Delete(entry.key))
            else:
                self._known[entry.key] = hash(entry)
                events.append(entry)
        return events

    async def _probe(self) -> None:
        was_healthy = True
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            try:
                await self.sync()
            except StoreError as error:
                _log.log(logging.ERROR if was_healthy else logging.DEBUG, "%s", error)
                was_healthy = False
            else:
                was_healthy = True
