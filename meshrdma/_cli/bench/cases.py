"""The transfers that `meshrdma bench` and benchmarks/ time, and the check of their bytes."""

import contextlib
import operator
import secrets
from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np

import meshrdma
from meshrdma._cli import children
from meshrdma._cli.control_plane import ControlPlaneOptions, private_control_plane
from meshrdma._cli.errors import CommandFailed
from meshrdma._cli.pattern import pattern
from meshrdma._cli.units import size_text

Direction = Literal["read", "write"]

_SOURCE, _SINK, _BUFFER = "bench-source", "bench-sink", "bench-buffer"
_SOURCE_SEED = 0


@contextlib.contextmanager
def target(
    control_plane: ControlPlaneOptions, alias: str | None, transport: str | None, capacity: int
) -> Iterator[meshrdma.PeerAgent]:
    """Start an agent that serves known bytes to read, and room to write to."""
    with control_plane.agent(alias, transport) as agent:
        agent.register_tensor(_SINK, np.ones(capacity, np.uint8))
        agent.register_tensor(_SOURCE, pattern(_SOURCE_SEED, capacity), access="r")
        yield agent


class Initiator:
    """Makes transfers of up to `capacity` bytes with a `target`, using resolved handles."""

    def __init__(self, agent: meshrdma.PeerAgent, peer: str, capacity: int) -> None:
        self._agent = agent
        self.connection = agent.connect_to(peer).wait()
        try:
            self._source, self._sink = (agent.get_handle(name, peer) for name in (_SOURCE, _SINK))
        except meshrdma.RegionNotFound as error:
            raise CommandFailed(f"{peer!r} is not running `meshrdma bench --serve`") from error
        if self._source.nbytes < capacity:
            raise CommandFailed(
                f"{peer!r} serves up to {size_text(self._source.nbytes)}, not "
                f"{size_text(capacity)}; give both ends the same --sizes"
            )
        self._buffer = np.zeros(capacity, np.uint8)
        self._local = agent.register_tensor(_BUFFER, self._buffer, access="none")

    @contextlib.contextmanager
    def case(self, direction: Direction, size: int) -> Iterator[Callable[[], object]]:
        """Yield a function that makes one blocking transfer, and check the bytes afterwards."""
        agent, peer, window = self._agent, self.connection.peer_alias, self._buffer[:size]
        if direction == "read":
            move, remote, expected = agent.read, self._source, pattern(_SOURCE_SEED, size)
            np.invert(expected, out=window)
        else:
            # The bytes are new each time, so that an earlier write cannot pass for this one.
            move, remote, expected = agent.write, self._sink, pattern(secrets.randbits(64), size)
            window[:] = expected
        assignments = [(self._local, remote, 0, 0, size)]

        yield lambda: move(peer, assignments).wait()

        if direction == "write":
            np.invert(expected, out=window)
            agent.read(peer, assignments).wait()
        if not np.array_equal(window, expected):
            raise CommandFailed(f"a {direction} of {size_text(size)} moved the wrong bytes")


@contextlib.contextmanager
def local_pair(transport: str | None, capacity: int) -> Iterator[Initiator]:
    """Yield an initiator in this process that is connected to a target in another."""
    with (
        private_control_plane() as control_plane,
        children.Child("the target", target, control_plane, "target", transport, capacity) as child,
        control_plane.agent("initiator", transport) as agent,
    ):
        yield Initiator(agent, child.call(operator.attrgetter("alias")), capacity)
