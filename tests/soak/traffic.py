"""One agent's reads and writes to one peer, each checked against a model."""

import collections
import threading
import time

import numpy as np

import meshrdma
from tests.soak import lent, payload, served
from tests.soak.messages import Sender
from tests.soak.notifications import Series
from tests.soak.payload import GAP, POISON, SOURCE, SPAN, Violation, expect
from tests.soak.unregistered import DroppedBuffers, GuardedBuffer
from tests.soak.waiting import FAULT_ERRORS, cancel_a_task
from tests.support.waiting import DEADLINE

_LONGEST_PAUSE = 0.15
_SHORT_DELAYS = [0, 1e-4, 1e-3]
_SHIFTS = [0, 2, 3, 4, 5, 6, 7, 9, 12]  # A cycle covers SPAN shifted right by one of these.


class Traffic(threading.Thread):
    def __init__(self, agent, writer, peer, seed, is_bursting, report):
        super().__init__(name=f"traffic to {peer}", daemon=True)
        self.peer = peer
        self.counts = collections.Counter()
        self.cycles = 0  # A cycle is a read, a write and a check of the slot, all successful.
        self.last_error = None
        # This counts how many more transfers each kind of fault is to hit.
        self.due = collections.Counter()
        self.dropped = DroppedBuffers()
        self.stopping = threading.Event()
        self._agent = agent
        self._is_bursting = is_bursting
        self._report = report
        self._rng = np.random.default_rng(seed)
        self._sender = Sender(agent, peer, self._rng)
        self._slot = payload.slot_offset(writer)
        self._whole = payload.filled(GAP + SPAN + GAP, POISON)
        self._buffer = self._whole[GAP:-GAP]
        self._local = agent.register_tensor(f"buffer for {peer}", self._buffer, "none")
        self._expected = payload.filled(SPAN, POISON)
        self._model = payload.filled(SPAN, 0)
        self._known = 0  # The model is right about this many of the slot's first bytes.
        self._remote = self._tensor = self._key = self._series = None

    def run(self):
        while not self.stopping.wait(self._rng.uniform(0, _LONGEST_PAUSE)):
            try:
                self._cycle()
                while self._is_bursting():
                    self._cycle()
            except (*FAULT_ERRORS, meshrdma.TransferCancelled) as error:
                self.counts[type(error).__name__] += 1
                self.last_error = repr(error)
                if isinstance(error, meshrdma.StaleRegion):
                    self._remote = None
            except Exception as error:  # noqa: BLE001 - whatever else happens is a finding
                self._report(f"{self.name}, last error {self.last_error}", error)
                return

    def _cycle(self):
        span = SPAN >> self._rng.choice(_SHIFTS)
        expect(self._whole[: GAP + span + GAP], POISON, "a buffer whose transfers were over")
        if self._remote is None and not self._resolve():
            return
        everything = np.array([[0, 0, span]])
        self._read(SOURCE, span, payload.random_pieces(self._rng, span), payload.tape(self._key))
        known, self._known = self._known, 0
        self._write(span, payload.random_pieces(self._rng, span) if known >= span else everything)
        self._known = max(known, span)
        self._read(self._slot, span, everything, self._model)
        self._series.send_with(self._read_strided)
        if self._should_inject("free"):
            self._tensor[SOURCE:][:span].read(self.dropped.make(span))
        if self._rng.random() < 0.3:
            has_held = lent.borrow(self._agent, self.peer, self._rng)
            self.counts["joins within a lease" if has_held else "joins beyond a lease"] += 1
        if self._rng.random() < 0.1:
            self._sender.send(
                self._rng.choice(_SHORT_DELAYS) if self._should_inject("deadline") else None
            )
        self.cycles += 1

    def submit_final_write(self, token):
        """Submit a write and wait for nothing. Returns False if it could not be submitted."""
        try:
            remote = self._agent.remote(self.peer, served.NAME)[self._slot :][:SPAN]
            remote.write(payload.tape(0), notify=token)
        except FAULT_ERRORS:
            return False
        return True

    def _should_inject(self, fault):
        if is_due := self.due[fault] > 0:
            self.due[fault] -= 1
            self.counts[f"injected: {fault}"] += 1
        return is_due

    def _resolve(self):
        """Get a handle and read the key. While the handle works, it must give that key's bytes."""
        # The tensor is resolved first, so that it is never newer than the handle.
        tensor = self._agent.remote(self.peer, served.NAME)
        remote = self._agent.get_handle(served.NAME, self.peer)
        keys = set()
        try:
            for _ in range(2):  # A single read could be torn by the owner's store.
                self._finish(
                    self._agent.read(self.peer, [(self._local, remote, 0, 0, payload.KEY_BYTES)])
                )
                keys.add(int.from_bytes(self._buffer[: payload.KEY_BYTES], "little"))
        finally:
            self._buffer[: payload.KEY_BYTES] = POISON
        key = keys.pop()
        if keys or not key:
            return False
        if key >= payload.KEYS:
            raise Violation(f"read {key:#x} where a key should be")
        self._remote, self._key, self._known = remote, key, 0
        self._tensor, self._series = tensor, Series()
        return True

    def _read(self, base, span, pieces, source):
        buffer, expected = self._buffer[:span], self._expected[:span]
        expected[:] = POISON
        for here, there, length in pieces.tolist():
            expected[here : here + length] = source[there : there + length]
        try:
            self._move("read", base, pieces)
            what = "the source" if base == SOURCE else "what was written"
            expect(buffer, expected, f"a read of {what} in {len(pieces)} pieces")
        finally:
            buffer[:] = POISON

    def _read_strided(self, notification):
        key = slice(self._rng.integers(9), self._rng.integers(9, 4000), self._rng.integers(1, 9))
        remote = self._tensor[SOURCE:][key]
        out = GuardedBuffer(remote.nbytes)
        transfer = remote.read(out.bytes, notify=notification)
        if remote.nbytes and self._should_inject("resize"):
            out.check_held()
        transfer.exception(DEADLINE)
        arrived = out.take()
        self._finish(transfer)
        expect(arrived, payload.tape(self._key)[key], f"a read of the source's {key}")

    def _write(self, span, pieces):
        data = payload.tape(self._rng.integers(payload.KEYS))
        self._buffer[:span] = data[:span]
        try:
            self._move("write", self._slot, pieces)
        finally:
            self._buffer[:span] = POISON
        for here, there, length in pieces.tolist():
            self._model[there : there + length] = data[here : here + length]

    def _move(self, op, base, pieces):
        """Move the pieces as one to three concurrent transfers, which have all ended on return."""
        parts = np.array_split(pieces, min(len(pieces), self._rng.integers(1, 4)))
        transfers, cancelled = [], None
        try:
            timeout = self._rng.choice(_SHORT_DELAYS) if self._should_inject("deadline") else None
            for part in parts:
                transfers.append(
                    self._submit(op, base, part, timeout if part is parts[-1] else None)
                )
            if timeout is not None:
                cancelled = transfers[-1]
            elif self._should_inject("cancel"):
                time.sleep(self._rng.choice(_SHORT_DELAYS))
                (cancelled := transfers[-1]).cancel()
            elif self._should_inject("cancel_task"):
                cancel_a_task(cancelled := transfers[-1], self._rng.choice(_SHORT_DELAYS))
        finally:
            if self._rng.random() < 0.2:  # This exercises the other way to wait.
                meshrdma.wait(transfers, timeout=DEADLINE)
            errors = [transfer.exception(DEADLINE) for transfer in transfers]
        for transfer, error in zip(transfers, errors, strict=True):
            if isinstance(error, meshrdma.TransferCancelled) and transfer is not cancelled:
                raise Violation(f"nobody cancelled the {op} that raised {error!r}")
        for transfer in transfers:
            self._finish(transfer)
        self.counts["bytes"] += int(pieces[:, 2].sum())

    def _submit(self, op, base, pieces, timeout):
        here, there, lengths = pieces.T
        if self._rng.random() < 0.5:
            return getattr(self._agent, f"{op}_many")(
                self._local,
                self._remote,
                local_offsets=here,
                remote_offsets=base + there,
                lengths=lengths,
                timeout=timeout,
            )
        batch = [(self._local, self._remote, base + b, a, n) for a, b, n in pieces.tolist()]
        return getattr(self._agent, op)(self.peer, batch, timeout=timeout)

    def _finish(self, transfer):
        transfer.wait(DEADLINE)
        self.counts["transfers"] += 1
