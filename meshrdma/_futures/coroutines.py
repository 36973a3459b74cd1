"""Makes futures, which are transfers that Python completes, from coroutines on the event loop."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from meshrdma._base.event_loop import EventLoop, Report, uninterrupted
from meshrdma._base.threads import role
from meshrdma._core import Engine, Hold, Transfer
from meshrdma._errors import MeshError, TransferCancelled, TransferTimeout
from meshrdma._futures.callbacks import run_callback

EXPLANATION_LEAD = 0.5  # in seconds


def run_as_transfer(
    engine: Engine,
    event_loop: EventLoop,
    work: Callable[[], Coroutine[Any, Any, object]],
    what: str,
    *,
    deadline: float | None = None,
    on_cancel: Callable[[], bool] = lambda: True,
    uses_memory: bool = False,
    undo: tuple[Callable[[], Transfer], Hold] | tuple[()] = (),
    recipient: str | None = None,
    explain: Callable[[], str] = str,
) -> Transfer:
    """Run `work()` on the event loop, and return a transfer that ends with its outcome.

    Args:
        what: The name of the transfer in error messages.
        on_cancel: Called on the loop when the transfer is cancelled or reaches its deadline. If
            it returns True, the task is cancelled. False means that it is too late for that.
        uses_memory: The work touches its caller's tensors, so even a cancelled transfer ends only
            once the work has ended.
        undo: Given if the result is a message, which a late cancel must put back. It has the call
            that prepares for that, and the buffer's hold, which is kept until the result is seen.
        recipient: Given if the work delivers something to that peer. A shutdown then finishes the
            delivery or reports it as lost.
        explain: Returns the end of a timeout's message. It is also called `EXPLANATION_LEAD` before
            the deadline, so that it can begin to find out.
    """
    future = _Future(event_loop, work, on_cancel, what, deadline, uses_memory, explain)
    transfer = future.transfer = engine.new_future(future.cancel, uses_memory, recipient, *undo)
    event_loop.submit(future.start, future.finish)
    return transfer


def follow(
    engine: Engine,
    event_loop: EventLoop,
    future: Future[Any],
    on_cancel: Callable[[], object] | None,
    deadline: float | None,
) -> Transfer:
    """Return a transfer that ends with another thread's future, and never before it."""

    async def outcome() -> object:
        ended = asyncio.Event()
        future.add_done_callback(lambda _: event_loop.post(ended.set))
        try:
            await ended.wait()
        except asyncio.CancelledError:
            if on_cancel is not None and not future.cancel():
                run_callback(on_cancel)
            await uninterrupted(ended.wait())
            raise
        if future.cancelled():
            raise TransferCancelled("its future was cancelled")
        return future.result()

    return run_as_transfer(
        *(engine, event_loop, outcome, "the transfer"),
        deadline=deadline,
        on_cancel=lambda: on_cancel is not None and not future.done(),
        uses_memory=True,
    )


@dataclass(eq=False)
class _Future:
    """Ties a transfer to its task. Only the event loop's thread may use it, except for `cancel`."""

    event_loop: EventLoop
    work: Callable[[], Coroutine[Any, Any, object]]
    on_cancel: Callable[[], bool]
    what: str
    deadline: float | None
    uses_memory: bool
    explain: Callable[[], str]
    transfer: Transfer | None = None  # None once done, so that no cycle keeps its result alive
    _task: asyncio.Task[object] | None = None
    _timer: asyncio.TimerHandle | None = None
    _stopped_by: MeshError | None = None

    def start(self, report: Report) -> None:
        if self.deadline is not None:
            soon = self.deadline - EXPLANATION_LEAD
            self._timer = self.event_loop.loop.call_at(soon, self._near_deadline, self.deadline)
        self._task = self.event_loop.start(self.work(), report)

    def _near_deadline(self, deadline: float) -> None:
        self.explain()
        self._timer = self.event_loop.loop.call_at(deadline, self._time_out)

    def _time_out(self) -> None:
        self._stop(TransferTimeout(f"{self.what} was cancelled at its timeout{self.explain()}"))

    def finish(self, result: object, error: BaseException | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._task is not None and (error is None or self._task.cancelled()):
            error = self._stopped_by or error
        self._task = None
        self._complete(result, error)

    def cancel(self) -> bool:
        stop = functools.partial(self._stop, TransferCancelled(f"{self.what} was cancelled"))
        if not (role.may_wait or self.event_loop.is_current):
            self.event_loop.post(stop)
            return False  # This thread may not wait to learn whether the cancel was in time.
        try:
            return self.event_loop.run(stop)
        except MeshError:
            return False  # A shutdown is already ending the transfer.

    def _stop(self, error: MeshError) -> bool:
        if self.transfer is None or self._stopped_by or not self.on_cancel():
            return False
        self._stopped_by = error
        # After two turns of the loop the task has taken its first step, so its cleanup code runs.
        call_soon = self.event_loop.loop.call_soon
        call_soon(call_soon, self._cancel_task)
        if not self.uses_memory:
            self._complete(None, error)
        return True

    def _complete(self, result: object, error: BaseException | None) -> None:
        transfer, self.transfer = self.transfer, None
        if transfer is not None:
            failure = None if error is None else functools.partial(type(error), *error.args)
            transfer._finish(result, failure, type(error) is TransferCancelled)

    def _cancel_task(self) -> None:
        if self._task is not None:
            self._task.cancel()
