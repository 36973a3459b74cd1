"""Reads from one GPU tensor into another, beside the same reads of host memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.compare import memory, timing
from benchmarks.compare.cases import KIB, MIB, TINY_READ, Case
from meshrdma._cuda import devices as cuda_devices
from meshrdma._memory.describe import describe
from meshrdma._transports.rdma import devices as rdma_devices

from .figure import Figure
from .node import TRANSPORTS, Fleet, Node, Reader

_CASES = (
    TINY_READ,
    Case("read-64MiB", "read", 64 * MIB),
    Case("read-4096x16KiB", "read", 16 * KIB, 4096),
)
_SECONDS = 1.0


def measure() -> Iterator[Figure]:
    for transport in (*TRANSPORTS, *(["rdma"] if rdma_devices.kernel_devices() else [])):
        with Fleet(transport) as fleet:
            reader, target = fleet.pair(*_CASES)
            for case in _CASES:
                on_host = reader.call(Node.median, target.name, case, _SECONDS)
                target.call(_register, case)
                seconds, path, gpu_name = reader.call(_read, target.name, case)
                yield Figure(
                    f"{transport}, {path}, {case.name}, {gpu_name}", seconds, "s", "host", on_host
                )


def _upload(node: Node, name: str, contents: Any) -> Any:
    tensor = node.agent.empty(name, len(contents), np.uint8, device="cuda")
    describe(tensor).copy_from(describe(contents))
    return tensor


def _register(node: Node, case: Case) -> None:
    source = memory.allocate(case.span, huge_pages=True)
    memory.fill(source, case)
    _upload(node, "source", source)


def _read(node: Node, peer: str, case: Case) -> tuple[float, str | None, str]:
    agent, seen = node.agent, memory.allocate(case.span, huge_pages=True)
    memory.clear(seen, case)
    landing = _upload(node, "landing", seen)
    reader = Reader(agent, agent.get_handle("landing"), agent.get_handle("source", peer), case)
    seconds = timing.median(reader.read, _SECONDS)
    (last := reader.submit()).wait()
    describe(seen).copy_from(describe(landing))
    if not memory.arrived(seen, case):
        raise AssertionError(f"{case.name}: the wrong bytes arrived from {peer}")
    return seconds, last.path, cuda_devices.describe(1).name
