"""Transfers whose work is a coroutine on the agent's event loop."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import Any

from meshrdma._base.event_loop import EventLoop, Report
from meshrdma._base.threads import role
from meshrdma._core import Engine, Hold, Transfer
from meshrdma._errors import MeshError, TransferCancelled, TransferTimeout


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
) -> Transfer:
    """A cancel or the deadline calls `on_cancel` on the loop. If that says that it is in time, the
    work's task is cancelled.

    Args:
        what: Names the transfer in errors.
        uses_memory: The work touches its caller's tensors, so the transfer ends only with it.
        undo: Its result is a message, which a late cancel must put back. These are the call that
            prepares for that, and the buffer's hold, kept until the result has been seen.
        recipient: It is a delivery to that peer, which a shutdown finishes or reports.
    """
    state = _Promise(event_loop, work, on_cancel, what, deadline, uses_memory)
    transfer = state.transfer = engine.new_future(state.cancel, uses_memory, recipient, *undo)
    event_loop.hand_over(state.start, state.finish)
    return transfer


class _Promise:
    """For the event loop's thread, but for `cancel`."""

    transfer: Transfer | None  # until it is done, so that no cycle keeps its result

    def __init__(
        self,
        event_loop: EventLoop,
        work: Callable[[], Coroutine[Any, Any, object]],
        on_cancel: Callable[[], bool],
        what: str,
        deadline: float | None,
        uses_memory: bool,
    ) -> None:
        self._event_loop, self._work, self._on_cancel = event_loop, work, on_cancel
        self._what, self._deadline, self._uses_memory = what, deadline, uses_memory
        self._task: asyncio.Task[object] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._stopped_by: MeshError | None = None

    def start(self, report: Report) -> None:
        if self._deadline is not None:
            error = TransferTimeout(f"{self._what} was cancelled at its timeout")
            self._timer = self._event_loop.loop.call_at(self._deadline, self._stop, error)
        self._task = self._event_loop.start(self._work(), report)

    def finish(self, result: object, error: BaseException | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._task is not None and (error is None or self._task.cancelled()):
            error = self._stopped_by or error
        self._task = None
        self._settle(result, error)

    def cancel(self) -> bool:
        stop = functools.partial(self._stop, TransferCancelled(f"{self._what} was cancelled"))
        if not (role.may_wait or self._event_loop.is_current):
            self._event_loop.post(stop)
            return False  # for all that this thread can know
        try:
            return self._event_loop.run(stop)
        except MeshError:
            return False  # a shutdown is ending it

    def _stop(self, error: MeshError) -> bool:
        if self.transfer is None or self._stopped_by or not self._on_cancel():
            return False
        self._stopped_by = error
        # Two turns later it has taken its first step, so that it cleans up after itself.
        call_soon = self._event_loop.loop.call_soon
        call_soon(call_soon, self._cancel_task)
        if not self._uses_memory:
            self._settle(None, error)
        return True

    def _settle(self, result: object, error: BaseException | None) -> None:
        transfer, self.transfer = self.transfer, None
        if transfer is not None:
            failure = None if error is None else functools.partial(type(error), *error.args)
            transfer._finish(result, failure)

    def _cancel_task(self) -> None:
        if self._task is not None:
            self._task.cancel()
