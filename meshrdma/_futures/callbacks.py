"""The thread that runs users' callbacks, so that a slow one delays nothing but other callbacks."""

import logging
import queue
import threading
from collections.abc import Callable

_log = logging.getLogger("meshrdma")

_SHUTDOWN_TIMEOUT = 5.0

_Call = tuple[Callable[..., object], tuple[object, ...]]


class Callbacks:
    """Runs them in order. Thread-safe."""

    def __init__(self, post: Callable[[Callable[[], None]], None]) -> None:
        """`post` runs a function on the event loop."""
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._post = post
        self._thread: threading.Thread | None = None

    def schedule(self, callback: Callable[..., object], *arguments: object) -> None:
        self._calls.put((callback, arguments))

    def start(self) -> None:
        """Call it well ahead of `schedule`, since no thread can be started during exit."""
        if self._thread is None:
            self._post(self._start)

    def postpone(self, call: Callable[[], object]) -> None:
        """For a call from a thread that may not wait. An error is logged."""
        self.start()
        self.schedule(call)

    def finish(self) -> None:
        """Let those that are scheduled run, and end the thread. The loop must have stopped."""
        self._calls.put(None)
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(_SHUTDOWN_TIMEOUT)

    def _start(self) -> None:
        if self._thread is None:
            thread = threading.Thread(target=self._run, name="mesh-calls", daemon=True)
            thread.start()
            self._thread = thread

    def _run(self) -> None:
        while (call := self._calls.get()) is not None:
            run_callback(call[0], *call[1])
            del call  # it may hold tensors


def check_callback(callback: object) -> None:
    if not callable(callback):
        raise TypeError(f"callback must be callable, not {type(callback).__name__}")


def run_callback(callback: Callable[..., object], *arguments: object) -> None:
    try:
        callback(*arguments)
    except Exception:  # noqa: BLE001 - there is no caller to raise it to
        _log.exception("the callback %r raised", callback)
