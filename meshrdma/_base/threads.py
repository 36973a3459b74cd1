"""What lets a signal handler or a finalizer call the agent, wherever its thread happens to be.

Such a call runs on top of whatever that thread was doing, so it must never wait for anything that
the thread itself holds up. Two rules see to that:

- A program's threads hold none of the agent's locks. They hand locked work to the event loop, and
  wait for it only in ways that are reentrant.
- The agent's own threads are marked. A call that finds itself on one does not wait.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator

from meshrdma._errors import MeshError


class _Role(threading.local):
    may_wait = True  # for the event loop
    is_own = False  # a shutdown waits for it


role = _Role()


def check_may_wait() -> None:
    if not role.may_wait:
        raise MeshError(
            "this call must wait for the agent, but a finalizer, signal handler or log handler "
            "has made it in the middle of the agent's own work"
        )


@contextlib.contextmanager
def own_work(*, may_wait: bool = False) -> Iterator[None]:
    """Marks the current thread as the agent's own. It also works as a decorator."""
    before = role.may_wait, role.is_own
    try:
        role.may_wait, role.is_own = may_wait, True
        yield
    finally:
        role.may_wait, role.is_own = before


class Wakeups:
    """A condition variable without a lock. Change the state first, and then call `wake`."""

    def __init__(self) -> None:
        self._waiters: set[queue.SimpleQueue[None]] = set()

    def wait_for(self, condition: Callable[[], object], timeout: float | None) -> bool:
        deadline = None if timeout is None else time.monotonic() + timeout
        waiter: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._waiters.add(waiter)
        try:
            while not condition():
                waiter.get(
                    timeout=None if deadline is None else max(deadline - time.monotonic(), 0)
                )
        except queue.Empty:
            return False
        finally:
            self._waiters.discard(waiter)
        return True

    def wake(self) -> None:
        for waiter in self._waiters.copy():
            waiter.put(None)
