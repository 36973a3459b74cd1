"""The transfers that `meshrdma bench` and benchmarks/ time, and the check of their bytes."""

import contextlib
import secrets
from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np
from numpy.typing import NDArray

import meshrdma
from meshrdma._cli import children
from meshrdma._cli.control_plane import Venue, private_venue
from meshrdma._cli.errors import CommandFailed
from meshrdma._cli.units import size_text

Direction = Literal["read", "write"]

_SOURCE, _SINK, _BUFFER = "bench-source", "bench-sink", "bench-buffer"
_SOURCE_SEED = 0


@contextlib.contextmanager
def target(
    venue: Venue, alias: str | None, transport: str | None, capacity: int
) -> Iterator[meshrdma.PeerAgent]:
    """An agent that offers known bytes to read, and room to write."""
    with venue.agent(alias, transport) as agent:
        agent.register_tensor(_SINK, np.ones(capacity, np.uint8))
        agent.register_tensor(_SOURCE, _pattern(_SOURCE_SEED, capacity), access="r")
        yield agent


class Initiator:
    """Transfers of up to `capacity` bytes with a `target`, on resolved handles."""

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
        """Gives one blocking transfer to repeat, and on leaving checks what arrived."""
        agent, peer, window = self._agent, self.connection.peer_alias, self._buffer[:size]
        if direction == "read":
            move, remote, expected = agent.read, self._source, _pattern(_SOURCE_SEED, size)
            np.invert(expected, out=window)
        else:
            # New bytes each time, so that an earlier write cannot pass for this one.
            move, remote, expected = agent.write, self._sink, _pattern(secrets.randbits(64), size)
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
    """An initiator in this process, connected to a target in another."""
    with (
        private_venue() as venue,
        children.Child("the target", target, venue, "target", transport, capacity) as child,
        venue.agent("initiator", transport) as agent,
    ):
        yield Initiator(agent, child.call(_alias), capacity)


def _alias(agent: meshrdma.PeerAgent) -> str:
    return agent.alias


def _pattern(seed: int, size: int) -> NDArray[np.uint8]:
    """The same on every host, and a shorter one is a prefix of a longer one."""
    words = np.random.PCG64(seed).random_raw(-(-size // 8))
    return words.astype("<u8", copy=False).view(np.uint8)[:size]
