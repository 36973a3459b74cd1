"""Remembers the links that have failed, until heartbeats have told the control plane."""

import collections
import itertools
import time
from dataclasses import dataclass

from msgspec import structs

from ctrlplane._schema.limits import MAX_REASON_LENGTH
from ctrlplane._schema.models import MOST_LINK_FAILURES, LinkFailure

_REPEATS = 3  # A heartbeat may be lost, and the server ignores a failure that it has seen.


@dataclass(slots=True)
class _Unsent:
    failure: LinkFailure
    failed_at: float
    repeats_left: int = _REPEATS


class LinkFailures:
    """The event loop thread adds failures, and one other thread at a time may take them."""

    def __init__(self) -> None:
        self._serials = itertools.count(1)
        self._latest = collections.deque[_Unsent](maxlen=MOST_LINK_FAILURES)

    def add(self, peer: str, transport: str, reason: str) -> None:
        failure = LinkFailure(next(self._serials), peer, transport, reason[:MAX_REASON_LENGTH])
        self._latest.append(_Unsent(failure, time.monotonic()))

    def for_report(self) -> list[LinkFailure]:
        unsent = [it for it in self._latest.copy() if it.repeats_left]
        for each in unsent:
            each.repeats_left -= 1
        now = time.monotonic()
        return [structs.replace(it.failure, age=round(now - it.failed_at, 3)) for it in unsent]
