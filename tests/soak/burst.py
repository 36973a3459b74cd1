"""Makes a victim's traffic, which is otherwise light, run at full speed around each fault.

So faults meet transfers in flight, and a small machine still has time for many faults.
"""

import time

import numpy as np


class Burst:
    """The end of each agent's current burst, in a file that every process maps."""

    def __init__(self, path, size):
        self._until = np.memmap(path, np.float64, "r+", shape=size)

    def begin(self, index, seconds):
        self._until[index] = time.monotonic() + seconds

    def is_on(self, *indices):
        return any(time.monotonic() < self._until[index] for index in indices)
