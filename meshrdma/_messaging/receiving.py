"""Carries out a `recv` that may need more than one copy on arrival.

It may have to fetch a large message by rendezvous, wait for a CUDA stream, or unpack into a strided
tensor. It claims its message until it has all the bytes, so that no later `recv` overtakes it. The
sender is released before the program has seen the result, so a cancel in between puts the message
back in the receive queue with a copy of its bytes.
"""

import asyncio
import time
from functools import partial

from meshrdma import _core
from meshrdma._core import Transfer
from meshrdma._cuda.streams import NO_WAIT, await_events
from meshrdma._errors import (
    MeshError,
    PeerUnavailable,
    RegionNotFound,
    RegistrationError,
    StaleRegion,
    TransferCancelled,
    TransferTimeout,
)
from meshrdma._futures.completions import cancel_all
from meshrdma._futures.coroutines import run_as_transfer
from meshrdma._links.context import Context
from meshrdma._links.manager import LinkManager
from meshrdma._messaging import active_messages
from meshrdma._messaging.buffers import Buffer
from meshrdma._messaging.send_queue import SendQueue


class StagedReceive:
    """One such `recv`. Its caller's thread makes and begins it; the event loop does the rest."""

    def __init__(
        self,
        context: Context,
        link_manager: LinkManager,
        send_queue: SendQueue,
        alias: str,
        buffer: Buffer,
    ) -> None:
        self._engine, self._event_loop = context.engine, context.event_loop
        self._link_manager, self._send_queue = link_manager, send_queue
        self._alias, self._buffer = alias, buffer
        self._arrival = self._engine.receive(
            _core.MESSAGE, alias, None, 0, buffer.host_address, buffer.nbytes, buffer.hold, True
        )
        self._is_cancelled = self._is_taken = False

    def begin(self, deadline: float | None) -> Transfer:
        return run_as_transfer(
            self._engine,
            self._event_loop,
            self._complete,
            f"the recv from peer {self._alias!r}, which has taken no message,",
            deadline=deadline,
            on_cancel=self._cancel,
            uses_memory=True,
            undo=(self._prepare_undo, self._buffer.hold.copy()),
        )

    def _cancel(self) -> bool:
        self._is_cancelled = not self._is_taken
        if self._is_cancelled:
            self._arrival.cancel()
        return self._is_cancelled

    def _prepare_undo(self) -> Transfer:
        """Save a fetched message so that it can be put back. This runs on the cancelling thread."""
        if copy := self._arrival._fetch_rts():
            self._buffer.save_to(copy, self._arrival.wait())
        return self._arrival

    def _take(self) -> None:
        """Commit to this message. From here on, a cancel must wait for the end and then undo it."""
        self._check_not_cancelled()
        self._is_taken = True

    def _check_not_cancelled(self) -> None:
        if self._is_cancelled:
            raise asyncio.CancelledError

    async def _complete(self) -> int:
        buffer = self._buffer
        try:
            nbytes, is_fetched = await self._receive_next()
            if buffer.is_copy or (not is_fetched and buffer.host_address != buffer.address):
                await self._event_loop.offload_uninterrupted(lambda: buffer.unpack(nbytes))
            return nbytes
        finally:
            self._arrival.cancel()
            self._arrival._end_claim(not self._is_taken)
            buffer.hold.release()
            # The receives behind our claim outlive a link that goes down.
            self._send_queue.link_for_receives(self._alias)

    async def _receive_next(self) -> tuple[int, bool]:
        """Receive the next message that its sender has not cancelled.

        Returns its size, and whether it came by rendezvous.
        """
        while True:
            try:
                nbytes: int = await self._arrival
            finally:
                self._check_not_cancelled()
            await await_events(self._buffer.events)
            if (rts := self._arrival._rts) is None:
                self._take()
                return nbytes, False
            peer_id, region, expires, copy = rts
            if copy:  # An earlier `recv` fetched the message, and was then cancelled.
                self._take()
                await self._event_loop.offload_uninterrupted(
                    partial(self._buffer.load_from, copy, nbytes)
                )
                return nbytes, True
            try:
                await self._fetch(peer_id, region, expires, nbytes)
                return nbytes, True
            except (RegionNotFound, StaleRegion, TransferTimeout):
                self._check_not_cancelled()
                if (successor := self._arrival._pass_claim()) is None:
                    self._take()
                    raise TransferCancelled(
                        f"peer {self._alias!r} lost the link while sending this message"
                    ) from None
                self._arrival = successor
                self._send_queue.link_for_receives(self._alias)

    async def _fetch(self, peer_id: int, region: int, expires: float | None, nbytes: int) -> None:
        """Read a large message from the sender's region, and answer with a FIN."""
        alias, buffer = self._alias, self._buffer
        reads: list[Transfer] = []

        def submit(handle: _core.RemoteRegion) -> None:
            views = [(handle, 0, buffer.address, buffer.gpu, None, (nbytes,), 1, (1,), (1,))]
            reads.append(
                self._engine.submit_views(
                    _core.READ, views, None, None, None, NO_WAIT, expires, None, True
                )
            )

        try:
            link, (found,) = await self._link_manager.look_up(alias, [region])
            if link.peer.core.id != peer_id:
                raise PeerUnavailable(f"peer {alias!r} restarted before its message was received")
            if isinstance(found, MeshError):
                raise found
            with link.reporting_busy():
                if link.core.registers_memory:
                    await self._event_loop.offload_uninterrupted(lambda: submit(found))
                else:
                    submit(found)
                await reads[0]
        except MeshError as error:
            _check_in_time(expires)
            if isinstance(error, RegistrationError | PeerUnavailable):
                self._take()
                # Without a link the send has failed too. Over a live link it would wait for ever,
                # so tell the sender.
                live = self._send_queue.link_to(alias)
                if live is not None and live.peer.core.id == peer_id:
                    self._send_queue.post_to_current_peer(
                        alias, active_messages.fin(region, str(error))
                    )
            raise
        finally:
            await cancel_all(reads)
        _check_in_time(expires)
        self._take()
        self._send_queue.post_to_current_peer(alias, active_messages.fin(region))


def _check_in_time(expires: float | None) -> None:
    """Raise after the sender's deadline, since it may have reused its buffer during our read."""
    if expires is not None and time.monotonic() >= expires:
        raise TransferTimeout("the message was not read within its sender's timeout")
