"""The timer behind leases."""

import asyncio
from collections.abc import Callable

_STALL_SECONDS = 0.25


class Countdown:
    """Calls `expired` once `term` seconds pass without a `restart`. Restarting sets no timer."""

    def __init__(self, term: float, expired: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._term = term
        self._expired = expired
        self._forgiven = False
        self._deadline = self._loop.time() + term
        self._timer = self._loop.call_at(self._deadline, self._ring)

    def restart(self) -> None:
        self._deadline = self._loop.time() + self._term
        self._forgiven = False

    def cancel(self) -> None:
        self._timer.cancel()

    def _ring(self) -> None:
        now = self._loop.time()
        if now - self._deadline > _STALL_SECONDS and not self._forgiven:
            # This process was stopped or busy, so the heartbeat may be waiting unread.
            self._deadline = now + self._term
            self._forgiven = True
        if now < self._deadline:
            self._timer = self._loop.call_at(self._deadline, self._ring)
        else:
            self._expired()
