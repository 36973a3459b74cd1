"""A small tcp read beside a stream of large ones to the same peer."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.compare import timing
from benchmarks.compare.cases import TINY_READ, TRANSFERS
from meshrdma._cli.bench.command import percentile

from .figure import Figure
from .node import Fleet, Node

_BULK = TRANSFERS["read-64MiB"]
_SECONDS = 2.0
_PAUSE = 0.001


def measure() -> Iterator[Figure]:
    with Fleet("tcp") as fleet:
        reader, target = fleet.pair(TINY_READ, _BULK)
        one_bulk, samples = reader.call(_read_both, target.name)
    for percent in (50, 99):
        what = f"tcp, 8 B read beside 64 MiB reads, p{percent}"
        yield Figure(what, percentile(samples, percent), "s", "one 64 MiB read", one_bulk)


def _read_both(node: Node, peer: str) -> tuple[float, list[float]]:
    finished = threading.Event()
    samples = []

    def stream() -> None:
        """Keep two large reads in flight, so that a small read never finds the link idle."""
        ahead = bulk.submit()
        while not finished.is_set():
            behind = bulk.submit()
            ahead.wait()
            ahead = behind
        ahead.wait()

    with node.reading(peer, _BULK) as bulk, node.reading(peer, TINY_READ) as tiny:
        one_bulk = timing.median(bulk.read, 0.5)
        with ThreadPoolExecutor(1) as thread:
            streaming = thread.submit(stream)
            try:
                deadline = time.perf_counter() + _SECONDS
                while time.perf_counter() < deadline:
                    time.sleep(_PAUSE)  # Otherwise one lucky gap would supply most of the samples.
                    start = time.perf_counter()
                    tiny.read()
                    samples.append(time.perf_counter() - start)
            finally:
                finished.set()
            streaming.result()
    return one_bulk, sorted(samples)
