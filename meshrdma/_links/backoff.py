"""Spaces out the dials to one peer after failures."""

import time

_FIRST_RETRY = 0.02
_LAST_RETRY = 2.0
_STABLE_AFTER = 2.0  # A link that lasts this long resets the back-off.


class Backoff:
    """Only the event loop thread may use it."""

    def __init__(self) -> None:
        self.dial_at = 0.0  # No dial may begin before this time.
        self._failures = 0

    def reset(self) -> None:
        self._failures, self.dial_at = 0, time.monotonic()

    def skip(self) -> None:
        """Reset it, but never to a later time, so that callers cannot prolong a head start."""
        self._failures, self.dial_at = 0, min(self.dial_at, time.monotonic())

    def note_failure(self) -> None:
        delay = min(_FIRST_RETRY * 2 ** min(self._failures, 16), _LAST_RETRY)
        self._failures += 1
        self.dial_at = time.monotonic() + delay

    def note_link_down(self, started_at: float) -> None:
        if time.monotonic() - started_at > _STABLE_AFTER:
            self._failures = 0
        self.note_failure()
