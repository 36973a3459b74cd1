"""Sends and receives letters. The engine does all of it but for messages that need more than a copy
on arrival, which `sending` and `receiving` see through."""

from collections.abc import Callable
from typing import Any

from meshrdma import _core
from meshrdma._core import Transfer
from meshrdma._cuda.streams import reach
from meshrdma._links.context import Context
from meshrdma._links.manager import LinkManager
from meshrdma._messaging import active_messages
from meshrdma._messaging.buffers import Buffer
from meshrdma._messaging.receiving import Receiving
from meshrdma._messaging.rendezvous import Sending
from meshrdma._messaging.send_queue import Draft, Outgoing


class Messenger:
    """For callers' threads."""

    def __init__(self, context: Context, link_manager: LinkManager) -> None:
        self._context, self._link_manager = context, link_manager
        self._engine, self._event_loop = context.engine, context.event_loop
        self._tracker = context.registry.tracker
        self._outgoing = Outgoing(context, link_manager)

    def post(
        self, alias: str, am: active_messages.ActiveMessage | Draft, deadline: float | None
    ) -> Transfer:
        self._tracker.review()
        return self._outgoing.post(alias, am, deadline)

    def post_after(
        self, alias: str, am: active_messages.ActiveMessage, stream: Any, deadline: float | None
    ) -> Transfer:
        async def write() -> active_messages.ActiveMessage:
            await reach(mark)
            return am

        mark = _core.record_events(stream, 0)
        return self.post(alias, am if mark is None else Draft(am[0], write), deadline)

    def send(self, alias: str, data: Any, stream: Any, deadline: float | None) -> Transfer:
        buffer = Buffer(data, stream, is_written=False)
        if buffer.nbytes <= _core.MAX_PAYLOAD:
            am = self._once_ready(buffer, lambda: active_messages.message(buffer.view()))
            if isinstance(am, Draft):
                am = am._replace(hold=buffer.hold)
            return self.post(alias, am, deadline)
        self._tracker.review()
        sending = Sending(self._context, self._outgoing, alias, buffer)
        return sending.begin(lambda ticket: self._once_ready(buffer, lambda: ticket), deadline)

    def receive_immediate(self, alias: str, deadline: float | None) -> Transfer:
        receiver = self._engine.receive(_core.IMMEDIATE, alias, deadline)
        self._expect(alias)
        return receiver

    def receive(self, alias: str, data: Any, stream: Any, deadline: float | None) -> Transfer:
        buffer = Buffer(data, stream, is_written=True)
        if buffer.nbytes <= _core.MAX_PAYLOAD and not buffer.is_copy:
            receiver = self._engine.receive(
                _core.MESSAGE, alias, deadline, 0, buffer.landing, buffer.nbytes, buffer.hold
            )
        else:
            receiving = Receiving(self._context, self._link_manager, self._outgoing, alias, buffer)
            receiver = receiving.begin(deadline)
        self._expect(alias)
        return receiver

    def _once_ready(
        self, buffer: Buffer, write: Callable[[], active_messages.ActiveMessage]
    ) -> active_messages.ActiveMessage | Draft:
        async def write_later() -> active_messages.ActiveMessage:
            await reach(buffer.mark)
            if buffer.is_copy:
                await self._event_loop.offload_whole(buffer.pack)
            return write()

        if buffer.mark is not None:
            return Draft(_core.MESSAGE, write_later)
        if buffer.is_copy:
            buffer.pack()
        return write()

    def _expect(self, alias: str) -> None:
        if self._outgoing.link_to(alias) is None:
            self._event_loop.post(self._link_manager.expect_mail, alias)
