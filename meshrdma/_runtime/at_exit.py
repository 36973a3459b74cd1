"""Shuts down the agents that are still running when their process ends."""

import atexit
import contextlib
import functools
import os
import sys
import threading
from typing import Protocol

from meshrdma._errors import MeshError


class Agent(Protocol):
    def flush(self) -> None: ...
    def close(self) -> None: ...


# This set also keeps an agent serving after its program has dropped the last reference to it.
running: set[Agent] = set()


def add(agent: Agent) -> None:
    running.add(agent)
    _hook_exit_of_forked_child(os.getpid())


@atexit.register
def _shut_down_all() -> None:
    """Run before the interpreter frees memory that peers could still be reading."""
    shut_down(running.copy())


def has_crashed() -> bool:
    """Return whether the program is ending because of an exception or Ctrl-C."""
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")


def shut_down(agents: set[Agent]) -> None:
    with contextlib.ExitStack() as closing:
        for agent in agents:
            closing.callback(_close, agent)
        # Every agent flushes before any closes, since they may be sending to each other.
        for agent in set() if has_crashed() else agents:
            agent.flush()


def _close(agent: Agent) -> None:
    try:
        agent.close()
    except MeshError as error:
        print("meshrdma: at exit:", error, *getattr(error, "__notes__", ()), file=sys.stderr)


@functools.cache
def _hook_exit_of_forked_child(pid: int) -> None:
    """Arrange a shutdown in a process that multiprocessing has forked.

    Such a process skips `atexit`, but it does wait for its threads, so a thread does the work.
    """

    def begin() -> None:
        if pid == os.getpid():
            threading.Thread(
                target=_shut_down_after_other_threads, name="mesh-exit", daemon=False
            ).start()

    library = sys.modules.get("multiprocessing")
    if library and library.parent_process() and library.get_start_method() != "spawn":
        try:
            threading._register_atexit(begin)  # type: ignore[attr-defined]
        except RuntimeError:  # The main thread has ended already.
            begin()


def _shut_down_after_other_threads() -> None:
    me = threading.current_thread()
    while others := [
        it for it in threading.enumerate() if it is not me and not it.daemon and it.is_alive()
    ]:
        others[0].join()
    _shut_down_all()
