"""Keeps a forked child away from the descriptors that agents hold in Python.

csrc/base/fork.h does the same for the data plane's, and says why.
"""

import os
import weakref
from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar


class _HasDescriptor(Protocol):
    def fileno(self) -> int: ...


T = TypeVar("T", bound=_HasDescriptor)

# Plain sets of weak references: a child must be able to read them without any lock.
_holders: set[weakref.ref[_HasDescriptor]] = set()
_sources: set[weakref.WeakMethod[Callable[[], Iterable[int]]]] = set()


def shield(holder: T) -> T:
    """In a child, `holder`'s descriptor leads nowhere. It must report -1 once it is closed."""
    _holders.add(weakref.ref(holder, _holders.discard))
    return holder


def shield_all(method: Callable[[], Iterable[int]]) -> None:
    """The same for the descriptors that a bound method lists at the time of the fork."""
    _sources.add(weakref.WeakMethod(method, _sources.discard))


def _enter_child() -> None:
    descriptors = [holder.fileno() for ref in _holders.copy() if (holder := ref())]
    for source in _sources.copy():
        if method := source():
            descriptors += method()
    _holders.clear()
    _sources.clear()
    if descriptors := [fd for fd in descriptors if fd >= 0]:
        null = os.open(os.devnull, os.O_RDWR)
        for fd in descriptors:
            os.dup2(null, fd, inheritable=False)
        os.close(null)


os.register_at_fork(after_in_child=_enter_child)
