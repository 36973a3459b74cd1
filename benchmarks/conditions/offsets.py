"""Speed should not depend on where in a page each tensor starts."""

import itertools
import statistics
from collections.abc import Iterator

import numpy as np

from benchmarks.compare import memory, timing
from benchmarks.compare.cases import MIB

from .figure import Figure
from .node import Fleet, Node

_OFFSETS = (0, 16, 64)  # where mmap, numpy and torch start a large array
_SIZE = 8 * MIB
_SPAN = _SIZE + max(_OFFSETS)
_ROUNDS, _SECONDS = 25, 0.015  # short turns, so that a slow moment lands on every pairing
_NAME = "offsets"


def measure() -> Iterator[Figure]:
    for transport, is_shared in (("tcp", False), ("local", False), ("local", True)):
        with Fleet(transport) as fleet:
            initiator, target = fleet.node("initiator"), fleet.node("target")
            target.call(_register, is_shared)
            times = initiator.call(_time_pairings, target.name)
        slowest = max(times, key=times.__getitem__)
        what = f"{transport}{', agent.empty' if is_shared else ''}, 8 MiB, slowest: {slowest}"
        yield Figure(what, times[slowest], "s", "median pairing", statistics.median(times.values()))


def _register(node: Node, is_shared: bool) -> None:
    if is_shared:
        node.agent.empty(_NAME, (_SPAN,), np.uint8)
    else:
        node.agent.register_tensor(_NAME, memory.allocate(_SPAN, huge_pages=True))


def _time_pairings(node: Node, peer: str) -> dict[str, float]:
    agent, buffer = node.agent, memory.allocate(_SPAN, huge_pages=True)
    local, remote = agent.register_tensor(_NAME, buffer), agent.get_handle(_NAME, peer)
    pattern = np.random.default_rng(0).integers(0, 256, _SIZE, np.uint8)
    samples: dict[str, list[float]] = {}

    def time_one(op: str, here: int, there: int) -> None:
        move, pieces = getattr(agent, op), [(local, remote, there, here, _SIZE)]
        seconds = timing.median(lambda: move(peer, pieces).wait(), _SECONDS)
        samples.setdefault(f"{op}, +{here} here, +{there} there", []).append(seconds)

    for _, here, there in itertools.product(range(_ROUNDS), _OFFSETS, _OFFSETS):
        tensor = buffer[here : here + _SIZE]
        tensor[:] = pattern
        time_one("write", here, there)
        tensor[:] = 0
        time_one("read", here, there)
        if not np.array_equal(tensor, pattern):
            raise AssertionError(f"+{here} here, +{there} there: the wrong bytes came back")
    return {pairing: statistics.median(seconds) for pairing, seconds in samples.items()}
