"""Keeps the two ends in step while a transport builds a link's lanes.

Both ends try the same transports in the same order, which `_transports/selection.py` decides.
"""

import asyncio
import contextlib
import errno
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Self

import msgspec

from meshrdma import _core
from meshrdma._base.event_loop import EventLoop
from meshrdma._base.shortage import shortage_behind
from meshrdma._errors import MeshError, PeerUnavailable, TransportUnavailable
from meshrdma._wireup.auth import Handshake
from meshrdma._wireup.channel import decode
from meshrdma._wireup.listener import Listener
from meshrdma._wireup.protocol import Failure, LinkRequest, Step


@dataclass(frozen=True)
class BuiltLink:
    """The result of a transport's set-up: a C link that has its lanes and is ready to start."""

    core: _core.Link
    rails: list[tuple[str, str]]  # for each rail, this end's NIC and the peer's
    width: int  # how many lanes share a large transfer, on each rail
    note: str | None = None  # anything that makes the link slower than it could be
    is_degraded: bool = False  # A probe failed, and a later one might add a rail or raise an MTU.
    is_same_host: bool = False  # It uses no network, so `qp_num` and NIC changes do not affect it.
    is_encrypted: bool = False  # The lanes use TLS.
    uses_ib_port: bool = False  # It depends on the `ib_port` of the connection specs.
    mtu_lost: int = 0  # how many bytes its rails' MTUs lie below those of their ports, in all


class _Declined(TransportUnavailable):
    """A failure that both ends know of already, so that neither has to tell the other."""


class _Postponed(PeerUnavailable):
    """A failure that may pass, and that both ends know of.

    It ends the negotiation, since a link on the next transport would stay slower for good.
    """


@dataclass(frozen=True)
class Setup:
    """What a transport needs in order to build its lanes.

    `mine` and `theirs` are the two ends' link requests. Both ends run the same steps.
    """

    handshake: Handshake
    mine: LinkRequest
    peer: _core.Peer
    event_loop: EventLoop
    listener: Listener

    @property
    def theirs(self) -> LinkRequest:
        return self.handshake.request

    @property
    def width(self) -> int:
        """The number of lanes on each rail that the connection specs ask for."""
        return max(self.mine.spec.qp_num, self.theirs.spec.qp_num)

    @property
    def needs_staging(self) -> bool:
        """Whether either end has had a transfer of memory that a NIC cannot reach."""
        return self.mine.needs_staging or self.theirs.needs_staging

    def params(self, transport: str, model: Any) -> tuple[Any, Any]:
        """Decode this end's and the peer's parameters for a transport, in that order."""
        mine, theirs = self.mine.params[transport], self.theirs.params[transport]
        return decode(mine, model), decode(theirs, model)

    def decline(self, reason: str) -> TransportUnavailable:
        """Return the error to raise when both ends give up for a reason that both can see."""
        return _Declined(reason)

    async def exchange(self, mine: object = None, model: Any = None) -> Any:
        """Send the peer a value and return the peer's. Raises if the peer's set-up has failed."""
        await self.handshake.channel.send(Step(msgspec.Raw(msgspec.msgpack.encode(mine))))
        return decode(await self.receive_step(), model)

    async def receive_step(self) -> msgspec.Raw:
        step: Step | Failure = await self.handshake.channel.receive(Step | Failure)
        if isinstance(step, Failure):
            kind = _Postponed if step.kind == _Postponed.__name__ else _Declined
            raise kind(f"at {self.handshake.alias!r}, {step.message}")
        return step.body

    async def attempt(self, establish: Callable[[Self], Awaitable[BuiltLink]]) -> BuiltLink:
        """Run a transport's set-up, and keep both ends in step wherever it fails."""
        try:
            lanes = await establish(self)
        except (_Declined, _Postponed):
            raise
        except (MeshError, OSError, MemoryError) as error:
            shortage = shortage_behind(error)
            kind = _Postponed if shortage or _may_pass(error) else _Declined
            reason = str(shortage or error) or "a step of the set-up timed out"
            # The Failure takes the place of our next exchange. If the channel is broken this
            # raises, which rightly ends the whole negotiation.
            await self.handshake.channel.send(Failure(kind.__name__, reason))
            with contextlib.suppress(_Declined):  # The peer has failed in the same step.
                await self.receive_step()
            raise kind(reason) from error
        try:
            await self.exchange()
        except (MeshError, OSError, asyncio.CancelledError):
            lanes.core.close("its set-up failed", "")
            raise
        return lanes


def _may_pass(error: Exception) -> bool:
    """Whether a socket was slow, or was cut or altered on the way. TLS gives EBADMSG for that."""
    was_altered = isinstance(error, OSError) and error.errno == errno.EBADMSG
    return was_altered or isinstance(error, TimeoutError | ConnectionResetError | BrokenPipeError)
