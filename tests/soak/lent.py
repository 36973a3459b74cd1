"""Memory that an agent lends and takes back over and over, and the peers' use of it.

    | id of the lease | source | scratch, which peers write |

The lease's id decides what the source holds, so a reader knows what a leased read must give.
"""

import collections
import contextlib
import threading
import time

import numpy as np

import meshrdma
from tests.soak import payload
from tests.soak.payload import POISON, Violation, expect
from tests.soak.served import until_peers_are_quiesced
from tests.support.waiting import DEADLINE, eventually

NAME = "lent"
_ID_BYTES = 32
_SIZE = 300 * 2**10
_LONGEST_LOAN = 0.1
_LONGEST_REST = 0.02


def _source_of(lease):
    return payload.tape(int(lease, 16) % payload.KEYS)[:_SIZE]


class Lender(threading.Thread):
    def __init__(self, agent, seed, report):
        super().__init__(name="lender", daemon=True)
        self.counts = collections.Counter()
        self.stopping = threading.Event()
        self._agent, self._report, self._rng = agent, report, np.random.default_rng(seed)
        self._memory = payload.filled(_ID_BYTES + 2 * _SIZE, POISON)
        self._memory[:_ID_BYTES] = ord("0")
        agent.register_tensor(NAME, self._memory)

    def run(self):
        lent = self._memory[_ID_BYTES:]
        try:
            while not self.stopping.wait(self._rng.uniform(0, _LONGEST_REST)):
                expect(lent, POISON, "memory whose lease was over")
                self._lend_once(lent)
                lent[:] = POISON
        except Exception as error:  # noqa: BLE001 - whatever happens is a finding
            self._report(self.name, error)

    def _lend_once(self, lent):
        lease = self._agent.lend(self._rng.uniform(1e-3, _LONGEST_LOAN))
        lent[:_SIZE] = _source_of(lease.id)
        self._memory[:_ID_BYTES] = np.frombuffer(lease.id.encode(), np.uint8)
        if self._rng.random() < 0.5:
            time.sleep(self._rng.uniform(0, _LONGEST_LOAN))
            until_peers_are_quiesced(lease.revoke)
        else:
            eventually(lambda: not lease.live, "the end of a lease")
        self.counts["leases"] += 1


def borrow(agent, peer, rng):
    """Read and write under the peer's latest lease, as one join. Returns whether it held."""
    lent, size = agent.remote(peer, NAME), _SIZE >> rng.integers(16)
    # A torn id is well formed, and is refused like any other that was never given.
    lease = lent[:_ID_BYTES].read().wait(DEADLINE).tobytes().decode()
    source, scratch = lent[_ID_BYTES:][:size], lent[_ID_BYTES + _SIZE :][:size]
    out = payload.filled(size, POISON)
    with contextlib.ExitStack() as ending:
        read = source.read(out, lease=lease)
        ending.callback(read.exception, DEADLINE)
        parts = [read, scratch.write(payload.tape(0)[:size], lease=lease)]
        error = (joined := agent.join(parts)).exception(DEADLINE)
        if not all(part.done() for part in parts):
            raise Violation("a join ended before its parts")
    if read.exception() is None:
        expect(out, _source_of(lease)[:size], "a leased read")
    if not isinstance(error, meshrdma.LeaseExpired):
        joined.wait()
    return error is None
