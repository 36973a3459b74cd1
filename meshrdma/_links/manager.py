"""The entry point through which the rest of the agent uses links."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from ctrlplane._schema.limits import MAX_SPECS
from ctrlplane._schema.models import AgentRecord, ConnectionSpec, WatchBatch
from meshrdma import _core
from meshrdma._errors import MeshError, PeerUnavailable, TransferTimeout
from meshrdma._futures.callbacks import Callbacks
from meshrdma._links import absence, publication, vetting, wait_for_link
from meshrdma._links.context import Context
from meshrdma._links.events import EventRouter
from meshrdma._links.link import Found, Link
from meshrdma._links.open_links import OpenLinks
from meshrdma._links.peer import Peer
from meshrdma._links.peer_events import PeerEvents
from meshrdma._links.reconciler import BURST_TIME, Reconciler
from meshrdma._links.reconciler_table import ReconcilerTable
from meshrdma._links.relink import Relinker
from meshrdma._wireup.auth import Handshake
from meshrdma._wireup.cards import Card

T = TypeVar("T")

_LOOKUP_TRIES = 4


class LinkManager:
    """Connects the parts of this folder, and takes requests by alias.

    Only the event loop thread may use it, though any thread may call `busy_at`,
    `declare_soon` and `declared_alias`, and may read `contacts`, `declaring`, `reconcilers`,
    `reports` and `failures`.
    """

    def __init__(self, context: Context, callbacks: Callbacks) -> None:
        self._context = context
        self._declared_at = 0.0
        # These aliases are declared, but have no reconciler yet. Read this before `reconcilers`.
        self.declaring: set[str] = set()
        self._table, self._links = ReconcilerTable(context, self), OpenLinks(context)
        self.reconcilers, self.reports = self._table.by_alias, self._table.reports
        self.failures = self._table.failures
        self.link_for_use, self.contacts = self._table.link_for_use, self._table.contacts
        self._follower = vetting.Follower(context, self.reconcilers)
        self.relinker = Relinker(context, self._table)
        self.events = EventRouter(context, self._table, self._links, self.relinker)
        self.peer_events = PeerEvents(callbacks, self._linked_run, self._present_run)

    def start(self) -> None:
        context = self._context
        context.event_loop.loop.add_reader(context.engine.fileno(), self.events.dispatch)
        context.listener.serve(context.event_loop, context.identity, self._admit)

    def observe(self, batch: WatchBatch) -> None:
        """Pass a batch of the control plane's watch to the reconcilers that it concerns."""
        if self._table.closed_by is not None:
            return
        if batch.snapshot:
            for alias in self.reconcilers.keys() - {view.alias for view in batch.views}:
                self.reconcilers[alias].note_unwatched()
        for view in batch.views:
            if view.spec or view.from_topology or view.alias in self.reconcilers:
                reconciler = self._table.get_or_create(view.alias)
                reconciler.is_in_watch = True
                reconciler.set_topology_spec(view.from_topology)
                reconciler.observe(view.record, view.spec)
        self.peer_events.observe(batch)

    def declare_soon(self, alias: str, spec: ConnectionSpec) -> None:
        """Declare a connection, and wait for the event loop only if the caller could tell.

        A first declaration cannot fail, or change a link. Not waiting for it lets the program's
        next declarations share its request to the control plane.
        """
        event_loop = self._context.event_loop
        is_known = alias in self.reconcilers or self.contacts.get(alias) is not None
        if is_known or len(self.declaring) + len(self.reconcilers) >= MAX_SPECS // 2:
            event_loop.run_soon(lambda: self.declare(alias, spec))
        else:
            self.declaring.add(alias)
            event_loop.post(self._declare_first, alias, spec)

    def _declare_first(self, alias: str, spec: ConnectionSpec) -> None:
        if self._table.closed_by is None:
            self._context.registry.listing.publish()  # The regions can share the spec's request.
            self.declare(alias, spec)
        self.declaring.discard(alias)

    def declare(self, alias: str, spec: ConnectionSpec) -> None:
        last, self._declared_at = self._declared_at, time.monotonic()
        with self._table.using(alias) as reconciler:
            is_soon_after = self._declared_at - last < BURST_TIME
            reconciler.is_in_burst = is_soon_after or len(self.declaring) > 1
            reconciler.declare(spec)
            reconciler.use_contact()

    def declare_contact(self, card: Card, spec: ConnectionSpec) -> str:
        """Declare a connection to the run that a contact names, and return its alias."""
        with self._table.using(self._table.alias_for(card)) as reconciler:
            if reconciler.contact is None:
                reconciler.meet(card)
            reconciler.declare(spec)
            reconciler.use_contact()
            return reconciler.alias

    def declared_alias(self, card: Card, spec: ConnectionSpec) -> str | None:
        """Return the alias of a contact for which `declare_contact` has nothing to do."""
        alias = self.contacts.alias_of(card.id)
        if alias is None or (reconciler := self.reconcilers.get(alias)) is None:
            return None
        is_kept_up = reconciler.active_contact and not reconciler.has_lasting_error
        return alias if is_kept_up and reconciler.spec == spec else None

    async def await_link(self, alias: str, is_contact: bool, timeout: float | None) -> None:
        """Wait for a link to the alias. `is_contact` says that a contact was given that alias."""
        if is_contact and self.contacts.get(alias) is None:
            raise PeerUnavailable(f"the contact of {alias!r} is forgotten; call connect_to again")
        with self._table.using(alias) as reconciler:
            await wait_for_link.link_as_declared(reconciler, timeout)

    def explain_absence(self, alias: str) -> str:
        return absence.explain(self.reconcilers.get(alias))

    async def finish_by(
        self, deadline: float, alias: str, work: Callable[[], Awaitable[T]], if_late: str
    ) -> T:
        """Do work that needs a link, or raise TransferTimeout and say why there is none."""
        with self._table.using(alias):  # Its reconciler knows why, even after the work's cancel.
            try:
                async with asyncio.timeout_at(deadline) as limit:
                    with absence.calling_ahead(deadline, lambda: self.explain_absence(alias)):
                        return await work()
            except TimeoutError:
                if not limit.expired():
                    raise
                raise TransferTimeout(if_late + self.explain_absence(alias)) from None

    async def look_up(self, alias: str, keys: Sequence[str | int]) -> tuple[Link, list[Found]]:
        """Ask a peer for regions by name or id. Also returns the link that answered."""
        with self._table.using(alias) as reconciler:
            for retries_left in reversed(range(_LOOKUP_TRIES)):
                link = await wait_for_link.link_for_use(reconciler)
                try:
                    found = await link.look_up(keys)
                    break
                except PeerUnavailable:
                    # Try again if the link has closed: it was replaced, or the peer has restarted.
                    if link.core.failure is None or not retries_left:
                        raise
        return link, found

    async def resolve(self, alias: str, names: list[str]) -> dict[str, _core.RemoteRegion]:
        """Return a handle for each name, or raise the error of the first that has none."""
        _, found = await self.look_up(alias, names)
        handles = {}
        for name, result in zip(names, found, strict=True):
            if isinstance(result, MeshError):
                raise result
            handles[name] = result
        return handles

    async def ask_to_publish(self, record: AgentRecord) -> None:
        """Wait until the control plane lists that run's regions as they are now."""
        reconciler = self.reconcilers.get(record.alias)
        await publication.ask(self._context, record, reconciler.link if reconciler else None)

    async def disconnect(self, alias: str) -> None:
        """Close every link to the alias's run, and refuse that run until `declare` is called."""
        with self._table.using(alias) as reconciler:
            if reconciler.healthy_link is None:
                await wait_for_link.refresh(reconciler)
            aliases = {alias}
            if (run := reconciler.run) is not None:
                self._table.refusals.add(run)
                aliases |= self._table.aliases_of(run)
            for name in aliases:
                with self._table.using(name) as each:
                    each.disconnected_run = run
                    each.disconnect("this agent disconnected it", "it has disconnected this agent")
        await self._links.until_quiesced(aliases)

    def revoke(self, regions: list[int], are_named: bool, expires: float | None) -> Awaitable[None]:
        """Make every peer, and every queued transfer of ours, release withdrawn regions."""
        if are_named:  # No transfer of ours uses an anonymous region.
            for reconciler in self.reconcilers.values():
                if reconciler.peer is not None:
                    reconciler.peer.core.purge()
        return self._links.revoke(regions, expires)

    def busy_at(self) -> float:
        """Return when bytes were last known to be under way with any peer."""
        peers = [peer for each in self.reconcilers.copy().values() if (peer := each.peer)]
        if any(peer.core.is_busy for peer in peers):
            return time.monotonic()
        return max((peer.busy_at for peer in peers), default=0.0)

    async def close(self, error: MeshError, goodbye: str) -> None:
        """End all links for good. Raises if a frozen peer may still touch our memory."""
        self._table.closed_by = self._table.closed_by or error
        self._context.listener.close()
        for reconciler in list(self.reconcilers.values()):
            reconciler.set_topology_spec(None)
            reconciler.disconnect(str(error), goodbye)
            reconciler.error = error
            if reconciler.peer is not None:
                reconciler.peer.end(error)
        self.reconcilers.clear()
        self._context.engine.fail_receives(None, error)
        await self._links.until_quiesced()

    async def finish_transfers(self) -> None:
        """Wait for every transfer that is under way, whether this agent or a peer began it."""
        await asyncio.gather(*(link.finish_transfers() for link in self._links.all()))

    async def retain(self, alias: str, name: str) -> tuple[_core.RemoteRegion, Callable[[], None]]:
        """Return a handle, and the call that ends the retention.

        The retention goes ahead of the lookup on one socket, so a region that is found is retained.
        """
        peer = (await self._table.link_for_use(alias)).peer
        peer.retentions = [*(peer.retentions or ()), name]
        self._send_retentions(peer)

        def release() -> None:
            assert peer.retentions is not None
            peer.retentions.remove(name)
            self._send_retentions(peer)

        try:
            return (await self.resolve(alias, [name]))[name], release
        except BaseException:
            release()
            raise

    def _send_retentions(self, peer: Peer) -> None:
        for link in self._links.all():
            if link.peer is peer and link.core.failure is None:
                link.send_retentions()

    def note_nics_changed(self) -> None:
        for link in self._links.all():
            link.needs_review.set()

    # The next two methods implement `reconciler.Observer`.

    def link_started(self, reconciler: Reconciler, link: Link) -> None:
        self._links.by_id[link.core.id] = (reconciler, link)
        self._table.note_link_started(reconciler, link)
        link.send_retentions()

    def reconciler_changed(self, reconciler: Reconciler) -> None:
        self.peer_events.check(reconciler.alias)
        self._follower.check(reconciler)
        self._table.update_report(reconciler)
        if (link := reconciler.healthy_link) and link.peer.core.has_parked:
            self.relinker.for_parked(reconciler.alias)
        self._table.forget_if_unused(reconciler)

    async def _admit(self, handshake: Handshake) -> None:
        if handshake.request.asks_to_publish:
            self._context.event_loop.spawn(publication.answer(self._context, handshake))
            return
        with self._table.using(self._table.alias_of_dialler(handshake)) as reconciler:
            if handshake.card is not None:
                reconciler.meet(handshake.card)
            elif reconciler.alias == handshake.alias:  # Any other alias names the run itself.
                await vetting.check_dialler(reconciler, handshake)
                self._table.check_open()
            reconciler.admit(handshake)

    def _present_run(self, alias: str) -> str | None:
        contact = self.contacts.get(alias)
        return contact.card.run if contact is not None and contact.is_present else None

    def _linked_run(self, alias: str) -> str | None:
        link = self.reconcilers[alias].link if alias in self.reconcilers else None
        return link.peer.run_id if link else None
