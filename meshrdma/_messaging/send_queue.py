"""Posts letters by alias, in order, whether or not there is a link yet."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from meshrdma._base.event_loop import to_the_end
from meshrdma._core import Hold, Transfer
from meshrdma._errors import MeshError, StaleRegion
from meshrdma._futures.coroutines import run_as_transfer
from meshrdma._links.context import Context
from meshrdma._links.link import Link
from meshrdma._links.manager import LinkManager
from meshrdma._links.peer import Peer
from meshrdma._messaging.active_messages import ActiveMessage

_log = logging.getLogger("meshrdma")


class Draft(NamedTuple):
    """A letter that can be written only later, on the event loop."""

    kind: int
    write: Callable[[], Coroutine[Any, Any, ActiveMessage]]
    hold: Hold | None = None  # released once it has been written or withdrawn


class _Held:
    """A letter whose recipient may turn out to be a run that this agent has yet to meet."""

    def __init__(self, alias: str, am: ActiveMessage | Draft, deadline: float | None) -> None:
        self.address, self.deadline = (alias, am[0]), deadline
        self.draft = am if isinstance(am, Draft) else None
        self.am = None if isinstance(am, Draft) else _own(am)
        self.writing: asyncio.Task[None] | None = None
        self.peer: Peer | None = None
        self.transfer: Transfer | None = None  # with that run
        self.error: MeshError | None = None
        self.is_settled = asyncio.Event()


class Outgoing:
    """`post` and `link_to` are for any thread, and the rest for the event loop's."""

    def __init__(self, context: Context, link_manager: LinkManager) -> None:
        self._engine, self._event_loop = context.engine, context.event_loop
        self._link_manager = link_manager
        self._held: dict[tuple[str, int], OrderedDict[_Held, None]] = {}  # by alias and kind

    def post(
        self,
        alias: str,
        am: ActiveMessage | Draft,
        deadline: float | None,
        is_reported: bool = True,
    ) -> Transfer:
        """Without `is_reported`, a shutdown leaves it to the caller to report a failure."""
        is_next = not isinstance(am, Draft) and (alias, am[0]) not in self._held
        if is_next and (link := self.link_to(alias)):
            return self._engine.post(link.peer.core, am, deadline, is_reported)  # type: ignore[arg-type]
        held = _Held(alias, am, deadline)
        self._event_loop.run_soon(lambda: self._hold(held))
        return run_as_transfer(
            self._engine,
            self._event_loop,
            lambda: self._complete(held),
            f"the message to peer {alias!r}",
            deadline=deadline,
            on_cancel=lambda: self._withdraw(held),
            uses_memory=isinstance(am, Draft),
            recipient=alias if is_reported else None,
        )

    def tell(self, alias: str, am: ActiveMessage) -> None:
        """For news of a large message, which only the run that is known can make sense of."""
        reconciler = self._link_manager.reconcilers.get(alias)
        try:
            if reconciler is not None and reconciler.peer is not None:
                self._engine.post(reconciler.peer.core, am, None, False)
        except MeshError as error:
            _log.debug("peer %r was not told of a message's end: %s", alias, error)

    def link_to(self, alias: str) -> Link | None:
        """Perhaps one that is being replaced, which parks what it is given."""
        reconciler = self._link_manager.reconcilers.get(alias)
        link = None if reconciler is None else reconciler.link
        return None if link is None or link.core.failure else link

    def _hold(self, held: _Held) -> None:
        if held.address not in self._held:
            self._event_loop.spawn(self._release(held.address))
        queue = self._held.setdefault(held.address, OrderedDict())
        # Parked with the last known run, it keeps its place among those that follow transfers.
        run = (
            reconciler.peer
            if (reconciler := self._link_manager.reconcilers.get(held.address[0]))
            else None
        )
        if run is not None and held.am and (not queue or next(reversed(queue)).peer is run):
            self._post_to(run, held)
        queue[held] = None

    async def _complete(self, held: _Held) -> None:
        try:
            await held.is_settled.wait()
        finally:
            if held.writing is not None and not held.writing.done():
                await to_the_end(asyncio.wait([held.writing]))
            if held.draft is not None and held.draft.hold is not None:
                held.draft.hold.release()
        if held.error is not None:
            raise type(held.error)(*held.error.args)
        assert held.transfer is not None
        await held.transfer

    def _post_to(self, run: Peer, held: _Held) -> None:
        held.peer, held.transfer, held.error = run, None, None
        assert held.am is not None
        try:
            held.transfer = self._engine.post(run.core, held.am, held.deadline, False)
        except MeshError as error:
            held.error = error.with_traceback(None)

    def _withdraw(self, held: _Held) -> bool:
        queue = self._held.get(held.address, OrderedDict())
        in_time = held in queue if held.transfer is None else held.transfer.cancel()
        if in_time:
            queue.pop(held, None)
            if held.writing is not None:
                held.writing.cancel()
        return in_time

    async def _release(self, address: tuple[str, int]) -> None:
        queue = self._held[address]
        while queue:
            outcome: Peer | MeshError
            try:
                outcome = (await self._link_manager.link_for_use(address[0])).peer
            except MeshError as error:
                outcome = error.with_traceback(None)
            while queue and (isinstance(outcome, MeshError) or next(iter(queue)).am):
                self._settle(queue.popitem(last=False)[0], outcome)
            if queue:
                first = next(iter(queue))
                first.writing = self._event_loop.spawn(self._write(first, queue))
                await asyncio.wait([first.writing])
        del self._held[address]

    def _settle(self, held: _Held, outcome: Peer | MeshError) -> None:
        if isinstance(outcome, MeshError):
            if held.transfer is None or held.transfer.cancel() or _has_failed(held):
                held.error = outcome
        elif held.peer is not outcome and (held.transfer is None or _never_left(held)):
            self._post_to(outcome, held)
        held.is_settled.set()

    async def _write(self, held: _Held, queue: OrderedDict[_Held, None]) -> None:
        assert held.draft is not None
        try:
            held.am = _own(await held.draft.write())
        except MeshError as error:
            queue.pop(held, None)
            held.error = error.with_traceback(None)
            held.is_settled.set()


def _own(am: ActiveMessage) -> ActiveMessage:
    return (*am[:3], bytes(am[3]))


def _has_failed(held: _Held) -> bool:
    return held.transfer is not None and held.transfer.done() and bool(held.transfer.exception())


def _never_left(held: _Held) -> bool:
    """The end of a run fails what was parked with it in this way."""
    transfer = held.transfer
    return transfer is not None and transfer.done() and type(transfer.exception()) is StaleRegion
