"""Takes the C engine's events off its queue, and passes each to the link or peer it concerns."""

import logging

from meshrdma import _core
from meshrdma._errors import PeerUnavailable
from meshrdma._links.context import Context
from meshrdma._links.link import Link
from meshrdma._links.open_links import OpenLinks
from meshrdma._links.reconciler import Reconciler
from meshrdma._links.reconciler_table import ReconcilerTable
from meshrdma._links.relink import Relinker

_log = logging.getLogger("meshrdma")

_EVENTS_PER_TURN = 256


class EventRouter:
    """Only the event loop thread may use it. It runs when the engine's descriptor is readable."""

    def __init__(
        self, context: Context, table: ReconcilerTable, links: OpenLinks, relinker: Relinker
    ) -> None:
        self._context, self._table, self._links, self._relinker = context, table, links, relinker

    def dispatch(self) -> bool:
        """Handle a limited number of events, and return whether there may be more."""
        for _ in range(_EVENTS_PER_TURN):
            if (event := self._context.engine.next_event()) is None:
                return False
            kind, subject, detail, payload = event  # `subject` is the id of a link or a peer.
            if kind == _core.EVENT_DONE:
                continue  # `next_event` has already called the transfer's listeners.
            if kind == _core.EVENT_INBOX_FULL:
                _log.warning(
                    "refusing what peer %r and others send: this agent holds as many unread %s as "
                    "MESHRDMA_UNREAD_MIB allows",
                    *(payload.decode(), ("notifications", "immediates", "messages")[detail]),
                )
            elif subject in self._links.by_id:
                self._on_link_event(kind, *self._links.by_id[subject], detail, payload)
            elif (reconciler := self._table.by_peer_id.get(subject)) is not None:
                if (peer := reconciler.peer) is None or peer.core.id != subject:
                    continue  # The event is about an earlier run.
                if kind == _core.EVENT_REVOKED:
                    peer.forget(detail)
                else:  # EVENT_PARKED
                    self._relinker.for_parked(peer.alias)
        return True

    def _on_link_event(
        self, kind: int, reconciler: Reconciler, link: Link, detail: int, payload: bytes
    ) -> None:
        if kind == _core.EVENT_MESSAGE:
            if link.core.failure is None:
                link.receive(payload)
        elif kind == _core.EVENT_RELEASED:
            link.note_released(detail)
        elif kind == _core.EVENT_LINK_DOWN:
            reason = payload.decode(errors="replace")
            if detail and link is reconciler.link and not link.is_draining:  # Neither end meant it.
                self._table.failures.add(reconciler.alias, link.choice.transport, reason)
            reconciler.note_link_down(link, reason)
            self._context.event_loop.spawn(self._links.remove_when_quiesced(link))
            self._relinker.for_retentions(link.peer)
            if link.is_draining:  # The link is being replaced, so receives go on waiting.
                self._relinker.for_receives(reconciler.alias)
            elif link.was_attached:
                self._context.engine.fail_receives(reconciler.alias, PeerUnavailable(reason))
        else:  # MESH_EVENT_NEEDS_STAGING
            link.peer.needs_staging = True
            link.renew("a transfer has memory that the NICs cannot reach")
