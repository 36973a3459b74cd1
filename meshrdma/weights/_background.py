"""Runs blocking work on a thread, behind a `Transfer`."""

import collections
import functools
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future

from meshrdma._api.agent import PeerAgent
from meshrdma._base.threads import own_work
from meshrdma._core import Transfer
from meshrdma._errors import MeshError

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
        try:
            self.post(functools.partial(_complete, future, [work], stop))
        except RuntimeError as error:  # No thread could be started.
            future.set_exception(error)
        return transfer

    def post(self, call: Callable[[], object]) -> None:
        """It takes no lock that could block, so a finalizer may call it."""
        self._queue.append(call)
        if self._running.acquire(blocking=False):
            try:
                threading.Thread(target=self._run, name="mesh-weights", daemon=True).start()
            except RuntimeError:
                self._queue.remove(call)
                self._running.release()
                raise

    @own_work(may_wait=True)  # A shutdown waits for this thread, so it must not begin on it.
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


def _complete(future: Future[object], work: list[Work], stop: threading.Event) -> None:
    """`work` comes in a list, so that its holds on memory can end before the transfer does."""
    if future.set_running_or_notify_cancel():
        try:
            result = work.pop()(stop)
        except BaseException as error:  # noqa: BLE001 - The transfer raises it.
            future.set_exception(error)
        else:
            future.set_result(result)
