"""Adds and subtracts transfer counters."""

import itertools

from ctrlplane._schema.models import Counters


def combine(one: Counters, other: Counters, sign: int = 1) -> Counters:
    """Return `one + sign * other`, field by field. No field goes below zero."""

    def mix(mine: int, theirs: int) -> int:
        return max(mine + sign * theirs, 0)

    buckets = itertools.zip_longest(one.latency_counts, other.latency_counts, fillvalue=0)
    return Counters(
        mix(one.reads, other.reads),
        mix(one.writes, other.writes),
        mix(one.bytes_read, other.bytes_read),
        mix(one.bytes_written, other.bytes_written),
        {
            name: mix(one.errors.get(name, 0), other.errors.get(name, 0))
            for name in one.errors | other.errors
        },
        max(one.latency_seconds + sign * other.latency_seconds, 0.0),
        list(itertools.starmap(mix, buckets)),
    )
