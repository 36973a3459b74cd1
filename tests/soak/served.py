"""The memory that an agent serves, and the memory that it has stopped serving."""

import collections
import contextlib
import time

import numpy as np

import meshrdma
from tests.soak import payload
from tests.soak.payload import GAP, GUARD, POISON, SOURCE, SPAN, Violation, expect
from tests.support.waiting import DEADLINE

NAME = "served"
WATCHED = 2


class ServedRegion:
    def __init__(self, agent, writers):
        self._agent = agent
        self._writers = writers
        self._retired = collections.deque(maxlen=WATCHED)
        self._whole = self._bytes = self._key = None

    def register(self, key, shared):
        size = payload.slot_offset(self._writers)
        if shared:
            self._whole = self._bytes = self._agent.empty(NAME, size, np.uint8)
            self._lay_out(key)
        else:
            self._whole = payload.filled(GAP + size + GAP, GUARD)
            self._bytes = self._whole[GAP:-GAP]
            self._lay_out(key)
            self._agent.register_tensor(NAME, self._bytes)

    def unregister(self):
        until_peers_are_quiesced(self._agent.unregister_memory_region, NAME)
        self.retire()

    def retire(self):
        """Poison the memory, which no peer may touch from now on."""
        self.audit()
        self._whole[:] = POISON
        self._retired.append(self._whole)
        self._whole = self._bytes = None

    def slot(self, writer):
        return self._bytes[payload.slot_offset(writer) :][:SPAN]

    def audit(self):
        for memory in self._retired:
            expect(memory, POISON, "memory that was unregistered")
        if self._bytes is None:
            return
        expect(self._bytes[SOURCE:][:SPAN], payload.tape(self._key), "the source")
        for index in range(-1, self._writers + 1):
            expect(self._bytes[: payload.slot_offset(index)][-GAP:], GUARD, f"guard {index}")
        if self._whole is not self._bytes:
            expect(self._whole[:GAP], GUARD, "the bytes before the region")
            expect(self._whole[-GAP:], GUARD, "the bytes after the region")
        for writer in range(self._writers):
            if self.slot(writer).max() > GUARD:
                raise Violation(f"agent {writer} sent bytes of a buffer after its write was over")

    def _lay_out(self, key):
        """Write the key last, as `agent.empty` memory is served at once and reads as key 0."""
        self._key = key
        self._bytes[payload.KEY_BYTES :] = GUARD
        self._bytes[SOURCE:][:SPAN] = payload.tape(key)
        self._bytes[: payload.KEY_BYTES].view(np.int64)[0] = key


def until_peers_are_quiesced(call, *args):
    """Repeat a call that may raise for as long as a peer is frozen in mid-copy."""
    deadline = time.monotonic() + DEADLINE
    while time.monotonic() < deadline:
        with contextlib.suppress(meshrdma.PeerUnavailable):
            return call(*args)
    return call(*args)
