"""The rules that let a signal handler or a finalizer call the agent from any thread.

Such a call interrupts whatever its thread was doing, so it must never wait for anything that the
same thread is blocking. Two rules ensure that. First, a program's threads hold none of the agent's
locks: they hand such work to the event loop, and wait for it only in reentrant ways. Second, the
agent's own threads are flagged in `role`, and a call that finds itself on one does not wait.
"""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator

from meshrdma import _core
from meshrdma._base.shortage import shortage_behind
from meshrdma._errors import MeshError, OutOfResources

_log = logging.getLogger("meshrdma")

_THREAD_BYTES = 16 * 2**20  # the usual stack, and as much to spare
_PAUSE_AFTER_SHORTAGE = 0.2
_PAUSE_AFTER_BUG = 1.0


class _Role(threading.local):
    """What the current thread is, and so what it is allowed to do."""

    may_wait = True  # The thread may block until the event loop has done something.
    is_own = False  # The thread is doing the agent's own work, which a shutdown waits for.


role = _Role()


def check_may_wait() -> None:
    if not role.may_wait:
        raise MeshError(
            "this call must wait for the agent, but a finalizer, signal handler or log handler "
            "has made it in the middle of the agent's own work"
        )


@contextlib.contextmanager
def own_work(*, may_wait: bool = False) -> Iterator[None]:
    """Flag the current thread as doing the agent's own work. This also works as a decorator."""
    before = role.may_wait, role.is_own
    try:
        role.may_wait, role.is_own = may_wait, True
        yield
    finally:
        role.may_wait, role.is_own = before


def start_thread(name: str, target: Callable[..., object], *arguments: object) -> threading.Thread:
    """Start one of the agent's threads, or raise OutOfResources.

    It is a daemon, so it never keeps the process alive.
    """
    try:
        # `Thread.start` waits for ever if the new thread finds no memory for its first frame.
        if not _core.can_map(_THREAD_BYTES):
            raise MemoryError("out of memory")
        thread = threading.Thread(target=target, args=arguments, name=name, daemon=True)
        thread.start()
    except (RuntimeError, MemoryError) as error:
        raise OutOfResources(
            f"cannot start the thread {name}: {error}; "
            "check `ulimit -u`, `ulimit -v` and the cgroup's pids.max"
        ) from None
    return thread


def keep_running(work: Callable[..., object], *arguments: object) -> None:
    """Call `work` until it returns. A thread that the agent cannot do without runs in this."""
    while True:
        try:
            work(*arguments)
            return
        except Exception as error:  # noqa: BLE001 - there is no caller to raise it to
            pause = _PAUSE_AFTER_SHORTAGE
            with contextlib.suppress(MemoryError):  # Even the report needs memory.
                name = threading.current_thread().name
                if (shortage := shortage_behind(error)) is not None:
                    _log.warning("%s will try again: %s", name, shortage)
                else:
                    _log.exception("%s failed, and will try again", name)
                    pause = _PAUSE_AFTER_BUG
        time.sleep(pause)


class Wakeups:
    """A condition variable without a lock. Change the state first, and then call `wake`."""

    def __init__(self) -> None:
        self._waiters: set[queue.SimpleQueue[None]] = set()

    def wait_for(self, condition: Callable[[], object], timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        waiter: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._waiters.add(waiter)
        try:
            while not condition():
                waiter.get(timeout=max(deadline - time.monotonic(), 0))
        except queue.Empty:
            return False
        finally:
            self._waiters.discard(waiter)
        return True

    def wake(self) -> None:
        for waiter in self._waiters.copy():
            waiter.put(None)
