"""Keeps a forked child from using the file descriptors that agents hold in Python.

csrc/base/fork.h does the same for the data plane's descriptors, and says why.
"""

import os
import weakref
from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar


class _HasDescriptor(Protocol):
    def fileno(self) -> int: ...


T = TypeVar("T", bound=_HasDescriptor)

# These are plain sets of weak references, since a child must read them without taking a lock.
_files: set[weakref.ref[_HasDescriptor]] = set()
_listers: set[weakref.WeakMethod[Callable[[], Iterable[int]]]] = set()


def shield(file: T) -> T:
    """Make the descriptor of `file` refer to /dev/null in a forked child.

    `file.fileno()` must return -1 once the file is closed.
    """
    _files.add(weakref.ref(file, _files.discard))
    return file


def shield_all(method: Callable[[], Iterable[int]]) -> None:
    """Like `shield`, for the descriptors that a bound method lists at the time of the fork."""
    _listers.add(weakref.WeakMethod(method, _listers.discard))


def _after_fork_in_child() -> None:
    descriptors = [file.fileno() for ref in _files.copy() if (file := ref())]
    for lister in _listers.copy():
        if method := lister():
            descriptors += method()
    _files.clear()
    _listers.clear()
    if descriptors := [fd for fd in descriptors if fd >= 0]:
        null = os.open(os.devnull, os.O_RDWR)
        for fd in descriptors:
            os.dup2(null, fd, inheritable=False)
        os.close(null)


os.register_at_fork(after_in_child=_after_fork_in_child)
