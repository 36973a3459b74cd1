"""One 4 GiB transfer, which must not be copied a second time on either side."""

import time
from collections.abc import Iterator

import numpy as np
import psutil
from numpy.typing import NDArray

from benchmarks.compare import memory

from . import peak
from .figure import Figure
from .node import TRANSPORTS, Fleet, Node

_SIZE = 4 << 30
_ROW_WORDS = 1 << 17


def measure() -> Iterator[Figure]:
    if psutil.virtual_memory().available < 2.25 * _SIZE:
        raise MemoryError("the 4 GiB transfer needs 9 GiB of free memory; leave it out with --only")
    for transport in TRANSPORTS:
        with Fleet(transport) as fleet:
            reader, target = fleet.node("reader"), fleet.node("target")
            level = target.call(_register)
            seconds, at_reader = reader.call(_read, target.name)
            at_target = target.call(_extra, level)
        what = f"{transport}, one 4 GiB read"
        yield Figure(what, _SIZE / seconds, "B/s")
        yield Figure(f"{what}, reader's extra peak memory", at_reader, "B")
        yield Figure(f"{what}, target's extra peak memory", at_target, "B")


def _register(node: Node) -> int:
    rows = _allocate()
    for row, contents in zip(rows, _contents(), strict=True):
        row[:] = contents
    node.agent.register_tensor("huge", rows, access="r")
    return peak.reset()


def _extra(node: Node, level: int) -> int:
    return peak.extra(level)


def _read(node: Node, peer: str) -> tuple[float, int]:
    rows = _allocate()
    rows.fill(0)  # The pages must be resident before the level is taken.
    whole = (node.agent.register_tensor("huge", rows), node.agent.get_handle("huge", peer))
    level, start = peak.reset(), time.perf_counter()
    node.agent.read(peer, [(*whole, 0, 0, _SIZE)]).wait()
    seconds, extra = time.perf_counter() - start, peak.extra(level)
    if not all(map(np.array_equal, rows, _contents())):
        raise AssertionError("the wrong bytes arrived in the 4 GiB read")
    return seconds, extra


def _allocate() -> NDArray[np.uint64]:
    return memory.allocate(_SIZE, huge_pages=True).view(np.uint64).reshape(-1, _ROW_WORDS)


def _contents() -> Iterator[NDArray[np.uint64]]:
    """Yield the rows, which all differ, one at a time, so that the check needs no third buffer."""
    random_row = np.random.PCG64(0).random_raw(_ROW_WORDS)
    return (random_row ^ np.uint64(number) for number in range(_SIZE // 8 // _ROW_WORDS))
