"""Slabs, which are the blocks of host memory that hold copies of weights."""

import mmap
import weakref
from pathlib import Path

import numpy
import psutil
from numpy.typing import NDArray

from meshrdma import _core

Bytes = NDArray[numpy.uint8]

ALIGNMENT = 16
_STEP = 256 * 2**20
_RESERVE = 64 * 2**20  # This much is left for the rest of the process.
_CGROUPS = Path("/sys/fs/cgroup")


class Slab:
    """Anonymous memory that is used again and again, since fresh pages cost more than a copy.

    Every user holds the array from `lend`, or a view of it: a registration, a reader in this
    process, a tensor that was handed out. So the slab is free exactly when that array has died.
    """

    def __init__(self, nbytes: int, remedy: str) -> None:
        """Raises MemoryError, with the remedy, rather than have the kernel kill the process."""
        self.nbytes = nbytes
        check_room(nbytes, remedy)
        self._mapping = mmap.mmap(-1, max(nbytes, 1), mmap.MAP_PRIVATE)
        self.address = _core.buffer_address(self._mapping)
        if Path("/sys/kernel/mm/transparent_hugepage").exists():
            self._mapping.madvise(mmap.MADV_HUGEPAGE)
        self._lent: weakref.ref[Bytes] | None = None
        # Other ranks on this host may be doing the same, so it claims its pages in steps.
        for start in range(0, nbytes, _STEP) if nbytes > _STEP else ():
            check_room(nbytes - start, remedy)
            numpy.frombuffer(self._mapping, numpy.uint8)[start : start + _STEP : mmap.PAGESIZE] = 0

    def is_free_for(self, nbytes: int) -> bool:
        is_free = self._lent is None or self._lent() is None
        return is_free and nbytes <= self.nbytes <= 2 * nbytes

    def lend(self) -> Bytes:
        array = numpy.frombuffer(self._mapping, numpy.uint8)
        self._lent = weakref.ref(array)
        return array


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def check_room(nbytes: int, remedy: str) -> None:
    if nbytes > _RESERVE // 4 and nbytes > (room := available_bytes() - _RESERVE):
        raise MemoryError(
            f"a copy of the weights needs {nbytes / 2**20:,.0f} MiB of host memory, but only "
            f"{max(room, 0) / 2**20:,.0f} MiB are available; {remedy}"
        )


def available_bytes() -> int:
    """Return what the host, and every control group above this process, has left."""
    rooms: list[float] = [psutil.virtual_memory().available]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, files = _CGROUPS, ("memory.max", "memory.current", "inactive_file")
        elif "memory" in controllers.split(","):
            root = _CGROUPS / "memory"
            files = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
        else:
            continue
        # In a container the path may be the host's, of which only the root is mounted.
        folders = (root / each.relative_to("/") for each in (Path(path), *Path(path).parents))
        rooms += [_room_in(folder, *files) for folder in folders if (folder / files[0]).exists()]
    return int(min(rooms))


def _room_in(folder: Path, limit: str, usage: str, reclaimable: str) -> float:
    if (most := (folder / limit).read_text().strip()) == "max":
        return float("inf")
    stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    return int(most) - int((folder / usage).read_text()) + int(stats.get(reclaimable, 0))
