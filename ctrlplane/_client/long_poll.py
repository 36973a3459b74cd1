"""Splits a long wait into requests, since the server holds each one only for a limited time."""

import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from ctrlplane._schema.errors import Unreachable
from ctrlplane._schema.limits import MAX_WAIT_SECONDS

T = TypeVar("T")

_MIN_REQUEST_TIMEOUT = 2.0  # Even `timeout=0` must leave the server time to answer.
_RETRY_SECONDS = 0.1


def answers(ask: Callable[[float], T], deadline: float, outage_seconds: float = 0.0) -> Iterator[T]:
    """Yield `ask(wait)` until the deadline has passed, and at least once.

    `wait` is how long the server should hold that request. If the server cannot be reached, this
    keeps trying for up to `outage_seconds`.
    """
    outage_ends = None
    while True:
        try:
            answer = ask(min(max(deadline - time.monotonic(), 0.0), MAX_WAIT_SECONDS))
        except Unreachable:
            outage_ends = outage_ends or time.monotonic() + outage_seconds
            if time.monotonic() >= min(deadline, outage_ends):
                raise
            time.sleep(_RETRY_SECONDS)
        else:
            outage_ends = None
            yield answer
            if time.monotonic() >= deadline:
                return


def margin_for(seconds: float, request_timeout: float) -> float:
    """Return how much longer than its `wait` a request may take, in a call that waits `seconds`."""
    return min(max(seconds, _MIN_REQUEST_TIMEOUT), request_timeout)
