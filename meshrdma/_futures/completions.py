"""The ways to learn that a transfer has ended, besides blocking on it: callbacks, `await`, `wait`.

A result is "seen" once a call such as `Transfer.done` has reported it. Until then, cancelling a
receive puts its message back in the queue.
"""

import asyncio
import contextlib
import logging
import queue
import time
from collections.abc import Callable, Coroutine, Generator, Iterable
from typing import Any, Literal

from ctrlplane._schema.arguments import FOREVER, check_callable, check_seconds
from meshrdma._base.threads import check_may_wait
from meshrdma._core import Transfer
from meshrdma._futures.callbacks import Callbacks, run_callback

_log = logging.getLogger("meshrdma")


class Completions:
    """Implements the methods of `Transfer` that the C type forwards to Python, for one agent.

    The listeners that `Transfer._listen` adds run on that agent's event loop.
    """

    def __init__(self, callbacks: Callbacks) -> None:
        self._callbacks = callbacks
        self._steps: dict[asyncio.Task[Any], Coroutine[Any, Any, Any]] = {}

    def add_callback(self, transfer: Transfer, callback: Callable[[Transfer], object]) -> None:
        def schedule(done: Transfer) -> None:
            done.done()  # The result now counts as seen, so its message is never put back.
            self._callbacks.schedule(callback, done)

        check_callable("callback", callback)
        if not transfer.done():
            self._callbacks.start()
            if transfer._listen(schedule):
                return
            transfer.done()
        run_callback(callback, transfer)

    def check_may_wait(self) -> None:
        """Called before a thread blocks on a transfer that only the event loop can complete."""
        check_may_wait()

    def iterate(self, transfer: Transfer) -> Generator[Any, None, Any]:
        """Implement `await transfer`."""
        return _outcome(transfer).__await__()

    def step(self, transfer: Transfer, error: BaseException | None = None) -> Any:
        """Implement `send` and `throw`, for a task whose coroutine is the transfer itself.

        If a transfer were only an awaitable, it would never learn that its task was cancelled
        before the task's first step.
        """
        if (task := asyncio.current_task()) is None:
            raise RuntimeError("a transfer can be run only by an asyncio task")
        if (steps := self._steps.get(task)) is None:
            steps = self._steps[task] = _outcome(transfer, error)
            task.add_done_callback(self._steps.pop)
        elif error is not None:
            return steps.throw(error)
        return steps.send(None)


async def _outcome(transfer: Transfer, early_error: BaseException | None = None) -> Any:
    try:
        if early_error is not None:
            raise early_error
        if not transfer.done():
            await _until_done(transfer)
    except asyncio.CancelledError:
        with contextlib.suppress(asyncio.CancelledError):  # A second cancellation changes nothing.
            await cancel_all([transfer])
        if not (transfer._is_receive and transfer.done() and not transfer.exception()):
            raise
        # It is too late to put the message back, so the task gets it before it is cancelled.
        asyncio.get_running_loop().call_soon(_cancel_again, asyncio.current_task())
    return transfer.wait()


async def cancel_all(transfers: list[Transfer]) -> None:
    """Cancel the transfers, and wait until none of them uses its memory.

    The wait goes on however often the calling task is cancelled.
    """
    for transfer in transfers:
        transfer.cancel()
    is_cancelled = False
    for transfer in transfers:
        while transfer._uses_memory:
            try:
                await _until_done(transfer)
            except asyncio.CancelledError:
                is_cancelled = True
        transfer.cancel()  # A message that arrived despite the first cancel may still be put back.
        transfer.done()  # This releases the transfer's tensors.
    if is_cancelled:
        raise asyncio.CancelledError


async def _until_done(transfer: Transfer) -> None:
    """Wait until the transfer is done, without making its result count as seen."""
    loop, finished = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: Transfer) -> None:
        try:
            loop.call_soon_threadsafe(finished.set)
        except RuntimeError:
            _log.debug("a transfer ended after the event loop that awaited it was closed")

    if transfer._listen(wake):
        try:
            await finished.wait()
        finally:
            transfer._unlisten(wake)


def _cancel_again(task: asyncio.Task[Any] | None) -> None:
    """Cancel the task again, unless a timeout cancelled it and it has left that block since."""
    if task is not None and not task.done() and task.cancelling():
        task.uncancel()
        task.cancel()


def wait(
    transfers: Iterable[Transfer],
    timeout: float | None = None,
    return_when: Literal["all", "first"] = "all",
) -> tuple[set[Transfer], set[Transfer]]:
    """Wait until all the transfers are done, or until the first is, or for `timeout` seconds.

    It returns the sets `(done, pending)`. It raises for neither a timeout nor a failed transfer.
    The transfers may belong to different agents.

    Example:
        >>> reads = [row.read() for row in agent.remote("prefill", "kv")]
        >>> done, pending = meshrdma.wait(reads)
        >>> len(done), len(pending)
        (3, 0)
    """
    if return_when not in ("all", "first"):
        raise ValueError(f'return_when must be "all" or "first", not {return_when!r}')
    timeout = check_seconds("timeout", timeout, if_none=FOREVER)
    everything = set(transfers)
    for transfer in everything:
        if not isinstance(transfer, Transfer):
            raise TypeError(f"wait() takes transfers, not {type(transfer).__name__}")
    done = {transfer for transfer in everything if transfer.done()}
    wanted = len(everything) if return_when == "all" else min(len(everything), 1)
    if len(done) < wanted and timeout != 0:
        _await_some(everything - done, wanted - len(done), timeout)
        done = {transfer for transfer in everything if transfer.done()}
    return done, everything - done


def _await_some(pending: set[Transfer], count: int, timeout: float) -> None:
    check_may_wait()
    deadline = time.monotonic() + timeout
    finished: queue.SimpleQueue[Transfer] = queue.SimpleQueue()
    listener = finished.put
    try:
        for transfer in pending:
            if not transfer._listen(listener):
                finished.put(transfer)
        for _ in range(count):
            finished.get(timeout=max(deadline - time.monotonic(), 0))
    except queue.Empty:
        return  # The caller reports the remaining transfers as pending.
    finally:
        for transfer in pending:
            transfer._unlisten(listener)
