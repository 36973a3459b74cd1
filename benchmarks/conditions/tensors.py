"""What the tensor API costs beyond the bytes: a paged KV cache, small slices, many tensors."""

import importlib
import statistics
import time
from collections.abc import Iterator

import numpy as np

from benchmarks.compare import memory, paged, timing
from benchmarks.compare.cases import KV_CONTIGUOUS, PAGED_KV

from . import peak
from .figure import Figure
from .node import TRANSPORTS, Fleet, Node

_MANY = 10_000


def measure_paged() -> Iterator[Figure]:
    for transport in TRANSPORTS:
        with Fleet(transport) as fleet:
            reader, target = fleet.pair(KV_CONTIGUOUS)
            level = target.call(_register_cache)
            submit, whole, extra = reader.call(_read_cache, target.name)
            extra += target.call(_extra_memory, level)
            contiguous = reader.call(Node.median, target.name, KV_CONTIGUOUS, 1.5)
        what = f"{transport}, {PAGED_KV.pieces:,} x 1 KiB"
        yield Figure(f"{what}, submitting", submit, "s")
        yield Figure(f"{what}, time", whole, "s", "contiguous", contiguous)
        yield Figure(f"{what}, extra peak memory of both ends", extra, "B")


def measure_slices() -> Iterator[Figure]:
    for transport in TRANSPORTS:
        with Fleet(transport) as fleet:
            reader, target = fleet.pair()
            target.call(_register_rows)
            for library in ("numpy", "torch"):
                sliced, plain = reader.call(_read_rows, target.name, library)
                what = f"{transport}, remote[i].read(out) of 64 B into {library}"
                yield Figure(what, sliced, "s", "agent.read", plain)


def measure_registration() -> Iterator[Figure]:
    for library in ("numpy", "torch"):
        with Fleet("tcp") as fleet:
            seconds = fleet.node("owner").call(_register_many, library)
        yield Figure(f"registering {_MANY:,} {library} tensors", seconds, "s")


def _register_cache(node: Node) -> int:
    source = memory.allocate(PAGED_KV.span, huge_pages=True)
    memory.fill(source, PAGED_KV)
    paged.register(node.agent, source)
    return peak.reset()


def _extra_memory(node: Node, level: int) -> int:
    return peak.extra(level)


def _read_cache(node: Node, peer: str) -> tuple[float, float, int]:
    landing = memory.allocate(PAGED_KV.span, huge_pages=True)
    memory.clear(landing, PAGED_KV)
    submit = paged.submitter(node.agent, peer, landing)
    level, submits, wholes = peak.reset(), [], []
    for _ in range(7):
        start = time.perf_counter()
        transfer = submit()
        submits.append(time.perf_counter() - start)
        transfer.wait()
        wholes.append(time.perf_counter() - start)
    extra = peak.extra(level)
    if not memory.arrived(landing, PAGED_KV):
        raise AssertionError(f"the wrong bytes arrived from {peer}")
    return statistics.median(submits), statistics.median(wholes), extra


def _register_rows(node: Node) -> None:
    node.agent.register_tensor("rows", np.arange(256, dtype=np.float32).reshape(16, 16))


def _read_rows(node: Node, peer: str, library: str) -> tuple[float, float]:
    agent, arrays = node.agent, importlib.import_module(library)
    out = arrays.zeros(16, dtype=arrays.float32)
    rows, landing = agent.remote(peer, "rows"), np.zeros(16, np.float32)
    row = [(agent.register_tensor("landing", landing), agent.get_handle("rows", peer), 192, 0, 64)]
    sliced = timing.median(lambda: rows[3].read(out=out).wait(), 0.5)
    plain = timing.median(lambda: agent.read(peer, row).wait(), 0.5)
    if not out.tolist() == landing.tolist() == list(range(48, 64)):
        raise AssertionError(f"the wrong row arrived from {peer}")
    return sliced, plain


def _register_many(node: Node, library: str) -> float:
    zeros = importlib.import_module(library).zeros
    tensors = {f"model.layers.{index}.weight": zeros((16, 16)) for index in range(_MANY)}
    start = time.perf_counter()
    node.agent.register_tensors(tensors)
    return time.perf_counter() - start
