"""An asyncio loop that releases the GIL less often than the standard one.

A thread that releases the GIL beside a busy thread may wait 5 ms to get it back.
"""

import asyncio
import contextlib
import selectors
import socket
import time

from meshrdma import _core

_SELECT_SPACING = 0.001
_WAKEUPS_PER_READ = 4096


class SelectorLoop(asyncio.SelectorEventLoop):
    # asyncio wakes the loop with a byte from the first of these sockets to the second.
    _csock: socket.socket | None
    _ssock: socket.socket

    def __init__(self) -> None:
        self._closed = True  # `__del__` must not close a loop that was not made whole.
        self._epoll = _Selector()
        try:
            super().__init__(self._epoll)
        except BaseException:
            self._closed = True
            self._epoll.close()
            raise

    def descriptors(self) -> list[int]:
        return [] if self.is_closed() else [self._epoll.fileno()]

    def _write_to_self(self) -> None:
        """Wake the loop but keep the GIL, so that what a thread posts in a row runs in one turn."""
        if (sock := self._csock) is not None:
            with contextlib.suppress(ValueError, ConnectionError):  # The loop is being closed.
                _core.send_now(sock, None, b"\0")

    def _read_from_self(self) -> None:
        _core.receive_now(self._ssock, None, _WAKEUPS_PER_READ)


class _Selector(selectors.EpollSelector):
    """Spaces out the polls that asyncio makes while it still has callbacks to run."""

    _selected_at = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout == 0 and time.monotonic() - self._selected_at < _SELECT_SPACING:
            return []
        ready = super().select(timeout)
        self._selected_at = time.monotonic()
        return ready
