"""A message too large for a letter. It waits in a region without a name, and its letter is a
ticket. The receiver reads the region over the link's data lanes, and answers with a receipt."""

from collections.abc import Callable

from meshrdma import _core
from meshrdma._base.event_loop import to_the_end
from meshrdma._core import Transfer
from meshrdma._errors import MeshError, RegistrationError, TransferCancelled
from meshrdma._futures.completions import cancel_all
from meshrdma._futures.coroutines import run_as_transfer
from meshrdma._links.context import Context
from meshrdma._memory.span import Span
from meshrdma._messaging import active_messages
from meshrdma._messaging.buffers import Buffer
from meshrdma._messaging.send_queue import Draft, Outgoing


class Sending:
    """Made and begun on its caller's thread. The rest happens on the event loop."""

    def __init__(self, context: Context, outgoing: Outgoing, alias: str, buffer: Buffer) -> None:
        self._context, self._outgoing, self._alias = context, outgoing, alias
        span = Span(buffer.address, buffer.nbytes, False, gpu=buffer.gpu, hold=buffer.hold)
        self._loan = context.registry.lend(span)
        self._receipt = context.engine.receive(_core.RNDV_FIN, alias, None, self._loan.id)
        self._is_settled = False  # the receiver has answered, or has been told not to
        self._is_withdrawn = False  # the ticket never left, though its draft may still be packing

    def begin(
        self,
        prepare: Callable[[active_messages.ActiveMessage], active_messages.ActiveMessage | Draft],
        deadline: float | None,
    ) -> Transfer:
        """`prepare` readies the buffer, and gives the ticket back or a draft of it."""
        self._deadline = deadline
        try:
            ticket = prepare(active_messages.ticket(self._loan.id, self._loan.span.nbytes))
            self._rts = self._outgoing.post(self._alias, ticket, deadline, False)
        except MeshError:
            self._context.registry.take_back(self._loan)
            raise
        return run_as_transfer(
            self._context.engine,
            self._context.event_loop,
            self._complete,
            f"the send to peer {self._alias!r}",
            deadline=deadline,
            on_cancel=self._cancel,
            uses_memory=True,
            recipient=self._alias,
        )

    async def _complete(self) -> None:
        if not self._rts._listen(self._on_ticket):
            self._on_ticket(self._rts)
        try:
            complaint = await self._receipt
            self._is_settled = True
        except TransferCancelled:
            if self._rts.done() and not self._is_settled:
                self._rts.wait()  # which raises what has cancelled the receipt
            return
        finally:
            self._recall()
            await to_the_end(self._take_back())
        if complaint:
            reason = complaint.decode(errors="replace")
            raise RegistrationError(f"peer {self._alias!r} could not fetch the message: {reason}")

    def _on_ticket(self, ticket: Transfer) -> None:
        if ticket.exception() is not None:
            self._receipt.cancel()

    def _cancel(self) -> bool:
        if self._receipt.done() or not self._receipt.cancel():
            return False
        self._recall()
        return True

    def _recall(self) -> None:
        """The recall goes ahead of any refusal or revocation, so the receiver knows the cause."""
        if not self._is_settled:
            self._is_withdrawn = self._rts.cancel()
            if not self._is_withdrawn:
                self._outgoing.tell(self._alias, active_messages.recall(self._loan.id))
        self._is_settled = True
        self._context.registry.stop_granting([self._loan])

    async def _take_back(self) -> None:
        if self._is_withdrawn:
            await cancel_all([self._rts])
        await self._context.registry.end([self._loan], self._deadline)
