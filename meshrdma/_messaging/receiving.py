"""A `recv` that may have more to do than a copy on arrival: fetching a large message, waiting for a
CUDA stream, or unpacking into a strided tensor.

It claims its message until it has all of it, so that no later `recv` overtakes it. Its
sender is let go before the program has seen the result, so a cancel in between puts the message
back with a copy of its bytes.
"""

import asyncio
import time
from functools import partial

from meshrdma import _core
from meshrdma._core import Transfer
from meshrdma._cuda.streams import NO_WAIT, reach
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
from meshrdma._messaging.send_queue import Outgoing


class Receiving:
    """Made and begun on its caller's thread. The rest happens on the event loop."""

    def __init__(
        self,
        context: Context,
        link_manager: LinkManager,
        outgoing: Outgoing,
        alias: str,
        buffer: Buffer,
    ) -> None:
        self._engine, self._event_loop = context.engine, context.event_loop
        self._link_manager, self._outgoing = link_manager, outgoing
        self._alias, self._buffer = alias, buffer
        self._arrival = self._engine.receive(
            _core.MESSAGE, alias, None, 0, buffer.landing, buffer.nbytes, buffer.hold, True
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
        """On the thread that cancels."""
        if copy := self._arrival._fetch_rts():
            self._buffer.save_to(copy, self._arrival.wait())
        return self._arrival

    def _take(self) -> None:
        """From here on a cancel has to wait for the end, and undo it."""
        self._check_not_cancelled()
        self._is_taken = True

    def _check_not_cancelled(self) -> None:
        if self._is_cancelled:
            raise asyncio.CancelledError

    async def _complete(self) -> int:
        buffer = self._buffer
        try:
            nbytes, is_fetched = await self._receive()
            if buffer.is_copy or (not is_fetched and buffer.landing != buffer.address):
                await self._event_loop.offload_whole(lambda: buffer.unpack(nbytes))
            return nbytes
        finally:
            self._arrival.cancel()
            self._arrival._end_claim(not self._is_taken)
            buffer.hold.release()
            self._expect_more()

    async def _receive(self) -> tuple[int, bool]:
        """The size of the next message that its sender has not recalled, and if it was a ticket."""
        while True:
            try:
                nbytes: int = await self._arrival
            finally:
                self._check_not_cancelled()
            await reach(self._buffer.mark)
            if (ticket := self._arrival._rts) is None:
                self._take()
                return nbytes, False
            run, region, expires, copy = ticket
            if copy:
                self._take()
                await self._event_loop.offload_whole(partial(self._buffer.load_from, copy, nbytes))
                return nbytes, True
            try:
                await self._fetch(run, region, expires, nbytes)
                return nbytes, True
            except (RegionNotFound, StaleRegion, TransferTimeout):
                self._check_not_cancelled()
                if (successor := self._arrival._pass_claim()) is None:
                    self._take()
                    raise TransferCancelled(
                        f"peer {self._alias!r} lost the link while sending this message"
                    ) from None
                self._arrival = successor
                self._expect_more()

    async def _fetch(self, run: int, region: int, expires: float | None, nbytes: int) -> None:
        alias, buffer = self._alias, self._buffer
        reads: list[Transfer] = []

        def submit(handle: _core.RemoteRegion) -> None:
            views = [(handle, 0, buffer.address, buffer.gpu, None, (nbytes,), 1, (1,), (1,), 1)]
            reads.append(
                self._engine.submit_views(
                    _core.READ, views, None, None, None, NO_WAIT, expires, True
                )
            )

        try:
            link, (found,) = await self._link_manager.look_up(alias, [region])
            if link.peer.core.id != run:
                raise PeerUnavailable(f"peer {alias!r} restarted before its message was received")
            if isinstance(found, MeshError):
                raise found
            with link.saying_busy():
                if link.core.registers_memory:
                    await self._event_loop.offload_whole(lambda: submit(found))
                else:
                    submit(found)
                await reads[0]
        except MeshError as error:
            _check_in_time(expires)
            if isinstance(error, RegistrationError | PeerUnavailable):
                self._take()
                # Without a link the sender has failed too. Over a live one it would wait for ever.
                if (live := self._outgoing.link_to(alias)) is not None and live.peer.core.id == run:
                    self._outgoing.tell(alias, active_messages.receipt(region, str(error)))
            raise
        finally:
            await cancel_all(reads)
        _check_in_time(expires)
        self._take()
        self._outgoing.tell(alias, active_messages.receipt(region))

    def _expect_more(self) -> None:
        """Receivers that waited behind the claim were spared when the link went down."""
        if self._outgoing.link_to(self._alias) is None:
            self._link_manager.expect_mail(self._alias)


def _check_in_time(expires: float | None) -> None:
    """Past its deadline a sender has its buffer back, so what was read from it may be anything."""
    if expires is not None and time.monotonic() >= expires:
        raise TransferTimeout("the message was not read within its sender's timeout")
