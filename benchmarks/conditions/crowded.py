"""More busy agents than cores, where spinning could starve the very peer that it waits for."""

import os
import time
from collections.abc import Iterator

from benchmarks.compare.cases import MIB_READ, TINY_READ, Case
from meshrdma._cli.children import call_all, gather
from meshrdma._cli.units import size_text

from .figure import Figure
from .node import TRANSPORTS, Fleet, Node

_CASES = (TINY_READ, MIB_READ)
_SECONDS = 0.8
_HEAD_START = 0.2  # time for every agent to receive its call


def measure() -> Iterator[Figure]:
    cores = sorted(os.sched_getaffinity(0))[:2]
    for transport in TRANSPORTS:
        pair, eight = (_total_rates(transport, count, cores) for count in (2, 8))
        free, one_core = (_medians(transport, allowed) for allowed in (None, cores[:1]))
        for case in _CASES:
            reads = f"{transport}, {size_text(case.size)} reads"
            what = f"{reads}, 8 busy agents on {len(cores)} cores, in all"
            yield Figure(what, eight[case], "calls/s", "one pair", pair[case])
            yield Figure(
                f"{reads}, both ends on 1 core", one_core[case], "s", "any core", free[case]
            )


def _total_rates(transport: str, count: int, cores: list[int]) -> dict[Case, float]:
    """In each pair, both agents read from the other."""
    rates = {}
    with Fleet(transport, cores) as fleet:
        nodes = [fleet.node(f"agent-{number}") for number in range(count)]
        partners = {node: nodes[number ^ 1].name for number, node in enumerate(nodes)}
        call_all(nodes, Node.register, *_CASES)
        for node, partner in partners.items():
            node.call(_connect, partner)
        for case in _CASES:
            start = time.monotonic() + _HEAD_START
            for node, partner in partners.items():
                node.begin(_count_reads, partner, case, start)
            rates[case] = sum(gather(nodes)) / _SECONDS
    return rates


def _connect(node: Node, peer: str) -> None:
    node.agent.connect_to(peer).wait()


def _count_reads(node: Node, peer: str, case: Case, start: float) -> int:
    with node.reading(peer, case) as reader:
        reader.read()
        time.sleep(max(start - time.monotonic(), 0))
        count = 0
        while time.monotonic() < start + _SECONDS:
            reader.read()
            count += 1
    return count


def _medians(transport: str, cores: list[int] | None) -> dict[Case, float]:
    with Fleet(transport, cores) as fleet:
        reader, target = fleet.pair(*_CASES)
        return {case: reader.call(Node.median, target.name, case, _SECONDS / 2) for case in _CASES}
