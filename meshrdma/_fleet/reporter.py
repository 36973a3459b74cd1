"""Describes this agent: its capabilities, the report in each heartbeat, and `stats`."""

import functools
import itertools
import os
import re
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from ctrlplane._schema.counters import combine
from ctrlplane._schema.json_values import plain_json
from ctrlplane._schema.limits import MAX_SPECS, MAX_STATUS_BYTES, MAX_WORD_LENGTH
from ctrlplane._schema.models import LATENCY_BOUNDS, Capabilities, Counters, Load, Report
from ctrlplane._schema.reports import fitted
from meshrdma import _core
from meshrdma._fleet.commands import Commands
from meshrdma._fleet.lifecycle import Lifecycle
from meshrdma._fleet.traffic import WINDOW_SECONDS, TrafficMeter
from meshrdma._links.context import Context
from meshrdma._links.manager import LinkManager
from meshrdma._links.stats import Snapshot

# Asking CUDA would initialise it, and that would break a later fork.
_NVIDIA_GPUS = Path("/proc/driver/nvidia/gpus")
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SHORTEST_CPU_SAMPLE = 0.5


def capabilities() -> Capabilities:
    limits = [int(text) for path in _MEMORY_LIMITS if (text := _read(Path(path))).isdecimal()]
    models = [
        found[1].strip()[:MAX_WORD_LENGTH]
        for path in sorted(_NVIDIA_GPUS.glob("*/information"))
        if (found := re.search("^Model:(.*)", _read(path), re.MULTILINE))
    ]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Capabilities(_core.usable_cores(), min([installed, *limits]), models)


class Reporter:
    """Builds the reports. Any thread may use it, except that `report` takes a lock.

    So only the agent's own threads may call `report` while the event loop runs.
    """

    def __init__(
        self, context: Context, link_manager: LinkManager, commands: Commands, lifecycle: Lifecycle
    ) -> None:
        self._context, self._link_manager = context, link_manager
        self._commands, self._lifecycle = commands, lifecycle
        self._lock = threading.RLock()
        self._serials = itertools.count(1)
        self._status: dict[str, Any] = {}
        self._sampled_at, self._cpu_seconds = time.monotonic(), time.process_time()
        self._cpu_cores = 0.0
        self._meter = TrafficMeter()

    def set_status(self, status: Mapping[str, object]) -> None:
        if not isinstance(status, Mapping):
            raise TypeError(f"status must be a mapping, not {type(status).__name__}")
        self._status = plain_json("status", dict(status), MAX_STATUS_BYTES, nan_as_null=True)
        self._context.event_loop.post(self._context.presence.report_soon)

    def report(self) -> Report:
        with self._lock:  # The lock ensures that a later serial never carries older counts.
            # These come first, so that the counts include all that preceded them.
            state, status = self._lifecycle.state, self._status
            counters, usage = self._context.transfer_stats.for_report()
            traffic = self._meter.measure(dict(itertools.islice(usage.items(), MAX_SPECS)))
            links = dict(itertools.islice(self._link_manager.reports.copy().items(), MAX_SPECS))
            report = Report(
                *(next(self._serials), state, status, self._load()),
                *(counters, links, traffic, self._link_manager.failures.for_report()),
            )
        if any(each.recent for each in traffic.values()):
            # Rates must stay current even if the lease is long and heartbeats are rare.
            self._context.presence.report_soon(1.5 * WINDOW_SECONDS)
        return fitted(report)

    def stats(self, snapshot: Snapshot) -> dict[str, Any]:
        by_transport, by_peer = snapshot
        unread_bytes, refused = self._context.engine.unread()
        regions, nbytes = self._context.registry.totals()
        return {
            **_plain(functools.reduce(combine, by_transport.values(), Counters())),
            "transports": {name: _plain(each) for name, each in by_transport.items()},
            "peers": {alias: _plain(each) for alias, each in by_peer.items()},
            "regions": regions,
            "registered_bytes": nbytes,
            "unread_bytes": unread_bytes,
            "refused": refused,
        }

    def _load(self) -> Load:
        now, cpu_seconds = time.monotonic(), time.process_time()
        if now - self._sampled_at >= _SHORTEST_CPU_SAMPLE:
            self._cpu_cores = round((cpu_seconds - self._cpu_seconds) / (now - self._sampled_at), 3)
            self._sampled_at, self._cpu_seconds = now, cpu_seconds
        pages = _read(Path("/proc/self/statm")).split()
        resident = int(pages[1]) * os.sysconf("SC_PAGE_SIZE") if pages else 0
        totals = self._context.registry.totals()
        return Load(self._cpu_cores, resident, self._commands.count, *totals)


def _plain(counters: Counters) -> dict[str, Any]:
    fields = msgspec.structs.asdict(counters)
    counts = fields.pop("latency_counts")
    bounds = [*map(str, LATENCY_BOUNDS), "inf"]
    histogram = {bound: count for bound, count in zip(bounds, counts, strict=False) if count}
    return {**fields, "errors": dict(counters.errors), "latency_histogram": histogram}


def _read(path: Path) -> str:
    """Return the file's text, or "" if the kernel, a sandbox or the descriptor limit forbids it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
