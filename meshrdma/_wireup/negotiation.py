"""Picks a transport for a meeting: both ends try the same candidates in the same order."""

import asyncio
from dataclasses import dataclass
from typing import Any

import msgspec

from ctrlplane._schema.models import ConnectionSpec
from meshrdma import _core
from meshrdma._base.event_loop import EventLoop
from meshrdma._errors import MeshError, TransportUnavailable
from meshrdma._wireup.auth import Handshake
from meshrdma._wireup.channel import decode
from meshrdma._wireup.listener import Listener
from meshrdma._wireup.protocol import Failure, LinkRequest, Step


@dataclass(frozen=True)
class Lanes:
    """A transport's work: a link that has its lanes and is ready to start."""

    core: _core.Link
    rails: list[tuple[str, str]]  # this end's NIC and the peer's
    width: int  # how many lanes share a large transfer, on each rail
    note: str | None = None  # anything that makes it slower than it could be
    is_degraded: bool = False  # a probe failed, and a later one might add a rail


@dataclass(frozen=True)
class Choice:
    transport: str
    lanes: Lanes
    passed_over: dict[str, str]  # why each better transport is not in use
    is_degraded: bool  # trying again later might give something better


class _Declined(TransportUnavailable):
    """A reason that both ends know already."""


class Setup:
    """What a transport gets in order to build its lanes. Both ends run the same steps."""

    def __init__(
        self,
        handshake: Handshake,
        mine: LinkRequest,
        peer: _core.Peer,
        event_loop: EventLoop,
        listener: Listener,
    ) -> None:
        self.handshake = handshake
        self.mine, self.theirs = mine, handshake.request
        self.peer = peer
        self.event_loop = event_loop
        self.listener = listener

    @property
    def width(self) -> int:
        return max(self.mine.spec.qp_num, self.theirs.spec.qp_num)

    def params_by_transport(self, transport: str, model: Any) -> tuple[Any, Any]:
        """This end's and the peer's."""
        return decode(self.mine.params_by_transport[transport], model), decode(
            self.theirs.params_by_transport[transport], model
        )

    def decline(self, reason: str) -> TransportUnavailable:
        """The error to raise when both ends reach the same verdict from what both know."""
        return _Declined(reason)

    async def exchange(self, mine: object = None, model: Any = None) -> Any:
        """Give the peer a value and get its counterpart. Raises if its set-up has failed."""
        await self.handshake.channel.send(Step(msgspec.Raw(msgspec.msgpack.encode(mine))))
        step = await self.handshake.channel.receive(Step | Failure)
        if isinstance(step, Failure):
            raise _Declined(f"at {self.handshake.alias!r}, {step.message}")
        return decode(step.body, model)

    async def attempt(self, establish: Any) -> Lanes:
        """Run a transport's set-up, and keep both ends in step wherever it fails."""
        try:
            lanes: Lanes = await establish(self)
        except _Declined:
            raise
        except (MeshError, OSError) as error:
            reason = str(error) or type(error).__name__
            # This stands in for our next exchange. On a broken channel it raises, as it should.
            await self.handshake.channel.send(Failure("TransportUnavailable", reason))
            await self.handshake.channel.receive(Step | Failure)
            raise TransportUnavailable(reason) from error
        try:
            await self.exchange()
        except (MeshError, OSError, asyncio.CancelledError):
            lanes.core.close("its set-up failed", "")
            raise
        return lanes


def demanded_transport(alias: str, mine: LinkRequest, theirs: LinkRequest) -> str | None:
    """The one transport that the two wishes leave, if they narrow it down."""
    demands = {_demand(mine.spec, mine, theirs), _demand(theirs.spec, theirs, mine)} - {None}
    if len(demands) > 1:
        raise TransportUnavailable(
            f"this agent and peer {alias!r} asked for different transports in connect_to: "
            + " and ".join(sorted(map(str, demands)))
        )
    return demands.pop() if demands else None


def _demand(spec: ConnectionSpec, asker: LinkRequest, other: LinkRequest) -> str | None:
    names_rdma_nic = spec.local_device not in (None, asker.interface) or spec.peer_device not in (
        None,
        other.interface,
    )
    return spec.transport or ("rdma" if names_rdma_nic else None)
