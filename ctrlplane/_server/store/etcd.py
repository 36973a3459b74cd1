"""A store in etcd, which any number of replicas can share."""

import logging
import math
import secrets
from collections.abc import Mapping, Sequence
from typing import Self

from ctrlplane._server.store import etcd_messages as messages
from ctrlplane._server.store.etcd_cluster import Cluster
from ctrlplane._server.store.etcd_compaction import Compactor
from ctrlplane._server.store.etcd_errors import LeaseEnded
from ctrlplane._server.store.etcd_follower import Follower
from ctrlplane._server.store.etcd_messages import Operation, Range, end_of, entry_of
from ctrlplane._server.store.interface import (
    ABSENT,
    DeletePrefix,
    Entry,
    Listener,
    Put,
    StoreError,
    Write,
)

SCHEMA_VERSION = b"1"

_VERSION_KEY = "version"
_BYTES_PER_KEY = 64  # about what etcd stores with each revision of a key

_log = logging.getLogger("ctrlplane")


class EtcdStore:
    """Implements Store."""

    is_shared = True

    def __init__(self, url: str) -> None:
        self._cluster = Cluster(url)
        self._root = self._cluster.root
        self._compactor = Compactor(self._cluster)
        self._subscribed: str | None = None
        self._follower: Follower | None = None

    @classmethod
    async def open(cls, url: str) -> Self:
        store = cls(url)
        try:
            await store._check_version()
        except BaseException:
            await store.close()
            raise
        return store

    async def get(self, key: str) -> Entry | None:
        found = await self._cluster.call("/v3/kv/range", {"key": self._name(key)}, Range)
        return entry_of(self._root, found.kvs[0]) if found.kvs else None

    async def scan(self, prefix: str) -> list[Entry]:
        found, _ = await self._cluster.scan(self._name(prefix))
        entries = (entry_of(self._root, each) for each in found)
        return [entry for entry in entries if entry.key != self._subscribed]

    async def count(self, prefix: str) -> int:
        name = self._name(prefix)
        start = name + b"\0" if prefix == self._subscribed else name  # Leave out the marker.
        request = {"key": start, "range_end": end_of(name), "count_only": True}
        return (await self._cluster.call("/v3/kv/range", request, Range)).count

    async def commit(self, expect: Mapping[str, int], writes: Sequence[Write]) -> bool:
        if (follower := self._follower) is None:
            return await self._commit(dict(expect), writes)
        listings = follower.listings
        is_applied = await self._commit(dict(expect), writes)
        if follower.listings != listings:
            # The caller may have decided on a state that etcd no longer has.
            raise StoreError("etcd's history broke off during the request; send it again")
        return is_applied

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
        self._follower = Follower(self._cluster, prefix, listener, self._check_version)
        await self._follower.start()

    async def sync(self) -> None:
        if self._follower is not None:
            await self._follower.sync()

    async def close(self) -> None:
        if self._follower is not None:
            await self._follower.stop()
        await self._compactor.stop()
        await self._cluster.close()

    async def _check_version(self) -> None:
        while (entry := await self.get(_VERSION_KEY)) is None:
            write = messages.put(self._name(_VERSION_KEY), SCHEMA_VERSION)
            await self._transact({_VERSION_KEY: ABSENT}, [write], [])
        if entry.value != SCHEMA_VERSION:
            raise StoreError(
                f"etcd holds schema version {entry.value.decode(errors='replace')} under "
                f"{self._root!r}, and this ctrlplane reads version {SCHEMA_VERSION.decode()}; "
                "run the release that wrote it, or end --store with another /ROOT"
            )

    async def _commit(self, expect: dict[str, int], writes: Sequence[Write]) -> bool:
        marker = self._marker_write()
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

    def _name(self, key: str) -> bytes:
        return (self._root + key).encode()

    def _marker_write(self) -> list[Operation]:
        """Return the write of a new marker, which etcd_follower.py explains."""
        if self._subscribed is None:
            return []
        return [messages.put(self._name(self._subscribed), secrets.token_hex(8).encode())]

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
        outcome = await self._cluster.call("/v3/kv/txn", request, messages.Transaction)
        done = success if outcome.succeeded else failure
        size = sum(map(messages.size_of, done)) + len(done) * _BYTES_PER_KEY
        self._compactor.note_write(size, outcome.header.revision)
        return outcome

    async def _catch_up(self) -> None:
        """Do what `sync` does, but also cover the end of a lease, which writes no marker."""
        if marker := self._marker_write():
            await self._wait_for_revision((await self._transact({}, marker, [])).header.revision)

    async def _wait_for_revision(self, revision: int) -> None:
        if self._follower is not None:
            await self._follower.wait_for(revision)
