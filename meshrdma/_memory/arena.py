"""The memory behind `agent.empty`: ranges of one anonymous file, which same-host peers map."""

import fcntl
import functools
import math
import mmap
import os
import struct
import sys
import weakref
from typing import Any

from meshrdma import _core
from meshrdma._base import fork_safety
from meshrdma._base.event_loop import EventLoop
from meshrdma._errors import RegistrationError

_HUGE_PAGE = 2 * 2**20
_RETRY_SECONDS = 1.0
_FLOCK = struct.Struct("hhqqi4x")


class Arena:
    """Allocates tensors in the file. Any thread may use it.

    The file is sparse and no offset is ever reused, so a mapping that a peer keeps for too long can
    never show that peer another tensor.

    A range's pages are freed once no process has its tensor. To know when that is, each range is
    mapped through its own open file description, which holds a lock on the range. The kernel keeps
    that lock until the last copy of the mapping has gone, here and in every forked child.
    """

    def __init__(self, event_loop: EventLoop) -> None:
        self._event_loop = event_loop
        self._pid = os.getpid()
        self._end = 0
        self._file: _File | None = _File()
        self._inherited: list[tuple[int, int]] = []  # ranges that only forked children still map

    def fileno(self) -> int:
        return -1 if self._file is None else self._file.fileno()

    def close(self) -> None:
        """Stop allocating. Existing tensors stay valid, and keep the file open."""
        self._file = None

    def empty(self, sizes: tuple[int, ...], dtype: Any) -> tuple[Any, int]:
        """Return a new tensor and its offset in the file, which is -1 if it is not in the file.

        The tensor is a torch tensor for a torch dtype, and otherwise a numpy array.
        """
        count = math.prod(sizes)
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(dtype, torch.dtype):
            if not count:
                return torch.empty(sizes, dtype=dtype, device="cpu"), -1
            block, offset = self._allocate(count * dtype.itemsize)
            return torch.frombuffer(block, dtype=dtype).view(sizes), offset

        import numpy

        dtype = numpy.dtype(dtype)
        if not count * dtype.itemsize or dtype.hasobject:
            return numpy.empty(sizes, dtype), -1
        block, offset = self._allocate(count * dtype.itemsize)
        return numpy.frombuffer(block, dtype).reshape(sizes), offset

    def _allocate(self, nbytes: int) -> tuple[Any, int]:
        # Pages are allocated only when touched, so this is the one chance to refuse a huge size.
        installed = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        if nbytes > installed:
            raise RegistrationError(f"cannot allocate {nbytes} bytes: this host has {installed}")
        try:
            return self._event_loop.run(lambda: self._map(nbytes))
        except OSError as error:
            raise RegistrationError(f"cannot allocate {nbytes} bytes: {error}") from error

    def _map(self, nbytes: int) -> tuple[Any, int]:
        assert self._file is not None  # The arena is closed only after the event loop has stopped.
        alignment = _HUGE_PAGE if nbytes >= _HUGE_PAGE else mmap.PAGESIZE
        offset = -(-self._end // alignment) * alignment
        length = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        os.ftruncate(self.fileno(), offset + length)
        self._end = offset + length
        with open(f"/proc/self/fd/{self.fileno()}", "r+b", buffering=0) as own:
            fcntl.fcntl(own, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, 0, offset, length, 0))
            on_unmapped = functools.partial(self._on_unmapped, self._file, offset, length)
            return _core.ArenaBuffer(own.fileno(), offset, nbytes, on_unmapped), offset

    def _on_unmapped(self, file: "_File", offset: int, length: int) -> None:
        if self._pid == os.getpid() and not file.free(offset, length):
            self._event_loop.post(self._free_later, offset, length)

    def _free_later(self, offset: int, length: int) -> None:
        if not self._inherited:
            self._event_loop.loop.call_later(_RETRY_SECONDS, self._retry)
        self._inherited.append((offset, length))

    def _retry(self) -> None:
        assert self._file is not None
        self._inherited = [each for each in self._inherited if not self._file.free(*each)]
        if self._inherited:
            self._event_loop.loop.call_later(_RETRY_SECONDS, self._retry)


class _File:
    """The anonymous file, which stays open for as long as the arena or a mapping refers to it."""

    def __init__(self) -> None:
        self._fd = _core.create_memfd("meshrdma-arena")
        weakref.finalize(self, os.close, self._fd).atexit = False
        fork_safety.shield(self)

    def fileno(self) -> int:
        return self._fd

    def free(self, offset: int, length: int) -> bool:
        """Free the pages of a range. Return False, and free nothing, if a child still maps it."""
        lock = fcntl.fcntl(
            self._fd, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, offset, length, 0)
        )
        if is_free := _FLOCK.unpack(lock)[0] == fcntl.F_UNLCK:
            _core.punch_hole(self._fd, offset, length)
        return bool(is_free)
