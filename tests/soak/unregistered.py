"""Makes unregistered buffers between guard bytes, and tries to free them in mid-transfer."""

import collections
import sys
import weakref

import numpy as np

from tests.soak import payload
from tests.soak.payload import GAP, GUARD, POISON, Violation, expect

_WATCHED = 2


class GuardedBuffer:
    """A buffer whose `bytes` a transfer uses. It is a torch tensor if torch has been imported."""

    def __init__(self, size):
        if torch := sys.modules.get("torch"):
            self._whole = torch.full([GAP + size + GAP], GUARD, dtype=torch.uint8)
            self._shrink = lambda whole: whole.untyped_storage().resize_(0)
        else:
            self._whole = np.full(GAP + size + GAP, GUARD, np.uint8)
            self._shrink = lambda whole: whole.resize(0, refcheck=False)
        self.bytes = self._whole[GAP:-GAP]

    def check_held(self):
        """Check that it cannot be resized. Nobody may yet have seen its transfer end."""
        try:
            self._shrink(self._whole)
        except (RuntimeError, ValueError):
            return
        raise Violation("a tensor was resized in mid-transfer")

    def take(self):
        """Check the guards, free the buffer and return its bytes. Its transfer must have ended."""
        whole = np.array(self._whole.clone() if hasattr(self._whole, "clone") else self._whole)
        self._shrink(self._whole)  # This raises if the buffer is still held.
        check_guards(whole)
        return whole[GAP:-GAP]


def check_guards(whole):
    expect(whole[:GAP], GUARD, "the bytes before a buffer")
    expect(whole[-GAP:], GUARD, "the bytes after a buffer")


class DroppedBuffers:
    """Buffers whose last reference the program drops. Each is poisoned as it is freed."""

    def __init__(self):
        self._freed = collections.deque(maxlen=_WATCHED)

    def make(self, size):
        whole = payload.filled(GAP + size + GAP, GUARD)
        buffer = whole[GAP:-GAP]
        weakref.finalize(buffer, self._poison, whole)
        return buffer

    def audit(self):
        for whole in self._freed.copy():
            check_guards(whole)
            expect(whole[GAP:-GAP], POISON, "a buffer that had been freed")

    def _poison(self, whole):
        whole[GAP:-GAP] = POISON
        self._freed.append(whole)
