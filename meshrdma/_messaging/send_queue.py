"""Posts active messages to an alias, in order, whether or not there is a link yet."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from meshrdma._base.event_loop import uninterrupted
from meshrdma._core import Hold, Transfer
from meshrdma._errors import MeshError, StaleRegion
from meshrdma._futures.coroutines import run_as_transfer
from meshrdma._links.context import Context
from meshrdma._links.link import Link
from meshrdma._links.manager import LinkManager
from meshrdma._links.peer import Peer
from meshrdma._messaging.active_messages import ActiveMessage
from meshrdma._messaging.recipient import Recipient

_log = logging.getLogger("meshrdma")


class Deferred(NamedTuple):
    """An active message that can be built only later, on the event loop."""

    kind: int
    build: Callable[[], Coroutine[Any, Any, ActiveMessage]]
    hold: Hold | None = None  # It is released once the message has been built or withdrawn.


class _Entry:
    """A queued active message. Its recipient may be a run that this agent has not yet linked to."""

    def __init__(
        self, recipient: Recipient, am: ActiveMessage | Deferred, deadline: float | None
    ) -> None:
        self.recipient, self.key, self.deadline = recipient, (str(recipient), am[0]), deadline
        self.deferred = am if isinstance(am, Deferred) else None
        self.am = None if isinstance(am, Deferred) else _with_own_payload(am)
        self.building: asyncio.Task[None] | None = None
        self.peer: Peer | None = None  # the peer that it has been posted to
        self.transfer: Transfer | None = None  # the engine's transfer to that peer
        self.error: MeshError | None = None
        self.is_dispatched = asyncio.Event()


class SendQueue:
    """Queues messages that lack a link or are deferred, and the later ones of the same kind.

    Any thread may call `post`, `link_to` and `link_for_receives`. Only the event loop thread may
    call the rest.
    """

    def __init__(self, context: Context, link_manager: LinkManager) -> None:
        self._engine, self._event_loop = context.engine, context.event_loop
        self._link_manager, self.explain_absence = link_manager, link_manager.explain_absence
        self.queues: dict[tuple[str, int], OrderedDict[_Entry, None]] = {}  # by alias and kind

    def post(
        self,
        alias: str,
        am: ActiveMessage | Deferred,
        deadline: float | None,
        part_of: Recipient | None = None,
    ) -> Transfer:
        """Post a message now if nothing is queued ahead of it and there is a link, or queue it.

        `part_of` is the recipient of a larger delivery that the message begins. It is told the
        run, and a shutdown leaves it to that delivery to report a failure.
        """
        is_reported = part_of is None
        is_next = not isinstance(am, Deferred) and (alias, am[0]) not in self.queues
        if is_next and (link := self.link_to(alias)):
            if part_of is not None:
                part_of.peer = link.peer.core
            return self._engine.post(link.peer.core, am, deadline, is_reported)  # type: ignore[arg-type]
        entry = _Entry(part_of or Recipient(alias), am, deadline)
        self._event_loop.run_soon(lambda: self._enqueue(entry))
        return run_as_transfer(
            self._engine,
            self._event_loop,
            lambda: self._complete(entry),
            f"the message to peer {alias!r}",
            deadline=deadline,
            on_cancel=lambda: self._withdraw(entry),
            uses_memory=isinstance(am, Deferred),
            recipient=entry.recipient if is_reported else None,
            explain=lambda: self.explain_absence(alias),
        )

    def post_to_current_peer(self, alias: str, am: ActiveMessage) -> None:
        """Post a FIN or a rendezvous cancel, which would mean nothing to a later run."""
        reconciler = self._link_manager.reconcilers.get(alias)
        try:
            if reconciler is not None and reconciler.peer is not None:
                self._engine.post(reconciler.peer.core, am, None, False)
        except MeshError as error:
            _log.debug("peer %r was not told of a message's end: %s", alias, error)

    def link_to(self, alias: str) -> Link | None:
        """Return the link, if any. It may be draining, and then it parks what it is given."""
        reconciler = self._link_manager.reconcilers.get(alias)
        link = None if reconciler is None else reconciler.link
        return None if link is None or link.core.failure else link

    def link_for_receives(self, alias: str) -> None:
        """If there is no link, get one in the background for the receives that wait for it."""
        if self.link_to(alias) is None:
            self._event_loop.post(self._link_manager.relinker.for_receives, alias)

    def _enqueue(self, entry: _Entry) -> None:
        if entry.key not in self.queues:
            self._event_loop.spawn(self._flush(entry.key))
        queue = self.queues.setdefault(entry.key, OrderedDict())
        # Park the message with the last known peer, so that it keeps its place among the
        # notifications that are attached to transfers.
        reconciler = self._link_manager.reconcilers.get(entry.key[0])
        peer = reconciler.peer if reconciler else None
        if peer is not None and entry.am and (not queue or next(reversed(queue)).peer is peer):
            self._post_to(peer, entry)
        queue[entry] = None

    async def _complete(self, entry: _Entry) -> None:
        try:
            await entry.is_dispatched.wait()
        finally:
            if entry.building is not None and not entry.building.done():
                await uninterrupted(asyncio.wait([entry.building]))
            if entry.deferred is not None and entry.deferred.hold is not None:
                entry.deferred.hold.release()
        if entry.error is not None:
            raise type(entry.error)(*entry.error.args)
        assert entry.transfer is not None
        await entry.transfer

    def _post_to(self, peer: Peer, entry: _Entry) -> None:
        entry.peer, entry.transfer, entry.error = peer, None, None
        assert entry.am is not None
        try:
            entry.transfer = self._engine.post(peer.core, entry.am, entry.deadline, False)
        except MeshError as error:
            entry.error = error.with_traceback(None)

    def _withdraw(self, entry: _Entry) -> bool:
        queue = self.queues.get(entry.key, OrderedDict())
        in_time = entry in queue if entry.transfer is None else entry.transfer.cancel()
        if in_time:
            queue.pop(entry, None)
            if entry.building is not None:
                entry.building.cancel()
        return in_time

    async def _flush(self, key: tuple[str, int]) -> None:
        """Get a link and post a queue's messages in order, or fail them if there is no link."""
        queue = self.queues[key]
        while queue:
            outcome: Peer | MeshError
            try:
                outcome = (await self._link_manager.link_for_use(key[0])).peer
            except MeshError as error:
                outcome = error.with_traceback(None)
            while queue and (isinstance(outcome, MeshError) or next(iter(queue)).am):
                self._dispatch(queue.popitem(last=False)[0], outcome)
            if queue:
                first = next(iter(queue))
                first.building = self._event_loop.spawn(self._build(first, queue))
                await asyncio.wait([first.building])
        del self.queues[key]

    def _dispatch(self, entry: _Entry, outcome: Peer | MeshError) -> None:
        transfer = entry.transfer
        if isinstance(outcome, MeshError):
            if transfer is None or transfer.cancel() or _failure_of(transfer):
                entry.error = outcome
        # A message that was still parked when its peer ended has failed with StaleRegion.
        elif entry.peer is not outcome and (
            transfer is None or type(_failure_of(transfer)) is StaleRegion
        ):
            self._post_to(outcome, entry)
        if entry.peer is not None:
            entry.recipient.peer = entry.peer.core
        entry.is_dispatched.set()

    async def _build(self, entry: _Entry, queue: OrderedDict[_Entry, None]) -> None:
        assert entry.deferred is not None
        try:
            entry.am = _with_own_payload(await entry.deferred.build())
        except MeshError as error:
            queue.pop(entry, None)
            entry.error = error.with_traceback(None)
            entry.is_dispatched.set()


def _with_own_payload(am: ActiveMessage) -> ActiveMessage:
    return (*am[:3], bytes(am[3]))


def _failure_of(transfer: Transfer) -> BaseException | None:
    return transfer.exception() if transfer.done() else None
