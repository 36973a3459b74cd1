"""Buffers that are not registered, between guards, and attempts to free them in mid-transfer."""

import collections
import sys
import weakref

import numpy as np

from tests.soak import payload
from tests.soak.payload import GAP, GUARD, POISON, Violation, expect

_WATCHED = 2


class Loose:
    """`bytes` is for a transfer. It belongs to torch if this process has imported that."""

    def __init__(self, size):
        if torch := sys.modules.get("torch"):
            self._whole = torch.full([GAP + size + GAP], GUARD, dtype=torch.uint8)
            self._shrink = lambda whole: whole.untyped_storage().resize_(0)
        else:
            self._whole = np.full(GAP + size + GAP, GUARD, np.uint8)
            self._shrink = lambda whole: whole.resize(0, refcheck=False)
        self.bytes = self._whole[GAP:-GAP]

    def check_held(self):
        """For one whose transfer nobody has seen to end."""
        try:
            self._shrink(self._whole)
        except (RuntimeError, ValueError):
            return
        raise Violation("a tensor was resized in mid-transfer")

    def take(self):
        """Once its transfer has ended: its bytes, with its guards checked, and it is freed."""
        whole = np.array(self._whole.clone() if hasattr(self._whole, "clone") else self._whole)
        self._shrink(self._whole)  # which raises if it is still held
        check_guards(whole)
        return whole[GAP:-GAP]


def check_guards(whole):
    expect(whole[:GAP], GUARD, "the bytes before a buffer")
    expect(whole[-GAP:], GUARD, "the bytes after a buffer")


class Dropped:
    """Buffers whose last reference the program drops. It poisons each as that is freed."""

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
