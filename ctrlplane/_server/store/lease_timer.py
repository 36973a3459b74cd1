"""The timer that ends SQLite leases and reconnect grace periods."""

import asyncio
from collections.abc import Callable

_STALL_SECONDS = 0.25


class LeaseTimer:
    """Calls `expired` once `term` seconds pass without a `restart`.

    `restart` only moves the deadline and schedules nothing, which keeps heartbeats cheap.
    """

    def __init__(self, term: float, expired: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._term = term
        self._expired = expired
        self._was_extended = False
        self._deadline = self._loop.time() + term
        self._timer = self._loop.call_at(self._deadline, self._on_timer)

    def restart(self) -> None:
        self._deadline = self._loop.time() + self._term
        self._was_extended = False

    def cancel(self) -> None:
        self._timer.cancel()

    def _on_timer(self) -> None:
        now = self._loop.time()
        if now - self._deadline > _STALL_SECONDS and not self._was_extended:
            # This process was stopped or busy, so a heartbeat may be waiting unread. Allow one more
            # term.
            self._deadline = now + self._term
            self._was_extended = True
        if now < self._deadline:
            self._timer = self._loop.call_at(self._deadline, self._on_timer)
        else:
            self._expired()
