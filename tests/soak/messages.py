"""Self-checking messages, to a receiver whose waits keep being cut short."""

import collections
import secrets
import struct
import threading

import numpy as np

import meshrdma
from tests.soak import payload
from tests.soak.payload import GAP, GUARD, KEYS, POISON, Violation, expect
from tests.soak.unregistered import check_guards
from tests.soak.waiting import FAULT_ERRORS, cancel_a_task
from tests.support.waiting import DEADLINE

_HEAD = struct.Struct("<QQQQ")  # the series, the number, the last number that succeeded, and a key
_SIZES = [_HEAD.size, 5000, 2**20 + 77]
_TIMEOUTS = [0, 1e-3, 0.01, 0.3, 0.3]


class Sender:
    def __init__(self, agent, peer, rng):
        self._agent, self._peer, self._rng = agent, peer, rng
        self._series = secrets.randbits(64)
        self._number = self._succeeded = 0
        self._buffer = payload.filled(max(_SIZES), POISON)

    def send(self, timeout):
        self._number += 1
        size, key = self._rng.choice(_SIZES), self._rng.integers(KEYS)
        message = self._buffer[:size]
        message[:] = payload.tape(key)[:size]
        _HEAD.pack_into(message, 0, self._series, self._number, self._succeeded, key)
        try:
            self._agent.send(self._peer, message, timeout=timeout).wait(DEADLINE)
        finally:
            message[:] = POISON
        self._succeeded = self._number


class Receiver(threading.Thread):
    def __init__(self, agent, peer, seed, report):
        super().__init__(name=f"messages from {peer}", daemon=True)
        self.counts = collections.Counter()
        self.stopping = threading.Event()
        self._agent, self._peer, self._report = agent, peer, report
        self._rng = np.random.default_rng(seed)
        self._whole = payload.filled(GAP + max(_SIZES) + GAP, GUARD)
        self._series, self._seen = None, []

    def run(self):
        buffer = self._whole[GAP:-GAP]
        while not self.stopping.is_set():
            try:
                self._check(buffer[: self._receive(buffer)])
            except meshrdma.TransferCancelled:
                self.counts["recvs cut short"] += 1
            except FAULT_ERRORS:
                self.stopping.wait(0.1)
            except Exception as error:  # noqa: BLE001 - whatever else happens is a finding
                self._report(self.name, error)
                return

    def _receive(self, buffer):
        seconds = self._rng.choice(_TIMEOUTS)
        if self._rng.random() < 0.8:
            return self._agent.recv(self._peer, buffer, timeout=seconds).wait(DEADLINE)
        cancel_a_task(transfer := self._agent.recv(self._peer, buffer), seconds)
        return transfer.wait()

    def _check(self, message):
        series, number, succeeded, key = _HEAD.unpack_from(message)
        expect(message[_HEAD.size :], payload.tape(key)[_HEAD.size : len(message)], "a message")
        check_guards(self._whole)
        # Earlier messages may have gone to an earlier run of this alias.
        if series != self._series:
            self._series, self._seen = series, [succeeded]
        if number <= self._seen[-1]:
            raise Violation(f"message {number} of {self._peer} came after {self._seen[-1]}")
        if succeeded not in self._seen:
            raise Violation(f"message {succeeded} of {self._peer} succeeded but never came")
        self._seen = [*self._seen[self._seen.index(succeeded) :], number]
        self.counts["messages"] += 1
