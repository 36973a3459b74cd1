"""An agent in a child process, with the buffers and checks that the conditions share."""

import contextlib
import os
from collections.abc import Collection, Iterator
from typing import Self

import meshrdma
from benchmarks.compare import memory, timing
from benchmarks.compare.cases import Case
from meshrdma._cli.children import Child
from meshrdma._cli.control_plane import ControlPlaneOptions, private_control_plane

TRANSPORTS = ("tcp", "local")


class Node:
    def __init__(self, agent: meshrdma.PeerAgent) -> None:
        self.agent = agent

    def register(self, *cases: Case) -> None:
        for case in cases:
            source = memory.allocate(case.span, huge_pages=True)
            memory.fill(source, case)
            self.agent.register_tensor(case.name, source, access="r")

    @contextlib.contextmanager
    def reading(self, peer: str, case: Case) -> Iterator["Reader"]:
        """Yield a reader of the region that `peer` has registered. Check the bytes afterwards."""
        landing = memory.allocate(case.span, huge_pages=True)
        memory.clear(landing, case)
        local = self.agent.register_tensor(f"{case.name}-landing", landing, access="none")
        yield Reader(self.agent, local, self.agent.get_handle(case.name, peer), case)
        self.agent.unregister_memory_region(local.name)
        if not memory.arrived(landing, case):
            raise AssertionError(f"{case.name}: the wrong bytes arrived from {peer}")

    def median(self, peer: str, case: Case, seconds: float) -> float:
        with self.reading(peer, case) as reader:
            return timing.median(reader.read, seconds)


class Reader:
    def __init__(
        self,
        agent: meshrdma.PeerAgent,
        local: meshrdma.LocalRegion,
        remote: meshrdma.RemoteRegion,
        case: Case,
    ) -> None:
        peer, whole = remote.peer, [(local, remote, 0, 0, case.size)]
        here, there = case.offsets()
        if case.pieces == 1:
            self.submit = lambda: agent.read(peer, whole)
        else:
            self.submit = lambda: agent.read_many(
                local, remote, local_offsets=here, remote_offsets=there, lengths=case.size
            )

    def read(self) -> None:
        self.submit().wait()


@contextlib.contextmanager
def node(
    control_plane: ControlPlaneOptions,
    alias: str,
    transport: str,
    cores: Collection[int] | None = None,
) -> Iterator[Node]:
    if cores is not None:
        os.sched_setaffinity(0, cores)  # This comes first, so that the agent's threads inherit it.
    with control_plane.agent(alias, transport) as agent:
        yield Node(agent)


class Fleet(contextlib.ExitStack):
    """A control plane in this process, and nodes in others."""

    def __init__(self, transport: str, cores: Collection[int] | None = None) -> None:
        super().__init__()
        self._transport = transport
        self._cores = cores

    def __enter__(self) -> Self:
        self.control_plane = self.enter_context(private_control_plane())
        return self

    def node(self, alias: str) -> Child:
        child = Child(alias, node, self.control_plane, alias, self._transport, self._cores)
        return self.enter_context(child)

    def pair(self, *cases: Case) -> tuple[Child, Child]:
        """Start a reader, and a target that has registered a region for each of `cases`."""
        reader, target = self.node("reader"), self.node("target")
        target.call(Node.register, *cases)
        return reader, target
