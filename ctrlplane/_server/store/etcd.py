"""A store in etcd, which any number of replicas can share.

Every commit under the subscribed prefix also writes a marker, which is an empty value whose key is
the prefix itself. A replica has therefore seen all commits once its etcd watch has reached the
marker's revision.
"""

import asyncio
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Self

from ctrlplane._server.store import etcd_messages as messages
from ctrlplane._server.store.etcd_cluster import Cluster, LeaseEnded, decode
from ctrlplane._server.store.etcd_messages import KeyValue, Operation, Range, end_of
from ctrlplane._server.store.interface import (
    ABSENT,
    Delete,
    DeletePrefix,
    Entry,
    Event,
    Listener,
    Put,
    StoreError,
    Write,
)

SCHEMA_VERSION = b"1"

_VERSION_KEY = "version"
_PAGE = 2000
_CATCH_UP_SECONDS = 7.0
# A watch on a frozen etcd member looks like an idle one, so the member is also polled.
_PROBE_SECONDS = 1.0
_PAUSE_SECONDS = 0.05

_log = logging.getLogger("ctrlplane")


class EtcdStore:
    """Implements Store."""

    is_shared = True

    def __init__(self, url: str) -> None:
        self._cluster = Cluster(url)
        self._root = self._cluster.root
        self._subscribed: str | None = None
        self._known: dict[str, int] = {}  # the revision of each key that the listener knows
        self._seen_revision = 0
        self._progress = asyncio.Event()  # This is replaced each time that it is set.
        self._tasks: list[asyncio.Task[None]] = []

    @classmethod
    async def open(cls, url: str) -> Self:
        store = cls(url)
        try:
            await store.commit({_VERSION_KEY: ABSENT}, [Put(_VERSION_KEY, SCHEMA_VERSION)])
            entry = await store.get(_VERSION_KEY)
            if entry is not None and entry.value != SCHEMA_VERSION:
                raise StoreError(
                    f"etcd holds schema version {entry.value.decode(errors='replace')} under "
                    f"{store._root!r}, and this ctrlplane reads version {SCHEMA_VERSION.decode()}; "
                    "run the release that wrote it, or end --store with another /ROOT"
                )
        except BaseException:
            await store.close()
            raise
        return store

    async def get(self, key: str) -> Entry | None:
        found = await self._cluster.call("/v3/kv/range", {"key": self._name(key)}, Range)
        return self._entry(found.kvs[0]) if found.kvs else None

    async def scan(self, prefix: str) -> list[Entry]:
        entries, _ = await self._scan(prefix)
        return entries

    async def count(self, prefix: str) -> int:
        name = self._name(prefix)
        start = name + b"\0" if prefix == self._subscribed else name  # Leave out the marker.
        request = {"key": start, "range_end": end_of(name), "count_only": True}
        return (await self._cluster.call("/v3/kv/range", request, Range)).count

    async def commit(self, expect: Mapping[str, int], writes: Sequence[Write]) -> bool:
        expect, marker = dict(expect), self._marker_write()
        is_subscribed = any(map(self._is_subscribed, writes))
        written = {write.key: write for write in writes if not isinstance(write, DeletePrefix)}
        parts = messages.parts_of(self._root, writes, expect, self._subscribed)
        for index, part in enumerate(parts):
            try:
                outcome = await self._transact(
                    expect, part + marker if is_subscribed else part, marker
                )
            except LeaseEnded:
                await self._catch_up()
                return False
            revision = outcome.header.revision
            if not outcome.succeeded:
                await self._wait_for_revision(revision)
                return False
            for key in expect.keys() & written.keys() if index == 0 else ():
                expect[key] = revision if isinstance(written[key], Put) else ABSENT
        if is_subscribed:
            await self._wait_for_revision(revision)
        return True

    async def grant(self, term: float) -> int:
        request = {"TTL": math.ceil(term)}
        return (await self._cluster.call("/v3/lease/grant", request, messages.Lease)).id

    async def renew(self, lease: int) -> bool:
        request = {"ID": str(lease)}
        renewal = await self._cluster.call("/v3/lease/keepalive", request, messages.Renewal)
        return renewal.result.ttl > 0

    async def revoke(self, lease: int) -> None:
        try:
            await self._cluster.call("/v3/lease/revoke", {"ID": str(lease)}, object)
        except LeaseEnded:
            _log.debug("the lease %d had ended already", lease)
        await self._catch_up()

    async def subscribe(self, prefix: str, listener: Listener) -> None:
        assert self._subscribed is None
        self._subscribed = prefix
        listener(await self._list_changes(prefix))
        self._tasks = [
            asyncio.create_task(self._follow(prefix, listener)),
            asyncio.create_task(self._probe()),
        ]

    async def sync(self) -> None:
        if (
            self._subscribed is not None
            and (marker := await self.get(self._subscribed)) is not None
        ):
            await self._wait_for_revision(marker.revision)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)
        await self._cluster.close()

    def _name(self, key: str) -> bytes:
        return (self._root + key).encode()

    def _entry(self, found: KeyValue) -> Entry:
        key = found.key.decode().removeprefix(self._root)
        return Entry(key, found.value, found.mod_revision, found.lease or None)

    def _marker_write(self) -> list[Operation]:
        return [] if self._subscribed is None else [messages.put(self._name(self._subscribed))]

    def _is_subscribed(self, write: Write) -> bool:
        key = write.prefix if isinstance(write, DeletePrefix) else write.key
        return self._subscribed is not None and key.startswith(self._subscribed)

    async def _transact(
        self, expect: Mapping[str, int], success: list[Operation], failure: list[Operation]
    ) -> messages.Transaction:
        compare = [
            {"key": self._name(key), "target": "MOD", "mod_revision": str(revision)}
            for key, revision in expect.items()
        ]
        request = {"compare": compare, "success": success, "failure": failure}
        return await self._cluster.call("/v3/kv/txn", request, messages.Transaction)

    async def _catch_up(self) -> None:
        """Do what `sync` does, but also cover the end of a lease, which writes no marker."""
        if marker := self._marker_write():
            await self._wait_for_revision((await self._transact({}, marker, [])).header.revision)

    async def _wait_for_revision(self, revision: int) -> None:
        try:
            async with asyncio.timeout(_CATCH_UP_SECONDS):
                while self._subscribed is not None and self._seen_revision < revision:
                    await self._progress.wait()
        except TimeoutError:
            raise StoreError("this server has fallen behind etcd; try another replica") from None

    def _advance(self, revision: int) -> None:
        self._seen_revision = revision
        self._progress.set()
        self._progress = asyncio.Event()

    async def _scan(self, prefix: str) -> tuple[list[Entry], int]:
        start = self._name(prefix)
        request = {"key": start, "range_end": end_of(start), "limit": _PAGE, "revision": 0}
        entries: list[Entry] = []
        revision = 0
        while True:
            page = await self._cluster.call("/v3/kv/range", request, Range)
            revision = revision or page.header.revision
            entries += map(self._entry, page.kvs)
            if not page.more:
                return [entry for entry in entries if entry.key != self._subscribed], revision
            request |= {"key": page.kvs[-1].key + b"\0", "revision": str(revision)}

    async def _list_changes(self, prefix: str) -> list[Event]:
        """Return the events that the listener has missed. Deliver them before the next await."""
        entries, revision = await self._scan(prefix)
        before, self._known = self._known, {entry.key: entry.revision for entry in entries}
        self._advance(revision)
        gone: list[Event] = [Delete(key) for key in before if key not in self._known]
        return gone + [entry for entry in entries if before.get(entry.key) != entry.revision]

    async def _follow(self, prefix: str, listener: Listener) -> None:
        while True:
            try:
                await self._watch(prefix, listener)
                listener(await self._list_changes(prefix))
            except StoreError as error:
                _log.debug("the watch on etcd broke: %s", error)
                await asyncio.sleep(_PAUSE_SECONDS)

    async def _watch(self, prefix: str, listener: Listener) -> None:
        """Pass etcd's events to the listener. Return if the history needed has been compacted."""
        name = self._name(prefix)
        # Start at the last revision seen, and not the next. A watch that starts exactly at a
        # compacted revision silently misses that revision's deletions.
        start = {"key": name, "range_end": end_of(name), "start_revision": str(self._seen_revision)}
        async with self._cluster.stream("/v3/watch", {"create_request": start}) as lines:
            async for line in lines:
                result = decode(line, messages.WatchLine).result
                if result.canceled:
                    return
                if unseen := [
                    each for each in result.events if each.kv.mod_revision > self._seen_revision
                ]:
                    if events := self._to_events(unseen):
                        listener(events)
                    self._advance(unseen[-1].kv.mod_revision)

    def _to_events(self, changes: list[messages.Change]) -> list[Event]:
        events: list[Event] = []
        for change in changes:
            if (entry := self._entry(change.kv)).key == self._subscribed:
                continue
            if change.type == "DELETE":
                self._known.pop(entry.key, None)
                events.append(Delete(entry.key))
            else:
                self._known[entry.key] = entry.revision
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
