"""The agent's event loop, on a thread of its own. All link state lives on that thread."""

import asyncio
import contextlib
import logging
import queue
import selectors
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from meshrdma._base import fork_safety
from meshrdma._base.threads import check_may_wait, own_work, role
from meshrdma._errors import MeshError

T = TypeVar("T")
Report = Callable[[Any, BaseException | None], object]  # takes a result, or None and an error

_log = logging.getLogger("meshrdma")

_FIRST_POLL = 0.0005
_LAST_POLL = 0.1


class EventLoop:
    """It takes no lock on behalf of other threads; `_threads` says why."""

    def __init__(self) -> None:
        self._selector = selectors.EpollSelector()
        self.loop = asyncio.SelectorEventLoop(self._selector)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._unstarted: dict[Callable[[Report], object], Report] = {}  # whoever pops one answers
        self._stopped = False
        fork_safety.shield_all(self._descriptors)
        self._thread = threading.Thread(
            target=own_work()(self.loop.run_forever), name="mesh-links", daemon=True
        )
        self._thread.start()

    @property
    def is_current(self) -> bool:
        return threading.get_ident() == self._thread.ident

    def post(self, function: Callable[..., object], *arguments: object) -> None:
        """From any thread: run `function` on the loop, unless that has stopped."""
        try:
            self.loop.call_soon_threadsafe(function, *arguments)
        except RuntimeError:
            if not self._stopped:
                raise

    def run(self, function: Callable[[], T]) -> T:
        """From any thread: run `function`, which must not block, on the loop and wait for it."""
        if self.is_current:
            return function()

        def start(report: Report) -> None:
            try:
                result = function()
            except Exception as error:  # noqa: BLE001 - raised again in the caller
                report(None, error)
            else:
                report(result, None)

        result: T = self._await(start)
        return result

    def run_soon(self, function: Callable[[], object]) -> None:
        """As `run`, but a thread that may not wait leaves it to happen a moment later."""
        if role.may_wait or self.is_current:
            self.run(function)
        else:
            self.post(function)

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        """From a thread that may wait: run `work` on the loop and wait for it."""
        try:
            result: T = self._await(lambda report: self.start(work, report))
        except MeshError:
            work.close()  # in case it never began
            raise
        return result

    def hand_over(self, start: Callable[[Report], object], report: Report) -> None:
        """From any thread: call `start(report)` on the loop, or report that it has stopped."""
        self._unstarted[start] = report
        self.post(self._begin, start)
        if self._stopped:
            self._begin(start)

    def start(self, work: Coroutine[Any, Any, T], report: Report) -> asyncio.Task[T]:
        """On the loop: run `work`, and report its outcome."""

        def conclude(task: asyncio.Task[T]) -> None:
            if task.cancelled():
                report(None, _shut_down())
            elif (error := task.exception()) is not None:
                report(None, error)
            else:
                report(task.result(), None)

        task = self._track(work)
        task.add_done_callback(conclude)
        return task

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """On the loop: run `work` in the background. It must handle the errors it expects."""
        task = self._track(work)
        task.add_done_callback(_log_failure)
        return task

    async def offload(self, function: Callable[[], T]) -> T:
        """On the loop: run a blocking call on a thread that ends with it.

        A pool would keep idle threads, and stops taking work when the main thread ends.
        """
        outcome: asyncio.Future[T] = self.loop.create_future()

        def deliver(setter: Callable[[Any], None], value: object) -> None:
            if not outcome.cancelled():
                setter(value)

        def run() -> None:
            try:
                result = function()
            except Exception as error:  # noqa: BLE001 - raised again in the awaiting task
                self.post(deliver, outcome.set_exception, error)
            else:
                self.post(deliver, outcome.set_result, result)

        work = own_work(may_wait=True)(run)
        try:
            threading.Thread(target=work, name="mesh-errand", daemon=True).start()
        except RuntimeError:
            if threading.main_thread().is_alive():
                raise
            run()  # Python 3.12 starts no thread during exit, when letters may still need a link
        return await outcome

    async def offload_whole(self, function: Callable[[], T]) -> T:
        """As `offload`, for a call that touches a caller's memory: a cancel waits for its end."""
        return await to_the_end(self.offload(function))

    def stop(self) -> None:
        """Cancel every task, and end the thread."""
        self._stopped = True
        self.loop.call_soon_threadsafe(lambda: self.loop.create_task(self._wind_down()))
        self._thread.join()
        self.loop.close()
        for start in self._unstarted.copy():
            self._begin(start)

    def _begin(self, start: Callable[[Report], object]) -> None:
        is_stopped = self._stopped
        if (report := self._unstarted.pop(start, None)) is None:
            return
        if is_stopped:
            report(None, _shut_down())
        else:
            start(report)

    def _await(self, start: Callable[[Report], object]) -> Any:
        check_may_wait()
        outcomes: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self.hand_over(start, lambda result, error: outcomes.put((result, error)))
        result, error = outcomes.get()
        if error is None:
            return result
        try:
            raise error
        finally:
            del error  # its traceback holds this frame, and so perhaps tensors

    def _track(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _wind_down(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)
        self.loop.stop()

    def _descriptors(self) -> list[int]:
        return [] if self.loop.is_closed() else [self._selector.fileno()]


async def to_the_end(work: Coroutine[Any, Any, T]) -> T:
    """Await `work`. A cancel does not reach it, and is raised here once it has succeeded."""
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
    """For states that are rare and brief, and that the hot path should not have to signal."""
    delay = _FIRST_POLL
    while not condition():
        await asyncio.sleep(delay)
        delay = min(2 * delay, _LAST_POLL)


def _shut_down() -> MeshError:
    return MeshError("the agent has been shut down")


def _log_failure(task: asyncio.Task[Any]) -> None:
    if not task.cancelled() and (error := task.exception()) is not None:
        _log.error("a background task of the agent failed", exc_info=error)
