"""Measures how far this process's resident memory rises."""

import ctypes
from pathlib import Path


def reset() -> int:
    """Forget the peak so far. Returns the level to hand to `extra`."""
    # Free memory that is still resident could be reused unseen. musl keeps none, and has no call.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return _status("VmRSS")


def extra(level: int) -> int:
    return max(_status("VmHWM") - level, 0)


def _status(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])
