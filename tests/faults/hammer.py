"""A peer in another process that reads or writes a region here without a pause."""

import threading
import time

import numpy as np

import meshrdma
from tests.faults.pair import SIZE, Pair
from tests.support.waiting import DEADLINE, eventually

INITIAL = 0x11
POISON = 0xFF  # No hammer writes this value, and none may ever read it.

_LIFETIME = 5 * DEADLINE


def register_data(agent, *, shared=False):
    """Register the region that hammers read and write."""
    if shared:
        memory = agent.empty("data", SIZE, np.uint8)
        memory[:] = INITIAL
    else:
        memory = np.full(SIZE, INITIAL, np.uint8)
        agent.register_tensor("data", memory)
    return memory


class Hammer:
    """The peer. It carries on through the errors that faults cause, and gets new handles."""

    def __init__(self, mesh, peer, op, alias="hammer", **options):
        self.process = mesh.target(alias, **options)
        self.process.run(_start, peer, op)
        self.await_more("successes")

    def await_more(self, outcome):
        """Wait for two more "successes" or "failures", since one may have begun before the call."""
        before = self._count(outcome)
        eventually(lambda: self._count(outcome) >= before + 2, f"more {outcome}")

    def _count(self, outcome):
        count, unexpected = self.process.run(lambda it: (it.counts[outcome], it.unexpected))
        assert unexpected is None
        return count


def _start(it, peer, op):
    it.counts, it.unexpected = {"successes": 0, "failures": 0}, None
    it.pair = Pair(it.agent, peer)
    threading.Thread(target=_hammer, args=(it, it.pair, op), daemon=True).start()


def _hammer(it, pair, op):
    end = time.monotonic() + _LIFETIME
    while it.unexpected is None and time.monotonic() < end:
        turn = it.counts["successes"]
        pair.buffer[:] = 0x20 + turn % 0x40
        try:
            pair.remote = pair.agent.get_handle(pair.name, pair.peer)
            submit = pair.scattered if turn % 4 == 3 else pair.submit
            submit(op, times=2).wait(DEADLINE)
        except (meshrdma.PeerUnavailable, meshrdma.StaleRegion, meshrdma.RegionNotFound):
            it.counts["failures"] += 1
            time.sleep(0.002)
        except Exception as error:  # noqa: BLE001 - the test checks for it
            it.unexpected = repr(error)
        else:
            it.counts["successes"] += 1
        if pair.buffer.max() == POISON:
            it.unexpected = "it read bytes that were written after its access had ended"
