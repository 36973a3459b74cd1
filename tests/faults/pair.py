"""An agent with a buffer, and the region of a peer that it reads and writes."""

import contextlib
import time

import numpy as np
import pytest

import meshrdma
from tests.support.waiting import DEADLINE, IN_LAB, eventually

SIZE = 2**19 if IN_LAB else 2**23
TIMEOUT = 3.0 if IN_LAB else 1.0  # for agents that are to give up on a silent peer
# This allows for a busy machine, and is far below the default `timeout`.
PROMPTLY = 10.0 if IN_LAB else 3.0

only_local = pytest.mark.parametrize("transport", ["local"])
only_tcp = pytest.mark.parametrize("transport", ["tcp"])
# This is for tests that depend on the target's threads, which a NIC does not need, or that are too
# slow under emulation.
local_and_tcp = pytest.mark.parametrize("transport", ["local", "tcp"])
both_ops = pytest.mark.parametrize("op", ["read", "write"])

_SMALL_PIECE = 2048


class Pair:
    def __init__(self, agent, peer, name="data"):
        self.agent, self.peer, self.name = agent, peer, name
        self.remote = agent.get_handle(name, peer)
        self.buffer = np.zeros(self.remote.nbytes, np.uint8)
        self.local = agent.register_tensor(f"buffer for {peer}", self.buffer)

    def submit(self, op, *, times=1, length=None):
        piece = (self.local, self.remote, 0, 0, length or self.buffer.size)
        return getattr(self.agent, op)(self.peer, [piece] * times)

    def endless(self, op):
        """Submit a transfer that takes minutes."""
        return self.submit(op, times=4096 if IN_LAB else 65536)

    def scattered(self, op, *, times=1):
        """Submit the whole region in pieces so small that the target serves them, even over shm."""
        offsets = np.tile(np.arange(0, self.buffer.size, _SMALL_PIECE)[::-1], times)
        return getattr(self.agent, f"{op}_many")(
            self.local,
            self.remote,
            local_offsets=offsets,
            remote_offsets=offsets,
            lengths=_SMALL_PIECE,
        )

    def await_progress(self):
        """Wait until the first bytes of a read have arrived."""
        eventually(lambda: self.buffer[:64].any(), "the first bytes' arrival")

    def fetch(self):
        self.buffer[:] = 0
        self.submit("read").wait(DEADLINE)
        return self.buffer

    def store(self, value):
        self.buffer[:] = value
        self.submit("write").wait(DEADLINE)


def connect(mesh, *, shared=False, size=SIZE, **options):
    """Return a Pair, its target in another process, and the contents of the target's region."""
    target = mesh.target("target", **options)
    expected = target.register("data", size, shared=shared)
    return Pair(mesh.agent("initiator", **options), "target"), target, expected


def once_healed(call):
    """Return the result of `call`, repeating it for as long as it fails for lack of a link."""

    def attempt():
        with contextlib.suppress(meshrdma.PeerUnavailable):
            return [call()]

    return eventually(attempt, "the link's healing")[0]


@contextlib.contextmanager
def within(seconds):
    start = time.monotonic()
    yield
    took = time.monotonic() - start
    assert took < seconds, f"took {took:.2f} s"


def errors_of(transfers):
    """Wait for the transfers, check that each calls back exactly once, and return their errors."""
    called = []
    for transfer in transfers:
        transfer.add_done_callback(called.append)
    errors = [transfer.exception(DEADLINE) for transfer in transfers]
    eventually(lambda: len(called) >= len(transfers), "every callback")
    assert sorted(map(id, called)) == sorted(map(id, transfers))
    return errors


def all_unavailable(errors):
    return all(isinstance(error, meshrdma.PeerUnavailable) for error in errors)
