"""One agent of the demo, in a process of its own."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import meshrdma
from meshrdma._cli.control_plane import ControlPlaneOptions
from meshrdma._cli.errors import CommandFailed

SHAPE = (256, 1024)
TENSOR_BYTES = SHAPE[0] * SHAPE[1] * np.dtype(np.float32).itemsize


def alias_of(rank: int) -> str:
    return f"agent-{rank}"


class Member:
    """Owns one tensor, and two slots for each peer's tensor.

    This member reads into one slot, and the peer writes into the other.
    """

    def __init__(self, agent: meshrdma.PeerAgent, rank: int, count: int, library: str) -> None:
        self._agent = agent
        self._rank = rank
        self._peers = {other: alias_of(other) for other in range(count) if other != rank}
        module = importlib.import_module(library)
        self._tensors: dict[str, Any] = {"own": module.asarray(_values(rank))}
        for name in ("read", "written"):
            self._tensors[name] = module.zeros((count, *SHAPE), dtype=module.float32)
        agent.register_tensors(self._tensors)

    def ready(self) -> None:
        """Do nothing. The answer shows that this member has started."""

    def connect(self) -> list[str | None]:
        """Connect to every peer, and return the transport that each link uses."""
        connections = [self._agent.connect_to(alias) for alias in self._peers.values()]
        return [connection.wait().transport for connection in connections]

    def read(self) -> None:
        transfers = [
            self._agent.read(alias, [("read", "own", rank * TENSOR_BYTES, 0, TENSOR_BYTES)])
            for rank, alias in self._peers.items()
        ]
        for transfer in transfers:
            transfer.wait()

    def write(self) -> None:
        assignment = ("own", "written", 0, self._rank * TENSOR_BYTES, TENSOR_BYTES)
        transfers = [self._agent.write(alias, [assignment]) for alias in self._peers.values()]
        for transfer in transfers:
            transfer.wait()

    def verify(self) -> int:
        """Check every slot, and return the number of bytes compared."""
        compared = 0
        for rank, alias in self._peers.items():
            expected = _values(rank).tobytes()
            for name in ("read", "written"):
                if np.asarray(self._tensors[name][rank]).tobytes() != expected:
                    raise CommandFailed(f"the tensor {name} from {alias} has the wrong bytes")
                compared += len(expected)
        return compared


@contextlib.contextmanager
def member(
    control_plane: ControlPlaneOptions, transport: str | None, rank: int, count: int, library: str
) -> Iterator[Member]:
    with control_plane.agent(alias_of(rank), transport) as agent:
        yield Member(agent, rank, count, library)


def _values(rank: int) -> NDArray[np.float32]:
    """Return a member's values. They are seeded, so that every peer knows what to expect."""
    return np.random.default_rng(rank).random(SHAPE, np.float32)
