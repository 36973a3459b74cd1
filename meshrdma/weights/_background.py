"""Runs blocking work on a thread, behind a `Transfer`."""

import collections
import functools
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future

from meshrdma._api.agent import PeerAgent
from meshrdma._base.threads import keep_running, own_work, start_thread
from meshrdma._core import Transfer
from meshrdma._errors import MeshError, OutOfResources

_log = logging.getLogger("meshrdma")

# The event is set when the work should give up.
Work = Callable[[threading.Event], object]


class Worker:
    """Does its work in order, on a thread that exists only while there is some."""

    def __init__(self, agent: PeerAgent) -> None:
        self._agent = agent
        self._queue = collections.deque[Callable[[], object]]()
        self._running = threading.Lock()

    def submit(
        self, work: Work, timeout: float | None = None, *, can_cancel: bool = True
    ) -> Transfer:
        future, stop = Future[object](), threading.Event()
        on_cancel = stop.set if can_cancel else None
        transfer = self._agent.transfer_from(future, on_cancel=on_cancel, timeout=timeout)
        unclaimed = [work]
        self._queue.append(functools.partial(_complete, future, unclaimed, stop))
        try:
            self._start()
        except OutOfResources as error:
            if _claim(future, unclaimed) is not None:
                future.set_exception(error)
            # Other threads may have queued work meanwhile.
            self._agent.retry_on_shortage(self._start)
        return transfer

    def post(self, call: Callable[[], object]) -> None:
        """It never fails and takes no lock that could block, so a finalizer may call it."""
        self._queue.append(call)
        self._agent.retry_on_shortage(self._start)

    def _start(self) -> None:
        if self._queue and self._running.acquire(blocking=False):
            try:
                # A shutdown waits for this thread, so it must not begin on it.
                start_thread("mesh-weights", own_work(may_wait=True)(keep_running), self._run)
            except OutOfResources:
                self._running.release()
                raise

    def _run(self) -> None:
        while True:
            while self._queue:
                try:
                    self._queue.popleft()()
                except MeshError as error:
                    _log.debug("the agent has ended before its weights were closed: %s", error)
            self._running.release()
            if not self._queue or not self._running.acquire(blocking=False):
                return


def _complete(future: Future[object], unclaimed: list[Work], stop: threading.Event) -> None:
    if (work := _claim(future, unclaimed)) is not None:
        try:
            result = work(stop)
            del work  # Its holds on memory must end before the transfer does.
        except BaseException as error:  # noqa: BLE001 - The transfer raises it.
            future.set_exception(error)
        else:
            future.set_result(result)


def _claim(future: Future[object], unclaimed: list[Work]) -> Work | None:
    """Return the work, unless another thread has claimed it or its future is cancelled."""
    try:
        work = unclaimed.pop()
    except IndexError:
        return None
    return work if future.set_running_or_notify_cancel() else None
