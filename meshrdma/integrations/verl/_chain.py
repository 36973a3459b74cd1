"""The two ends of a hop in the chain that leads from the trainer through every rollout worker.

Each member has a ring of slots. It sends the next member a header for each slot that it has filled.
That member reads the slot one-sidedly and then releases it with an empty message. These are
messages and not notifications, because a `recv` fails when its peer does.
"""

import contextlib
from collections.abc import Iterator

import msgspec
import numpy as np
import torch

from meshrdma import MeshError, PeerAgent, Transfer
from meshrdma.integrations.verl._packing import MAX_HEADER_BYTES, Header

RING = "ring"
SLOTS = 4


class Downstream:
    """The member that reads this one's ring."""

    def __init__(self, agent: PeerAgent, name: str, timeout: float) -> None:
        self._agent, self._name, self._timeout = agent, name, timeout
        self._alias = ""
        self._unreleased = 0

    async def offer(self, header: Header) -> None:
        with _naming(self._name):
            if not self._alias:
                self._alias = (await self._agent.next_notification(timeout=self._timeout)).peer
            message = msgspec.msgpack.encode(header)
            await self._agent.send(self._alias, message, timeout=self._timeout)
        self._unreleased += 1

    async def wait_until_free(self, slots: int) -> None:
        with _naming(self._name):
            while SLOTS - self._unreleased < slots:
                await self._agent.recv(self._alias, bytearray(1), timeout=self._timeout)
                self._unreleased -= 1


class Upstream:
    """The member whose ring this one reads."""

    def __init__(self, agent: PeerAgent, contact: str, name: str, timeout: float) -> None:
        self._agent, self._name, self._timeout = agent, name, timeout
        self._message = np.empty(MAX_HEADER_BYTES, np.uint8)
        self._arrival: Transfer | None = None
        with _naming(name):
            self._alias = agent.connect_to(contact).wait(agent.timeout).peer_alias
            agent.notify(self._alias, b"", timeout=timeout).wait()  # This tells it our alias.

    def has_header(self) -> bool:
        """Return whether `next_header` would end without waiting."""
        return self._expect_header().done()

    async def next_header(self) -> Header:
        with _naming(self._name):
            size = await self._expect_header()
        self._arrival = None
        return msgspec.msgpack.decode(self._message[:size].data, type=Header)

    async def start_read(self, index: int, out: torch.Tensor) -> Transfer:
        with _naming(self._name):
            ring = await self._agent.remote_async(self._alias, RING, timeout=self._timeout)
            read: Transfer = ring[index, : len(out)].read(out, timeout=self._timeout)
        return read

    async def finish_read(self, read: Transfer) -> None:
        with _naming(self._name):
            await read

    async def release(self) -> None:
        with _naming(self._name):
            await self._agent.send(self._alias, b"", timeout=self._timeout)

    def _expect_header(self) -> Transfer:
        if self._arrival is None:
            self._arrival = self._agent.recv(self._alias, self._message, timeout=self._timeout)
        return self._arrival


@contextlib.contextmanager
def _naming(member: str) -> Iterator[None]:
    """Say who the peer is, since its alias means nothing to verl's users."""
    try:
        yield
    except MeshError as error:
        if isinstance(error, TimeoutError):
            remedy = "If the sync is only slow, raise engine_kwargs.meshrdma.timeout."
        else:
            remedy = "Its log may give the cause."
        error.add_note(f"The peer is {member}. {remedy}")
        raise
