"""Splits a long wait into requests, since the server holds each one only for a limited time."""

import time

from ctrlplane._schema.arguments import FOREVER, check_seconds
from ctrlplane._schema.limits import MAX_WAIT_SECONDS

_MIN_REQUEST_TIMEOUT = 2.0  # Even `timeout=0` must leave the server time to answer.


class LongPoll:
    """The deadline of one call that waits for up to `timeout` seconds. None means for ever."""

    def __init__(self, timeout: float | None, request_timeout: float) -> None:
        self.seconds = check_seconds("timeout", timeout, if_none=FOREVER)
        # A request may take this much longer than the wait that it asks of the server.
        self.margin = min(max(self.seconds, _MIN_REQUEST_TIMEOUT), request_timeout)
        self._deadline = time.monotonic() + self.seconds

    def next_wait(self) -> float:
        """Return how long the server should hold the next request."""
        return min(max(self._deadline - time.monotonic(), 0.0), MAX_WAIT_SECONDS)

    def has_expired(self) -> bool:
        return time.monotonic() >= self._deadline
