"""A million pieces in one call: time should be linear, and memory small."""

from collections.abc import Iterator

from benchmarks.compare import timing
from benchmarks.compare.cases import Case

from . import peak
from .figure import Figure
from .node import TRANSPORTS, Fleet, Node

_FEW = Case("few-pieces", "read", 64, pieces=100_000)
_MANY = Case("many-pieces", "read", 64, pieces=1_000_000)


def measure() -> Iterator[Figure]:
    for transport in TRANSPORTS:
        few_time, few_memory = _in_fresh_processes(transport, _FEW)
        time, memory = _in_fresh_processes(transport, _MANY)
        what = f"{transport}, {_MANY.pieces:,} x {_MANY.size} B"
        yield Figure(f"{what}, time", time, "s", f"{_FEW.pieces:,} pieces", few_time)
        yield Figure(
            f"{what}, extra peak memory a piece",
            memory / _MANY.pieces,
            "B",
            f"{_FEW.pieces:,} pieces",
            few_memory / _FEW.pieces,
        )


def _in_fresh_processes(transport: str, case: Case) -> tuple[float, int]:
    """The processes are new because memory kept from an earlier batch would hide this one's."""
    with Fleet(transport) as fleet:
        reader, target = fleet.pair(case)
        seconds, memory = reader.call(_read, target.name, case)
    return seconds, memory


def _read(node: Node, peer: str, case: Case) -> tuple[float, int]:
    with node.reading(peer, case) as reader:
        level = peak.reset()
        reader.read()
        memory = peak.extra(level)
        return timing.median(reader.read, 0.4), memory
