"""How soon pending transfers fail once their peer has been killed."""

import os
import signal
import statistics
import time
from collections.abc import Iterator

import meshrdma
from benchmarks.compare.cases import MIB, Case

from .figure import Figure
from .node import TRANSPORTS, Fleet, Node

_CASE = Case("pending", "read", 16 * MIB)
_PENDING = 1024  # far more than can finish before the signal
_ROUNDS = 5


def measure() -> Iterator[Figure]:
    for transport in TRANSPORTS:
        samples = []
        with Fleet(transport) as fleet:
            reader = fleet.node("reader")
            for number in range(_ROUNDS):
                target = fleet.node(f"target-{number}")
                target.call(Node.register, _CASE)
                samples.append(reader.call(_kill_while_reading, target.name, target.pid))
        what = f"{transport}, from SIGKILL of the peer to a pending read's failure"
        yield Figure(f"{what}, median", statistics.median(samples), "s")
        yield Figure(f"{what}, worst of {_ROUNDS}", max(samples), "s")


def _kill_while_reading(node: Node, peer: str, pid: int) -> float:
    with node.reading(peer, _CASE) as reader:
        reader.read()  # the reads that fail can only bring these same bytes again
        pending = [reader.submit() for _ in range(_PENDING)]
        start = time.perf_counter()
        os.kill(pid, signal.SIGKILL)
        error = pending[-1].exception(60)
        seconds = time.perf_counter() - start
        if not isinstance(error, meshrdma.PeerUnavailable):
            raise AssertionError(f"the last pending read ended with {error!r}")
        for transfer in pending:
            transfer.exception(60)  # The buffer is checked only after every read has ended.
    return seconds
