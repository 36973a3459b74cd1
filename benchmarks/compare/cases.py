"""The work that every contender is given."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

KIB = 1 << 10
MIB = 1 << 20

Offsets = NDArray[np.int64]
Read = list[tuple[int, int, int]]  # the local offset, remote offset and length of each piece


@dataclass(frozen=True)
class Case:
    """One blocking call that moves `pieces` pieces of `size` bytes."""

    name: str
    direction: Literal["read", "write"]
    size: int
    pieces: int = 1
    huge_pages: bool = True

    @property
    def region(self) -> str:
        return "huge-pages" if self.huge_pages else "small-pages"

    @property
    def span(self) -> int:
        """The bytes of its region that the case ranges over, on either side."""
        return self.size if self.pieces == 1 else 2 * self.pieces * self.size

    def offsets(self) -> tuple[Offsets, Offsets]:
        """Local and remote offsets: every other slot, shuffled, so that none can be merged."""
        slots = np.arange(self.pieces, dtype=np.int64) * 2 * self.size
        generator = np.random.default_rng(self.size)
        return generator.permutation(slots), generator.permutation(slots)


class PagedCase(Case):
    """Half the heads of chosen blocks of a bf16 KV cache, read into a cache of that many heads."""

    LAYERS, BLOCKS, TOKENS, HEADS = 80, 544, 16, 8
    BLOCKS_READ, HEADS_READ = 512, 4

    @property
    def span(self) -> int:
        return self.LAYERS * 2 * self.BLOCKS * self.TOKENS * 2 * self.size

    def blocks(self) -> tuple[Offsets, Offsets]:
        generator = np.random.default_rng(0)
        here, there = (generator.permutation(self.BLOCKS)[: self.BLOCKS_READ] for _ in range(2))
        return here, there

    def offsets(self) -> tuple[Offsets, Offsets]:
        tokens = np.arange(self.span // (2 * self.size)).reshape(-1, self.BLOCKS, self.TOKENS)
        here, there = (tokens[:, blocks].ravel() * self.size for blocks in self.blocks())
        return here, 2 * there


class OvertakingCase(Case):
    """A short read that is submitted just after a long one, which repeats one piece."""

    SHORT, PIECE, REPEATS = 64 * KIB, 32 * MIB, 64

    def reads(self) -> tuple[Read, Read]:
        """The long read and the short one, which share no bytes."""
        return [(0, 0, self.PIECE)] * self.REPEATS, [(self.PIECE, self.PIECE, self.SHORT)]


class InFlightCase(Case):
    """Each piece is a read of its own, and all are submitted before the first is waited for."""

    def reads(self) -> list[Read]:
        local, remote = (side.tolist() for side in self.offsets())
        return [[(here, there, self.size)] for here, there in zip(local, remote, strict=True)]


@dataclass(frozen=True)
class ThreadsCase(Case):
    """Several threads make the blocking call on one agent."""

    threads: int = 1


PAGED_KV = PagedCase("paged-kv", "read", KIB, pieces=1_310_720)
KV_CONTIGUOUS = Case("paged-kv-contiguous", "read", PAGED_KV.size * PAGED_KV.pieces)
PAGED = (PAGED_KV, KV_CONTIGUOUS)

TINY_READ = Case("read-8B", "read", 8)
MIB_READ = Case("read-1MiB", "read", MIB)
MIB_WRITE = Case("write-1MiB", "write", MIB)
LONG_READ = Case("read-64MiB", "read", 64 * MIB)
STRIPED_READ = Case("striped-16MiB", "read", 16 * MIB)

OVER_NETWORK = (
    TINY_READ,
    MIB_READ,
    MIB_WRITE,
    LONG_READ,
    Case("write-64MiB", "write", 64 * MIB),
    Case("blocks-16KiB", "read", 16 * KIB, pieces=4096),
    Case("blocks-256B", "read", 256, pieces=4096),
)
BETWEEN_NAMESPACES = tuple(case for case in OVER_NETWORK if case is not MIB_WRITE)
ON_SAME_HOST = (
    *OVER_NETWORK,
    Case("read-64MiB-small-pages", "read", 64 * MIB, huge_pages=False),
    Case("write-64MiB-small-pages", "write", 64 * MIB, huge_pages=False),
)

REGISTER = Case("register-4KiB", "read", 4 * KIB)
NOTIFY = Case("notify", "read", 8)
IN_FLIGHT = InFlightCase("in-flight", "read", 4 * KIB, pieces=64)
IN_FLIGHT_CONTIGUOUS = Case("in-flight-contiguous", "read", IN_FLIGHT.size * IN_FLIGHT.pieces)
AFTER_COMPUTING = Case("after-computing", "read", 8)
COMPUTING_SECONDS = 2e-3
OVERTAKING = OvertakingCase("overtaking", "read", OvertakingCase.PIECE + OvertakingCase.SHORT)
THREADS = tuple(ThreadsCase(f"threads-{count}", "read", 8, threads=count) for count in (6, 64))
# Only the engines with a `FullEndpoint` run these.
AROUND_TRANSFERS = (REGISTER, NOTIFY, IN_FLIGHT, IN_FLIGHT_CONTIGUOUS, OVERTAKING)

TRANSFERS = {
    case.name: case
    for case in (*ON_SAME_HOST, *PAGED, STRIPED_READ, *AROUND_TRANSFERS, AFTER_COMPUTING, *THREADS)
}

IDLE = "idle"
MESH = "mesh"
STAR = "star"
STAR_LEAVES = (20, 200)
VLLM = "vllm"
NAMES = (*TRANSFERS, IDLE, MESH, STAR, VLLM)
