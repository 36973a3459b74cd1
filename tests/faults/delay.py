"""Simulates a slow cable between two tap devices, for kernels that lack netem."""

import collections
import contextlib
import fcntl
import os
import select
import struct
import threading
import time

_TUNSETIFF = 0x400454CA
_IFF_TAP_NO_PI = 0x1002


def connect_taps(one_end, other_end, delay):
    """Makes both devices, and carries their frames for as long as this process lives."""
    ends = [os.open("/dev/net/tun", os.O_RDWR) for _ in range(2)]
    for fd, name in zip(ends, (one_end, other_end), strict=True):
        fcntl.ioctl(fd, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TAP_NO_PI))
    for source, sink in (ends, ends[::-1]):
        threading.Thread(target=_carry, args=(source, sink, delay), daemon=True).start()


def _carry(source, sink, delay):
    frames = collections.deque()
    while True:
        pause = max(frames[0][0] - time.monotonic(), 0) if frames else None
        if select.select([source], [], [], pause)[0]:
            frames.append((time.monotonic() + delay, os.read(source, 2**16)))
        while frames and frames[0][0] <= time.monotonic():
            with contextlib.suppress(OSError):  # That end is not up yet.
                os.write(sink, frames.popleft()[1])
