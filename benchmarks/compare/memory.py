"""Buffers, the random bytes that go in them, and the check that those arrived."""

import functools
import mmap

import numpy as np
from numpy.typing import NDArray

from .cases import MIB, Case

Bytes = NDArray[np.uint8]

_HUGE_PAGE = 2 * MIB
_PIECES_AT_ONCE = 4096


def allocate(size: int, *, huge_pages: bool) -> Bytes:
    """Ordinary private memory, with the page size chosen here and not by numpy's heuristics."""
    mapping = mmap.mmap(-1, size + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    mapping.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    whole = np.frombuffer(mapping, dtype=np.uint8)
    start = -whole.ctypes.data % _HUGE_PAGE
    return whole[start : start + size]


def fill(buffer: Bytes, case: Case) -> None:
    buffer[: case.span] = _pattern(case.span)


def clear(buffer: Bytes, case: Case) -> None:
    buffer[: case.span] = 0


def arrived(destination: Bytes, case: Case) -> bool:
    """Whether every piece is in its place, and the gaps between pieces are untouched."""
    received, sent = (
        side[: case.span].view(np.uint64).reshape(-1, case.size // 8)
        for side in (destination, _pattern(case.span))
    )
    if case.pieces == 1:
        return np.array_equal(received, sent)
    local, remote = (offsets // case.size for offsets in case.offsets())
    to, origin = (local, remote) if case.direction == "read" else (remote, local)
    for start in range(0, case.pieces, _PIECES_AT_ONCE):
        some = slice(start, start + _PIECES_AT_ONCE)
        if not np.array_equal(received[to[some]], sent[origin[some]]):
            return False
    return np.count_nonzero(received.any(axis=1)) == case.pieces


@functools.lru_cache(maxsize=1)
def _pattern(size: int) -> Bytes:
    """The bytes are seeded, so that the receiving process knows what to expect."""
    return np.random.PCG64(size).random_raw(size // 8).view(np.uint8)
