"""An idle agent's CPU and threads, with one peer and with many."""

import contextlib
from collections.abc import Iterator

import psutil

from benchmarks.compare import timing
from benchmarks.compare.cases import TINY_READ
from meshrdma._cli.children import Child
from meshrdma._cli.control_plane import ControlPlaneOptions

from .figure import Figure
from .node import TRANSPORTS, Fleet, Node

_PEERS = [f"peer-{number}" for number in range(32)]
_SECONDS = 3.0


def measure() -> Iterator[Figure]:
    for transport in TRANSPORTS:
        with Fleet(transport) as fleet:
            subject = fleet.node("subject")
            crowd = fleet.enter_context(Child("the peers", _crowd, fleet.control_plane, transport))
            crowd.call(len)
            few_cpu, few_threads = subject.call(_idle_with, _PEERS[:1])
            cpu, threads = subject.call(_idle_with, _PEERS)
        what = f"{transport}, idle with {len(_PEERS)} peers"
        yield Figure(f"{what}, share of a core", cpu, "core", "1 peer", few_cpu)
        yield Figure(f"{what}, threads", threads, "threads", "1 peer", few_threads)


@contextlib.contextmanager
def _crowd(control_plane: ControlPlaneOptions, transport: str) -> Iterator[list[Node]]:
    with contextlib.ExitStack() as agents:
        nodes = [
            Node(agents.enter_context(control_plane.agent(alias, transport))) for alias in _PEERS
        ]
        for node in nodes:
            node.register(TINY_READ)
        yield nodes


def _idle_with(node: Node, peers: list[str]) -> tuple[float, int]:
    for peer in peers:
        with node.reading(peer, TINY_READ) as reader:
            reader.read()
    share = timing.idle_cpu(_SECONDS)
    if not all(node.agent.connect_to(peer).is_connected() for peer in peers):
        raise AssertionError("a link went down while idle")
    return share, psutil.Process().num_threads()
