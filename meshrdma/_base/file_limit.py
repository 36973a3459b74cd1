"""Shares the process's limit on open files (`ulimit -n`) between its links and its program.

A link is set up only if that leaves the program a reserve. It takes descriptors that merely make it
faster only while many more peers would still fit.

The soft limit is raised only once the process has all but reached it. Child processes inherit it,
and `select` fails on descriptors above 1023, so a program that fits within it must see no change.

Any thread may call these functions. Agents that race may together overshoot by a link each.
"""

import contextlib
import logging
import os
import resource
import socket
import time
from collections.abc import Iterator

from meshrdma import _core
from meshrdma._errors import OutOfResources

_log = logging.getLogger("meshrdma")

_RESERVE = 64  # A limit below 1024 has a smaller reserve, in proportion.
_FEW_LINKS = 128  # The data plane may always take this many, so that a few peers are never slowed.
_MANY_PEERS = 200 * 4  # Beyond that, this many must stay free for the peers that may yet come.
# Before Linux 6.2, counting takes a step for each descriptor. With this much room it is skipped.
_AMPLE = 16_384
_WARNING_SECONDS = 60.0

_claims: dict[object, int] = {}  # what the set-ups that are under way may yet open
_next_warning = 0.0

os.register_at_fork(after_in_child=_claims.clear)  # Those set-ups do not go on in a child.


@contextlib.contextmanager
def claim(count: int) -> Iterator[None]:
    """Set descriptors aside for a block that opens them, or raise OutOfResources."""
    global _next_warning
    if not make_room(count):
        reason = shortage()
        if time.monotonic() > _next_warning:
            _next_warning = time.monotonic() + _WARNING_SECONDS
            _log.warning("links must wait for descriptors: %s", reason)
        raise OutOfResources(reason)
    with _setting_aside(count):
        yield


@contextlib.contextmanager
def claim_if_plentiful(count: int) -> Iterator[bool]:
    """Like `claim`, for descriptors that a link can do without. Yields whether it may have them."""
    is_few = _core.count_own_descriptors() + _claimed() + count <= _FEW_LINKS
    is_granted = _reach(count, leaving=0 if is_few else _MANY_PEERS)
    with _setting_aside(count if is_granted else 0):
        yield is_granted


def make_room(count: int) -> bool:
    """Return whether `count` more descriptors fit. This raises the soft limit if they need that."""
    return _reach(count, leaving=0)


def has_reserve() -> bool:
    """Return whether the program's reserve is whole, whatever the set-ups may yet open."""
    return make_room(-_claimed())


def shortage() -> str:
    """Describe the limit, in words that are also right in a peer's error."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return (
        f"process {os.getpid()} on {socket.gethostname()!r} is too near its limit of {limit} open "
        "files; raise `ulimit -n` for it"
    )


def _reach(count: int, leaving: int) -> bool:
    """Make `count` descriptors available, if the hard limit then has `leaving` more to spare."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = count + _claimed() + min(_RESERVE, hard // 16)
    if _core.count_own_descriptors() + needed + _AMPLE <= soft:
        return True
    needed += _core.count_open_descriptors()
    if needed + leaving > hard:
        return False
    if needed > soft:
        raised = min(2 * (needed + _AMPLE), hard)
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        except (OSError, ValueError) as error:  # A sandbox may forbid it.
            _log.debug("cannot raise the limit on open files: %s", error)
            return False
        _log.info("raised the soft limit on open files from %d to %d", soft, raised)
    return True


def _claimed() -> int:
    return sum(_claims.copy().values())


@contextlib.contextmanager
def _setting_aside(count: int) -> Iterator[None]:
    _claims[key := object()] = count
    try:
        yield
    finally:
        _claims.pop(key, None)
