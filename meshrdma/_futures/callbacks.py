"""The thread that runs users' callbacks, so that a slow one delays nothing but other callbacks."""

import logging
import queue
import threading
from collections.abc import Callable

from meshrdma._base.event_loop import EventLoop
from meshrdma._base.threads import keep_running, start_thread

_log = logging.getLogger("meshrdma")

_SHUTDOWN_TIMEOUT = 5.0

_Call = tuple[Callable[..., object], tuple[object, ...]]


class Callbacks:
    """Runs callbacks in order on one thread, which starts on demand. Any thread may use it."""

    def __init__(self, event_loop: EventLoop) -> None:
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._event_loop = event_loop
        self._thread: threading.Thread | None = None

    def schedule(self, callback: Callable[..., object], *arguments: object) -> None:
        self._calls.put((callback, arguments))

    def start(self) -> None:
        """Start the thread. Call this well before `schedule`, since no thread can start at exit."""
        if self._thread is None:
            self._event_loop.post(self._event_loop.insist, self._start)

    def postpone(self, call: Callable[[], object]) -> None:
        """Make a call on behalf of a thread that may not wait. An error in it is logged."""
        self.start()
        self.schedule(call)

    def finish(self) -> None:
        """Let the scheduled callbacks run, and end the thread. The event loop must have stopped."""
        self._calls.put(None)
        if self._thread is None:
            self._run()  # Callbacks may be waiting for a thread that could not start.
        elif self._thread is not threading.current_thread():
            self._thread.join(_SHUTDOWN_TIMEOUT)

    def _start(self) -> None:
        if self._thread is None:
            self._thread = start_thread("mesh-callbacks", keep_running, self._run)

    def _run(self) -> None:
        while (call := self._calls.get()) is not None:
            run_callback(call[0], *call[1])
            del call  # It must not keep tensors alive while this thread waits.


def run_callback(callback: Callable[..., object], *arguments: object) -> None:
    try:
        callback(*arguments)
    except Exception:  # noqa: BLE001 - there is no caller to raise it to
        _log.exception("the callback %r raised", callback)
