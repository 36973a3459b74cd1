"""The agent's asyncio event loop, which runs on its own thread and owns all Python link state."""

import asyncio
import contextlib
import functools
import logging
import queue
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from meshrdma._base import fork_safety
from meshrdma._base.selector_loop import SelectorLoop
from meshrdma._base.threads import check_may_wait, keep_running, own_work, role, start_thread
from meshrdma._errors import MeshError, OutOfResources

T = TypeVar("T")
# A `Report` receives an outcome: either a result and None, or None and an error.
Report = Callable[[Any, BaseException | None], object]

_log = logging.getLogger("meshrdma")

_FIRST_POLL = 0.0005
_LAST_POLL = 0.1
_START_RETRY = 0.1


class EventLoop:
    """Runs the loop, and lets other threads hand work to it.

    It takes no lock on behalf of those threads; meshrdma/_base/threads.py says why.
    """

    def __init__(self) -> None:
        self.loop = SelectorLoop()
        self._tasks: set[asyncio.Task[Any]] = set()
        # This work has not begun. Whichever thread pops an entry must start it or report an error.
        self._submitted: dict[Callable[[Report], object], Report] = {}
        self._unstarted: dict[Callable[[], object], None] = {}  # an ordered set; see `insist`
        self._stopped = False
        fork_safety.shield_all(self.loop.descriptors)
        run = own_work()(keep_running)
        try:
            self._thread = start_thread("mesh-event-loop", run, self.loop.run_forever)
        except OutOfResources:
            self.loop.close()
            raise

    @property
    def is_current(self) -> bool:
        return threading.get_ident() == self._thread.ident

    def post(self, function: Callable[..., object], *arguments: object) -> None:
        """Run `function` on the loop soon, unless it has stopped. Any thread may call this."""
        try:
            self.loop.call_soon_threadsafe(function, *arguments)
        except RuntimeError:
            if not self._stopped:
                raise

    def run(self, function: Callable[[], T]) -> T:
        """Run `function`, which must not block, on the loop and return its result.

        The loop's own thread may call this, and so may any thread that may wait.
        """
        if self.is_current:
            return function()

        result: T = self._wait_for_report(functools.partial(_call_and_report, function))
        return result

    def run_soon(self, function: Callable[[], object]) -> None:
        """Like `run`, except that a thread that may not wait only posts the function."""
        if role.may_wait or self.is_current:
            self.run(function)
        else:
            self.post(function)

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` on the loop and return its result. The calling thread must be free to wait."""
        try:
            result: T = self._wait_for_report(lambda report: self.start(work, report))
        except MeshError:
            work.close()  # The coroutine may never have started.
            raise
        return result

    def submit(self, start: Callable[[Report], object], report: Report) -> None:
        """Call `start(report)` on the loop, or report an error if the loop has stopped.

        Any thread may call this.
        """
        self._submitted[start] = report
        self.post(self._begin, start)
        if self._stopped:
            self._begin(start)

    def start(self, work: Coroutine[Any, Any, T], report: Report) -> asyncio.Task[T]:
        """Run `work` as a task and report its outcome. Only the loop's thread may call this."""

        def report_outcome(task: asyncio.Task[T]) -> None:
            if task.cancelled():
                report(None, _shut_down())
            elif (error := task.exception()) is not None:
                report(None, error)
            else:
                report(task.result(), None)

        return self._track(work, report_outcome)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `work` in the background. Only the loop's thread may call this.

        `work` must handle the errors that it expects. Any other error is logged.
        """
        return self._track(work, _log_failure)

    def insist(self, start: Callable[[], object]) -> None:
        """Call `start`, and call it again on the loop for as long as it raises OutOfResources.

        Use it for work that has no caller to fail, such as starting a thread. Any thread may call
        this.
        """
        try:
            start()
        except OutOfResources as error:
            self.post(self._start_later, start, str(error))

    async def offload(self, function: Callable[[], T]) -> T:
        """Run a blocking call on a new worker thread, and await its result on the loop.

        A thread pool would keep idle threads, and would stop taking work when the main thread ends.
        """
        outcome: asyncio.Future[T] = self.loop.create_future()

        def deliver(result: T, error: BaseException | None) -> None:
            if outcome.cancelled():
                return
            if error is None:
                outcome.set_result(result)
            else:
                outcome.set_exception(error)

        run = functools.partial(_call_and_report, function, functools.partial(self.post, deliver))
        try:
            start_thread("mesh-worker", own_work(may_wait=True)(run))
        except OutOfResources as error:
            # The loop waits instead. Python 3.12 also starts no thread during exit, when active
            # messages may still need a link.
            _log.debug("making a blocking call on the event loop: %s", error)
            run()
        return await outcome

    async def offload_uninterrupted(self, function: Callable[[], T]) -> T:
        """Like `offload`, except that a cancellation waits until the call has ended.

        Use it for a call that touches a caller's memory.
        """
        return await uninterrupted(self.offload(function))

    def stop(self) -> None:
        """Cancel every task, and end the thread."""
        self._stopped = True
        self.post(lambda: self.loop.create_task(self._cancel_tasks_and_stop()))
        self._thread.join()
        self.loop.close()
        for start in self._submitted.copy():
            self._begin(start)

    def _start_later(self, start: Callable[[], object], reason: str) -> None:
        if not self._unstarted:
            _log.warning("some work must wait: %s", reason)
            self.loop.call_later(_START_RETRY, self._start_again)
        self._unstarted[start] = None

    def _start_again(self) -> None:
        try:
            for start in list(self._unstarted):
                with contextlib.suppress(OutOfResources):  # It stays in the set.
                    start()
                    del self._unstarted[start]
        finally:
            if self._unstarted:
                self.loop.call_later(_START_RETRY, self._start_again)

    def _begin(self, start: Callable[[Report], object]) -> None:
        is_stopped = self._stopped
        if (report := self._submitted.pop(start, None)) is None:
            return
        if is_stopped:
            report(None, _shut_down())
        else:
            start(report)

    def _wait_for_report(self, start: Callable[[Report], object]) -> Any:
        check_may_wait()
        outcomes: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self.submit(start, lambda result, error: outcomes.put((result, error)))
        result, error = outcomes.get()
        if error is None:
            return result
        try:
            raise error
        finally:
            del error  # The traceback refers to this frame, and the cycle could keep tensors alive.

    def _track(
        self, work: Coroutine[Any, Any, T], on_done: Callable[[asyncio.Task[T]], None]
    ) -> asyncio.Task[T]:
        def finish(task: asyncio.Task[T]) -> None:
            self._tasks.discard(task)
            on_done(task)

        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(finish)
        return task

    async def _cancel_tasks_and_stop(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)
        self.loop.stop()


async def uninterrupted(work: Coroutine[Any, Any, T]) -> T:
    """Await `work` without letting a cancellation interrupt it.

    If the caller was cancelled meanwhile, CancelledError is raised once `work` has succeeded.
    """
    task, is_cancelled = asyncio.ensure_future(work), False
    while not task.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([task])
            break
        is_cancelled = True
    result = task.result()
    if is_cancelled:
        raise asyncio.CancelledError
    return result


async def poll(condition: Callable[[], object]) -> None:
    """Wait until `condition()` is true, checking it less and less often.

    Use it for states that are rare and brief, and that the hot path should not have to signal.
    """
    delay = _FIRST_POLL
    while not condition():
        await asyncio.sleep(delay)
        delay = min(2 * delay, _LAST_POLL)


def _call_and_report(function: Callable[[], object], report: Report) -> None:
    try:
        result = function()
    except Exception as error:  # noqa: BLE001 - raised again by whoever gets the report
        report(None, error)
    else:
        report(result, None)


def _shut_down() -> MeshError:
    return MeshError("the agent has been shut down")


def _log_failure(task: asyncio.Task[Any]) -> None:
    if not task.cancelled() and (error := task.exception()) is not None:
        _log.error("a background task of the agent failed", exc_info=error)
