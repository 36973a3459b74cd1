"""Holds a reconciler for each alias that is in use, and forgets the others so as to stay small."""

import collections
import contextlib
from collections.abc import Iterator
from typing import TypeVar

from ctrlplane._schema.models import LinkReport
from meshrdma._control.publisher import LINK_REPORT_DELAY
from meshrdma._errors import MeshError, StaleRegion
from meshrdma._links import wait_for_link
from meshrdma._links.contact_book import ContactBook, qualified_alias
from meshrdma._links.context import Context
from meshrdma._links.failures import LinkFailures
from meshrdma._links.link import Link
from meshrdma._links.reconciler import Observer, Reconciler
from meshrdma._links.refusals import Refusals
from meshrdma._wireup.auth import Handshake
from meshrdma._wireup.cards import Card

T = TypeVar("T")

_ALIASES_REMEMBERED = 16_384
_DEPARTED_PEERS_AWAITED = 1024


class ReconcilerTable:
    """An agent's reconcilers.

    Only the event loop thread may use it, though any thread may copy `by_alias` and `reports`.
    """

    def __init__(self, context: Context, observer: Observer) -> None:
        self.by_alias: dict[str, Reconciler] = {}
        self.by_peer_id: dict[int, Reconciler] = {}  # by the id of the latest linked C peer
        self.reports: dict[str, LinkReport] = {}  # what heartbeats tell the control plane
        self.failures = LinkFailures()
        self.contacts = ContactBook(self.by_alias, context.presence.has_control_plane)
        self.refusals = Refusals()
        self.closed_by: MeshError | None = None
        # The next two outlive an alias's reconciler. They keep the latest aliases, oldest first.
        self.ever_linked: dict[str, None] = {}
        self._disconnected_runs: dict[str, str] = {}
        self._departed: dict[Reconciler, None] = {}  # those still declared, oldest first
        self._users: collections.Counter[str] = collections.Counter()
        self._context, self._observer = context, observer

    def check_open(self) -> None:
        if self.closed_by is not None:
            raise type(self.closed_by)(str(self.closed_by))

    def get_or_create(self, alias: str) -> Reconciler:
        self.check_open()
        if alias not in self.by_alias:
            reconciler = self.by_alias[alias] = Reconciler(
                self._context, alias, self._observer, self.contacts, self.refusals
            )
            reconciler.was_known = alias in self.ever_linked
            reconciler.disconnected_run = self._disconnected_runs.pop(alias, None)
        return self.by_alias[alias]

    def alias_for(self, card: Card) -> str:
        """Return the alias that a contact's run has or will get.

        A link by contact and a link through the control plane never share an alias. The two ends
        thus agree on which link a new one replaces, even where two runs have both.
        """
        if (alias := self.contacts.alias_of(card.id)) is not None:
            return alias
        holder = self.by_alias.get(card.alias)
        is_taken = card.alias == self._context.identity.alias or (
            holder is not None and (holder.run is not None or holder.is_attempting)
        )
        if is_taken or not self.contacts.may_have_own_alias(card):
            return qualified_alias(card.alias, card.id)
        return card.alias

    def alias_of_dialler(self, handshake: Handshake) -> str:
        if handshake.card is not None:
            return self.alias_for(handshake.card)
        if self.contacts.get(handshake.alias) is None:
            return handshake.alias
        # A contact has this made-up alias, and the run's own contact may get the form with one "@".
        return qualified_alias(f"{handshake.alias}@", handshake.run)

    def aliases_of(self, run: str) -> set[str]:
        aliases = {alias for alias, reconciler in self.by_alias.items() if reconciler.run == run}
        return aliases | self.contacts.aliases_of(run)

    @contextlib.contextmanager
    def using(self, alias: str) -> Iterator[Reconciler]:
        """Yield the alias's reconciler, which is not forgotten during the block."""
        reconciler = self.get_or_create(alias)
        self._users[alias] += 1
        try:
            yield reconciler
        finally:
            self._users[alias] -= 1
            if not self._users[alias]:
                del self._users[alias]
            self.note_unused(reconciler)

    def note_unused(self, reconciler: Reconciler) -> None:
        """A use has ended, such as a parked transfer, so a departed peer may now be forgotten."""
        self._observer.reconciler_changed(reconciler)

    async def link_for_use(self, alias: str) -> Link:
        with self.using(alias) as reconciler:
            return await wait_for_link.link_for_use(reconciler)

    def note_link_started(self, reconciler: Reconciler, link: Link) -> None:
        self.by_peer_id = {key: it for key, it in self.by_peer_id.items() if it is not reconciler}
        self.by_peer_id[link.peer.core.id] = reconciler
        _remember(self.ever_linked, reconciler.alias, None)

    def update_report(self, reconciler: Reconciler) -> None:
        alias, report = reconciler.alias, reconciler.report
        if self.by_alias.get(alias) is reconciler and report != self.reports.get(alias):
            if report is None:
                del self.reports[alias]
            else:
                self.reports[alias] = report
            self._context.presence.report_soon(LINK_REPORT_DELAY)

    def forget_if_unused(self, reconciler: Reconciler) -> None:
        if reconciler.is_attempting or self._users[reconciler.alias] or self.closed_by:
            return
        reconciler.drop_idle_spec()
        self._note_departure(reconciler)
        self.update_report(reconciler)
        is_in_use = reconciler.has_any_spec or reconciler.link
        if not is_in_use and self.by_alias.get(reconciler.alias) is reconciler:
            self._forget(reconciler)

    def _note_departure(self, reconciler: Reconciler) -> None:
        """Limit how many declared connections await a restart, as most peers never come back."""
        if not (reconciler.spec and reconciler.has_linked) or reconciler.record or reconciler.link:
            self._departed.pop(reconciler, None)
            return
        self._departed[reconciler] = None
        if len(self._departed) > _DEPARTED_PEERS_AWAITED:
            del self._departed[oldest := next(iter(self._departed))]
            oldest.drop_idle_spec(even_if_declared=True)
            self._observer.reconciler_changed(oldest)

    def _forget(self, reconciler: Reconciler) -> None:
        """Forget it, unless parked transfers or the program's handles could use a new link."""
        if (peer := reconciler.peer) is not None:
            if peer.core.has_parked:
                return
            post, on_changed = self._context.event_loop.post, self._observer.reconciler_changed
            peer.drop_cache(lambda _: post(on_changed, reconciler))
            if list(peer.handles.values()):  # len() may still count a handle that is being freed.
                return
            self.by_peer_id.pop(peer.core.id, None)
            peer.end(StaleRegion(f"peer {reconciler.alias!r} has unregistered it, or has left"))
        del self.by_alias[reconciler.alias]
        if reconciler.disconnected_run is not None:
            _remember(self._disconnected_runs, reconciler.alias, reconciler.disconnected_run)


def _remember(table: dict[str, T], alias: str, value: T) -> None:
    table.pop(alias, None)
    table[alias] = value
    if len(table) > _ALIASES_REMEMBERED:
        del table[next(iter(table))]
