"""Eight agents in one process: start, register, connect all to all, read from each, shut down."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np

AGENTS = 8
_BYTES = 8


class Member(Protocol):
    """One agent. `agent` has the PeerAgent API, which both contenders share."""

    agent: Any

    def connect(self, peer: str) -> Any:
        """Start connecting, and return the connection."""

    def read(self, connection: Any, local: str, remote: str, length: int) -> None:
        """Resolve the two regions, and read the start of one into the other."""


def run(start_member: Callable[[str], Member], url: str) -> dict[str, float]:
    # memory[i, i] is agent i's source, and memory[i, j] is where it receives agent j's.
    sources = np.frombuffer(os.urandom(AGENTS * _BYTES), np.uint8).reshape(AGENTS, _BYTES)
    memory = np.zeros((AGENTS, AGENTS, _BYTES), np.uint8)
    memory[range(AGENTS), range(AGENTS)] = sources

    start = time.perf_counter()
    members = [start_member(url) for _ in range(AGENTS)]
    aliases = [member.agent.alias for member in members]

    # Register before connecting, since DLSlime's TCP transport exchanges regions only in its
    # handshake.
    for member, regions in zip(members, memory, strict=True):
        for alias, region in zip(aliases, regions, strict=True):
            name = "source" if alias == member.agent.alias else f"from-{alias}"
            member.agent.register_memory_region(name, region.ctypes.data, 0, _BYTES)

    def connect_and_read(member: Member) -> None:
        peers = {alias: member.connect(alias) for alias in aliases if alias != member.agent.alias}
        for alias, connection in peers.items():
            connection.wait(timeout=60)
            member.read(connection, f"from-{alias}", "source", _BYTES)

    with ThreadPoolExecutor(AGENTS) as threads:
        list(threads.map(connect_and_read, members))
    last_read = time.perf_counter()
    for member in members:
        member.agent.shutdown()
    end = time.perf_counter()

    if not (memory == sources).all():
        raise AssertionError("mesh: a receive region does not hold its source's bytes")
    return {"mesh-up": last_read - start, "mesh-down": end - last_read}
