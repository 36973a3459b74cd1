"""Compacts etcd's history before it fills the storage quota, which etcd does not do by default.

A compaction also takes the history of every other program that uses the cluster. So none is made
while there is room, and each takes only the older half of what it may.
"""

import asyncio
import logging
import re
import time
from collections import deque
from typing import NamedTuple

from ctrlplane._server.store.etcd_cluster import Cluster
from ctrlplane._server.store.etcd_errors import NoSuchRevision
from ctrlplane._server.store.interface import StoreError

_TIGHT = 1 / 3  # Above this share of the quota, history older than _KEEP_SECONDS may go.
_CRITICAL = 1 / 2  # Above this share, recent history may go too.
_KEEP_SECONDS = 300.0  # Kubernetes keeps as much.
_CHECKS_PER_QUOTA = 64
_FIRST_CHECK_BYTES = 2**18
_METRICS = (
    "etcd_mvcc_db_total_size_in_use_in_bytes",
    "etcd_server_quota_backend_bytes",
    "etcd_debugging_mvcc_compact_revision",
)

_log = logging.getLogger("ctrlplane")


class _Usage(NamedTuple):
    used: int
    quota: int
    compacted: int  # the revision of the latest compaction, or -1


class Compactor:
    """Checks etcd's size each time that this replica has written a share of the quota."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._unchecked_bytes = 0
        self._check_every = _FIRST_CHECK_BYTES
        self._checks: deque[tuple[float, int]] = deque()  # the time and revision of recent ones
        self._task: asyncio.Task[None] | None = None
        self._has_warned = False

    def note_write(self, size: int, revision: int) -> None:
        self._unchecked_bytes += size
        if self._unchecked_bytes >= self._check_every and (not self._task or self._task.done()):
            self._unchecked_bytes = 0
            self._task = asyncio.create_task(self._check(revision))

    async def stop(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _check(self, revision: int) -> None:
        try:
            usage, old = await self._usage(), self._old_revision(revision)
            limit = revision if usage.used > usage.quota * _CRITICAL else old
            if usage.used > usage.quota * _TIGHT and limit > max(usage.compacted, 0):
                target = (max(usage.compacted, 0) + limit + 1) // 2
                _log.info("compacting etcd to revision %d, at %d bytes", target, usage.used)
                request = {"revision": str(target), "physical": True}
                await self._cluster.call("/v3/kv/compaction", request, object, is_slow=True)
        except NoSuchRevision:
            _log.debug("another program has compacted etcd meanwhile")
        except StoreError as error:
            level = logging.DEBUG if self._has_warned else logging.WARNING
            _log.log(level, "cannot compact etcd; turn on its own auto-compaction: %s", error)
            self._has_warned = True

    def _old_revision(self, revision: int) -> int:
        """Note the present revision. Return the latest one noted over _KEEP_SECONDS ago, or 0."""
        checks, now = self._checks, time.monotonic()
        while checks and checks[-1][1] > revision:  # etcd has been restored.
            checks.pop()
        checks.append((now, revision))
        while len(checks) > 1 and checks[1][0] < now - _KEEP_SECONDS:
            checks.popleft()
        return checks[0][1] if checks[0][0] < now - _KEEP_SECONDS else 0

    async def _usage(self) -> _Usage:
        """Read etcd's metrics, since its API does not give the quota."""
        text, values = await self._cluster.metrics(), []
        for name in _METRICS:
            if (found := re.search(rf"^{name} (-?\d[\d.e+]*)$", text, re.MULTILINE)) is None:
                raise StoreError(f"its /metrics has no {name}")
            values.append(int(float(found[1])))
        usage = _Usage(*values)
        self._check_every = max(usage.quota // _CHECKS_PER_QUOTA, _FIRST_CHECK_BYTES)
        return usage
