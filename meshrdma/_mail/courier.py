"""Sends and receives letters. The engine does all of it but for messages that need more than a copy
on arrival, which `sending` and `receiving` see through."""

from collections.abc import Callable
from typing import Any

from meshrdma import _core
from meshrdma._core import Transfer
from meshrdma._links.context import Context
from meshrdma._links.mesh import Mesh
from meshrdma._mail import letters
from meshrdma._mail.buffers import Buffer
from meshrdma._mail.outgoing import Draft, Outgoing
from meshrdma._mail.receiving import Receiving
from meshrdma._mail.sending import Sending
from meshrdma._streams import reach


class Courier:
    """For callers' threads."""

    def __init__(self, context: Context, mesh: Mesh) -> None:
        self._context, self._mesh = context, mesh
        self._engine, self._reactor = context.engine, context.reactor
        self._tracker = context.registry.tracker
        self._outgoing = Outgoing(context, mesh)

    def post(self, alias: str, letter: letters.Letter | Draft, deadline: float | None) -> Transfer:
        self._tracker.review()
        return self._outgoing.post(alias, letter, deadline)

    def post_after(
        self, alias: str, letter: letters.Letter, stream: Any, deadline: float | None
    ) -> Transfer:
        async def write() -> letters.Letter:
            await reach(mark)
            return letter

        mark = _core.mark(stream, 0)
        return self.post(alias, letter if mark is None else Draft(letter[0], write), deadline)

    def send(self, alias: str, data: Any, stream: Any, deadline: float | None) -> Transfer:
        buffer = Buffer(data, stream, is_written=False)
        if buffer.nbytes <= _core.MAX_PAYLOAD:
            letter = self._once_ready(buffer, lambda: letters.message(buffer.view()))
            if isinstance(letter, Draft):
                letter = letter._replace(hold=buffer.hold)
            return self.post(alias, letter, deadline)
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
            receiving = Receiving(self._context, self._mesh, self._outgoing, alias, buffer)
            receiver = receiving.begin(deadline)
        self._expect(alias)
        return receiver

    def _once_ready(
        self, buffer: Buffer, write: Callable[[], letters.Letter]
    ) -> letters.Letter | Draft:
        async def write_later() -> letters.Letter:
            await reach(buffer.mark)
            if buffer.is_copy:
                await self._reactor.offload_whole(buffer.pack)
            return write()

        if buffer.mark is not None:
            return Draft(_core.MESSAGE, write_later)
        if buffer.is_copy:
            buffer.pack()
        return write()

    def _expect(self, alias: str) -> None:
        if self._outgoing.link_to(alias) is None:
            self._reactor.post(self._mesh.expect_mail, alias)
