"""The sender's half of the rendezvous protocol, for messages too large for an active message.

The sender registers the buffer as an anonymous region and sends an RTS (ready to send) with the
region's id. The receiver reads the region over the link's lanes and answers with a FIN. Its half is
in `receiving`.
"""

import functools
from collections.abc import Callable

from meshrdma import _core
from meshrdma._base.event_loop import uninterrupted
from meshrdma._core import Transfer
from meshrdma._errors import MeshError, RegistrationError, TransferCancelled
from meshrdma._futures.completions import cancel_all
from meshrdma._futures.coroutines import run_as_transfer
from meshrdma._links.context import Context
from meshrdma._memory.span import Span
from meshrdma._messaging import active_messages
from meshrdma._messaging.active_messages import ActiveMessage
from meshrdma._messaging.buffers import Buffer
from meshrdma._messaging.recipient import Recipient
from meshrdma._messaging.send_queue import Deferred, SendQueue


class RendezvousSend:
    """One large `send`. Its caller's thread makes and begins it; the event loop does the rest."""

    def __init__(self, context: Context, send_queue: SendQueue, alias: str, buffer: Buffer) -> None:
        self._context, self._send_queue, self._alias = context, send_queue, alias
        span = Span(buffer.address, buffer.nbytes, False, gpu=buffer.gpu, hold=buffer.hold)
        self._region = context.registry.register_anonymous(span)
        self._fin = context.engine.receive(_core.RNDV_FIN, alias, None, self._region.id)
        self._is_over = False  # The FIN has arrived, or the send has been cancelled.
        # The RTS was never sent, though its buffer may still be being packed.
        self._is_withdrawn = False

    def begin(
        self,
        prepare: Callable[[ActiveMessage], ActiveMessage | Deferred],
        deadline: float | None,
    ) -> Transfer:
        """Send the RTS. `prepare` readies the buffer, and returns the RTS as is or deferred."""
        self._deadline, recipient = deadline, Recipient(self._alias)
        try:
            rts = prepare(active_messages.rts(self._region.id, self._region.span.nbytes))
            self._rts = self._send_queue.post(self._alias, rts, deadline, recipient)
        except MeshError:
            self._context.registry.deregister_anonymous(self._region)
            raise
        return run_as_transfer(
            self._context.engine,
            self._context.event_loop,
            self._complete,
            f"the send to peer {self._alias!r}",
            deadline=deadline,
            on_cancel=self._cancel,
            uses_memory=True,
            recipient=recipient,
            explain=functools.partial(self._send_queue.explain_absence, self._alias),
        )

    async def _complete(self) -> None:
        if not self._rts._listen(self._on_rts_done):
            self._on_rts_done(self._rts)
        try:
            failure = await self._fin
            self._is_over = True
        except TransferCancelled:
            if self._rts.done() and not self._is_over:
                self._rts.wait()  # This raises the error that made us cancel the wait for the FIN.
            return
        finally:
            self._stop_serving()
            await uninterrupted(self._deregister())
        if failure:
            reason = failure.decode(errors="replace")
            raise RegistrationError(f"peer {self._alias!r} could not fetch the message: {reason}")

    def _on_rts_done(self, rts: Transfer) -> None:
        if rts.exception() is not None:
            self._fin.cancel()

    def _cancel(self) -> bool:
        if self._fin.done() or not self._fin.cancel():
            return False
        self._stop_serving()
        return True

    def _stop_serving(self) -> None:
        """Withdraw the RTS unless the FIN has come, and give no more access to the region.

        The cancel is sent before any refusal or revocation, so the receiver knows their cause.
        """
        if not self._is_over:
            self._is_withdrawn = self._rts.cancel()
            if not self._is_withdrawn:
                self._send_queue.post_to_current_peer(
                    self._alias, active_messages.rendezvous_cancel(self._region.id)
                )
        self._is_over = True
        self._context.registry.hide_anonymous(self._region)

    async def _deregister(self) -> None:
        if self._is_withdrawn:
            await cancel_all([self._rts])
        await self._context.registry.end([self._region], self._deadline)
