"""Sends and receives active messages for the public API.

The engine does all the work, except for messages that need more than one copy on arrival.
`rendezvous` and `receiving` handle those.
"""

from collections.abc import Callable
from typing import Any

from meshrdma import _core
from meshrdma._core import Transfer
from meshrdma._cuda.streams import await_events
from meshrdma._links.context import Context
from meshrdma._links.manager import LinkManager
from meshrdma._messaging import active_messages
from meshrdma._messaging.active_messages import ActiveMessage
from meshrdma._messaging.buffers import Buffer
from meshrdma._messaging.receiving import StagedReceive
from meshrdma._messaging.rendezvous import RendezvousSend
from meshrdma._messaging.send_queue import Deferred, SendQueue


class Messenger:
    """The entry point of this folder. Its methods run on the caller's thread."""

    def __init__(self, context: Context, link_manager: LinkManager) -> None:
        self._context, self._link_manager = context, link_manager
        self._engine, self._event_loop = context.engine, context.event_loop
        self._tracker = context.registry.tracker
        self._send_queue = SendQueue(context, link_manager)

    def post(self, alias: str, am: ActiveMessage | Deferred, deadline: float | None) -> Transfer:
        self._tracker.check()
        return self._send_queue.post(alias, am, deadline)

    def notify_now(self, alias: object, payload: object) -> Transfer | None:
        """Post a notification if that needs no conversion, link or queue. This is a hot path."""
        if type(alias) is not str or self._send_queue.queues or self._engine.is_inherited:
            return None
        reconciler = self._link_manager.reconcilers.get(alias)
        if reconciler is None or (link := reconciler.link) is None:
            return None
        self._tracker.check()
        return self._engine.notify(link.peer.core, link.core, payload)

    def post_after(
        self, alias: str, am: ActiveMessage, stream: Any, deadline: float | None
    ) -> Transfer:
        """Post `am` once the work that is now queued on a CUDA stream has finished."""

        async def build() -> ActiveMessage:
            await await_events(event)
            return am

        event = _core.record_events(stream, 0)
        return self.post(alias, am if event is None else Deferred(am[0], build), deadline)

    def send(self, alias: str, data: Any, stream: Any, deadline: float | None) -> Transfer:
        buffer = Buffer(data, stream, is_written=False)
        if buffer.nbytes <= _core.MAX_PAYLOAD:
            am = self._once_ready(buffer, lambda: active_messages.message(buffer.view()))
            if isinstance(am, Deferred):
                am = am._replace(hold=buffer.hold)
            transfer = self.post(alias, am, deadline)
        else:
            self._tracker.check()
            send = RendezvousSend(self._context, self._send_queue, alias, buffer)
            transfer = send.begin(lambda rts: self._once_ready(buffer, lambda: rts), deadline)
        transfer._set_nbytes(buffer.nbytes)
        return transfer

    def receive_immediate(self, alias: str, deadline: float | None) -> Transfer:
        transfer = self._engine.receive(_core.IMMEDIATE, alias, deadline)
        self._send_queue.link_for_receives(alias)
        return transfer

    def receive(self, alias: str, data: Any, stream: Any, deadline: float | None) -> Transfer:
        buffer = Buffer(data, stream, is_written=True)
        if buffer.nbytes <= _core.MAX_PAYLOAD and not buffer.is_copy:
            transfer = self._engine.receive(
                _core.MESSAGE, alias, deadline, 0, buffer.host_address, buffer.nbytes, buffer.hold
            )
        else:
            staged = StagedReceive(
                self._context, self._link_manager, self._send_queue, alias, buffer
            )
            transfer = staged.begin(deadline)
        self._send_queue.link_for_receives(alias)
        return transfer

    def _once_ready(
        self, buffer: Buffer, build: Callable[[], ActiveMessage]
    ) -> ActiveMessage | Deferred:
        """Build the active message now, or defer it while CUDA may still be writing the buffer."""

        async def build_later() -> ActiveMessage:
            await await_events(buffer.events)
            if buffer.is_copy:
                await self._event_loop.offload_uninterrupted(buffer.pack)
            return build()

        if buffer.events is not None:
            return Deferred(_core.MESSAGE, build_later)
        if buffer.is_copy:
            buffer.pack()
        return build()
