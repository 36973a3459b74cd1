"""Turns the totals for each peer into the current rates and latencies that a heartbeat carries."""

import bisect
import collections
import itertools
import time
from collections.abc import Mapping

from ctrlplane._schema.counters import combine
from ctrlplane._schema.models import LATENCY_BOUNDS, Counters, Recent, Traffic
from meshrdma._links.stats import Usage

# Rates are taken since the newest report that is at least this old.
WINDOW_SECONDS = 3.0

_NOTHING = Counters()


class TrafficMeter:
    """Only one thread at a time may use it."""

    def __init__(self) -> None:
        self._samples = collections.deque[tuple[float, Mapping[str, Usage]]]()
        self._samples.append((time.monotonic(), {}))

    def measure(self, totals: Mapping[str, Usage]) -> dict[str, Traffic]:
        now, samples = time.monotonic(), self._samples
        while len(samples) > 1 and now - samples[1][0] >= WINDOW_SECONDS:
            samples.popleft()
        began_at, earlier = samples[0]
        samples.append((now, totals))
        traffic = {}
        for alias, (run, total) in totals.items():
            before = earlier.get(alias)
            base = before.counters if before is not None and before.run == run else _NOTHING
            recent = None if total is base else _recent(combine(total, base, -1), now - began_at)
            traffic[alias] = Traffic(
                run, total.bytes_read, total.bytes_written, total.errors, recent
            )
        return traffic


def _recent(growth: Counters, seconds: float) -> Recent | None:
    if not (transfers := growth.reads + growth.writes):
        return None
    bucket = bisect.bisect_left(list(itertools.accumulate(growth.latency_counts)), 0.99 * transfers)
    return Recent(
        _rounded(growth.bytes_read / seconds),
        _rounded(growth.bytes_written / seconds),
        _rounded(transfers / seconds),
        _rounded(growth.latency_seconds / transfers),
        LATENCY_BOUNDS[bucket] if bucket < len(LATENCY_BOUNDS) else None,
    )


def _rounded(number: float) -> float:
    return float(f"{number:.4g}")  # This keeps the heartbeat short.
