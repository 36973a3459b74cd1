"""Buffers, the random bytes that go in them, and the check that those arrived."""

import mmap
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from .cases import MIB, Case

Bytes = NDArray[np.uint8]
Words = NDArray[np.uint64]

_HUGE_PAGE = 2 * MIB
_WORDS_AT_ONCE = 1 << 15
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def allocate(size: int, *, huge_pages: bool) -> Bytes:
    """Ordinary private memory, with the page size chosen here and not by numpy's heuristics."""
    mapping = mmap.mmap(-1, size + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    mapping.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    whole = np.frombuffer(mapping, dtype=np.uint8)
    start = -whole.ctypes.data % _HUGE_PAGE
    return whole[start : start + size]


def fill(buffer: Bytes, case: Case) -> None:
    for words, pattern in _with_pattern(buffer, case):
        words[:] = pattern


def clear(buffer: Bytes, case: Case) -> None:
    buffer[: case.span] = 0


def arrived(destination: Bytes, case: Case) -> bool:
    """Whether every piece is in its place, and the gaps between pieces are untouched."""
    if case.pieces == 1:
        return all(np.array_equal(*both) for both in _with_pattern(destination, case))
    width = case.size // 8
    received = destination[: case.span].view(np.uint64).reshape(-1, width)
    local, remote = (offsets // case.size for offsets in case.offsets())
    to, origin = (local, remote) if case.direction == "read" else (remote, local)
    at_once = max(1, _WORDS_AT_ONCE // width)
    for start in range(0, case.pieces, at_once):
        some = slice(start, start + at_once)
        sent = _pattern(origin[some, np.newaxis] * width + np.arange(width), case)
        if not np.array_equal(received[to[some]], sent):
            return False
    return np.count_nonzero(received.any(axis=1)) == case.pieces


def _with_pattern(buffer: Bytes, case: Case) -> Iterator[tuple[Words, Words]]:
    """Yield each part of the buffer, and what the source holds there."""
    words = buffer[: case.span].view(np.uint64)
    for start in range(0, len(words), _WORDS_AT_ONCE):
        part = words[start : start + _WORDS_AT_ONCE]
        yield part, _pattern(np.arange(start, start + len(part)), case)


def _pattern(positions: NDArray[np.int64], case: Case) -> Words:
    """Return the source's words at these positions. They all differ, and none is zero.

    Each is a hash of its position, so that no process keeps a second copy of its gigabytes.
    """
    words = (positions + case.span).view(np.uint64) * _ODD_MULTIPLIER
    return words ^ (words >> np.uint64(32))
