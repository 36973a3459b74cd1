"""Keeps a link up for one alias, while this agent, the other agent or the topology wants one."""

import asyncio
import functools
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from msgspec import structs

from ctrlplane._schema.limits import MAX_REASON_LENGTH
from ctrlplane._schema.models import ConnectionSpec, LinkReport
from meshrdma._base.shortage import shortage_behind
from meshrdma._errors import MeshError, PeerUnavailable, StaleRegion
from meshrdma._links import admission, dialling, recovery
from meshrdma._links.backoff import Backoff
from meshrdma._links.contact_book import ContactBook, KnownContact
from meshrdma._links.context import Context
from meshrdma._links.link import Link
from meshrdma._links.peer import Peer
from meshrdma._links.refusals import Refusals
from meshrdma._wireup import auth
from meshrdma._wireup.auth import Handshake
from meshrdma._wireup.cards import Card
from meshrdma._wireup.contacts import Record
from meshrdma._wireup.protocol import LinkRequest, PeerGone

_log = logging.getLogger("meshrdma")

# The side that should dial first gets this long. The other side dials only if that fails.
_HEAD_START = 0.25
# An agent that declares connections this close together probably has peers that do the same.
BURST_TIME = 0.03


class Observer(Protocol):
    """What a reconciler tells its owner."""

    def link_started(self, reconciler: "Reconciler", link: Link) -> None: ...
    def reconciler_changed(self, reconciler: "Reconciler") -> None: ...


class Reconciler:
    """The state machine for one alias.

    Every input ends in `_step`, which compares what is wanted with what exists, and dials if a link
    is missing. An attempt is the one task that is setting up a link, whichever end dialled. Only
    the event loop thread may call its methods, but any thread may read its attributes.

    An alias that has a contact stands for that run alone, and the control plane has no say in it.
    """

    def __init__(
        self,
        context: Context,
        alias: str,
        observer: Observer,
        book: ContactBook,
        refusals: Refusals,
    ) -> None:
        self.alias = alias
        self.contact, self.contact_aliases = book.get(alias), book.aliases
        # This is the run to dial, from the contact if there is one, or from the control plane.
        self.record: Record | None = known.card if (known := self.active_contact) else None
        self.spec: ConnectionSpec | None = None  # what this agent has declared
        self.their_spec: ConnectionSpec | None = None  # what the other agent has declared
        self.topology_spec: ConnectionSpec | None = None  # what the topology wants
        self.disconnected_run: str | None = None  # its run when the program disconnected it
        self.peer: Peer | None = None  # the latest run that has completed a handshake
        self.has_linked = False
        self.is_in_burst = False  # It was declared together with another connection.
        self.was_known = False  # An earlier reconciler for this alias had a link.
        self.link: Link | None = None  # the attached link, which may just have failed
        self.error: MeshError | None = None  # why the last attempt or link failed
        self.changed = asyncio.Event()  # The event is replaced each time that it is set.
        self.refreshing = asyncio.Lock()  # `wait_for_link.refresh` uses this and the two counts.
        self.refreshes_begun = self.refreshes_ended = 0
        self.is_in_watch = False  # The watch has sent a view of the alias.
        self.observations = 0  # how often the control plane has said who has the alias
        self.context = context
        self._observer, self._book, self._refusals = observer, book, refusals
        self._lifts_up_to = 0  # The latest connect_to overrides the refusals up to this count.
        self._started: Link | None = None  # the current link, even before it is attached
        self._started_at = 0.0
        self._attempt: asyncio.Task[None] | None = None
        self._attempt_run = ""  # the run at the attempt's other end
        self._is_handshaking = False  # The attempt is a dial whose socket has connected.
        self._is_dialling = False
        self._is_outdated = False  # The attempt began before the latest caller came.
        self._spec_is_implied = False  # The spec comes from first use, and not from connect_to.
        self._spec_is_published = False
        self._was_in_topology = False  # If so, we drop the link once nobody wants it.
        self._dial_count = 0
        self._backoff = Backoff()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def healthy_link(self) -> Link | None:
        link = self.link
        return None if link is None or link.is_draining or link.core.failure else link

    @property
    def active_contact(self) -> KnownContact | None:
        contact = self.contact
        return contact if contact is not None and contact.is_active else None

    @property
    def has_any_spec(self) -> bool:
        return bool(self.spec or self.their_spec or self.topology_spec)

    @property
    def run(self) -> str | None:
        """The id of the run that the alias stands for now, or else stood for last."""
        if (contact := self.contact) is not None:
            return contact.card.run
        if (link := self._started) is not None:
            return link.peer.run_id
        if (record := self.record) is not None:
            return record.run
        return self.disconnected_run or (self.peer.run_id if self.peer else None)

    @property
    def is_watched(self) -> bool:
        """Whether a declared connection or the topology makes the watch keep `record` current."""
        return self.contact is None and self.has_any_spec

    @property
    def is_refused(self) -> bool:
        return self.run in self._refusals

    @property
    def is_wanted(self) -> bool:
        return self.has_any_spec and not (self.record and self.is_refused)

    @property
    def own_spec(self) -> ConnectionSpec | None:
        """This agent's spec merged with the topology's. A path that connect_to names wins."""
        spec, topology = self.spec, self.topology_spec
        if topology is None:
            return spec
        is_overridden = any(each and each.names_a_path for each in (spec, self.their_spec))
        spec = spec or ConnectionSpec()
        transport = spec.transport if is_overridden else topology.transport
        return structs.replace(spec, transport=transport, qp_num=max(spec.qp_num, topology.qp_num))

    @property
    def report(self) -> LinkReport | None:
        """What to tell the control plane, or None if there is no link and nobody wants one."""
        if link := self.healthy_link:
            return LinkReport(link.choice.transport, encryption=link.encryption)
        if not self.has_any_spec:
            return None
        reason = str(self.error or "") if self.is_wanted else f"it disconnected {self.alias!r}"
        return LinkReport(None, reason[:MAX_REASON_LENGTH] or None)

    @property
    def is_attempting(self) -> bool:
        return self._attempt is not None

    @property
    def has_lasting_error(self) -> bool:
        """Whether the last attempt failed in a way that trying again will not fix."""
        return self.error is not None and not isinstance(self.error, PeerUnavailable)

    def observe(self, record: Record | None, their_spec: ConnectionSpec | None) -> None:
        """Take in what the control plane says. A link survives if the record merely expires."""
        self.observations += 1
        if self.contact is not None:
            self._step()
            return
        if record is not None:
            self._end_other_runs(record.run)
        self._aim_at(record, their_spec)

    def note_unwatched(self) -> None:
        """Take in a snapshot that does not cover the alias, and so says nothing of its record."""
        self.is_in_watch = False
        self.set_topology_spec(None)
        if self.contact is None:
            self._aim_at(self.record, None)
        else:
            self._step()

    def lists_other_run(self, run: str) -> bool:
        return self.record is not None and self.record.run != run

    def _end_other_runs(self, run: str) -> None:
        if self._attempt_run != run:
            self._abandon_attempt()
        if self._started is not None and self._started.peer.run_id != run:
            self._drop_link("another run has taken its alias", "it sees a newer run of you")

    def meet(self, card: Card) -> None:
        """Start or resume going by the contact. The table has chosen this alias for its run."""
        if self.contact is None:
            self.contact = self._book.add(self.alias, card)
            self._set_spec(self.spec)
        self.contact.is_active = True
        self._end_other_runs(card.run)
        self._aim_at(card, self.their_spec)
        if self.spec is None and self.contact.spec is not None:
            self.declare(self.contact.spec, implied=True)

    def use_contact(self) -> None:
        """Want a link to the contact, if there is one, even if the agent had given up on it."""
        if (contact := self.contact) is None or self.is_refused:
            return
        if not contact.is_active:
            contact.failing_since = None
            self.meet(contact.card)
        if self.spec is None:
            self.declare(ConnectionSpec(), implied=True)

    def _give_up(self, contact: KnownContact, error: MeshError) -> None:
        """Stop dialling a contact, which lets the table forget this reconciler."""
        contact.give_up(error)
        self._set_spec(None)
        self._aim_at(None, None)

    def _set_spec(self, spec: ConnectionSpec | None) -> None:
        """A contact's spec is not published, or the peer would dial through the control plane."""
        is_public = spec is not None and self.contact is None
        if is_public != self._spec_is_published or (is_public and spec != self.spec):
            self.context.presence.publish_spec(self.alias, spec if is_public else None)
        self.spec, self._spec_is_published = spec, is_public

    def _aim_at(self, record: Record | None, their_spec: ConnectionSpec | None) -> None:
        if record is not None and (self.record is None or self.record.run != record.run):
            self._refusals.lift(record.run, self._lifts_up_to)
            self._forget_failures()
        if their_spec != self.their_spec:
            self._forget_failures()
        self.record, self.their_spec = record, their_spec
        self._step()

    def set_topology_spec(self, topology_spec: ConnectionSpec | None) -> None:
        """Store what the topology wants. The next `observe` or `disconnect` acts on it."""
        if topology_spec != self.topology_spec:
            self._forget_failures()
        self.topology_spec = topology_spec
        self._was_in_topology |= topology_spec is not None

    def declare(self, spec: ConnectionSpec, *, implied: bool = False) -> None:
        self._set_spec(spec)
        if not implied:
            self._lifts_up_to = self._refusals.count
            for run in (self.run, self.disconnected_run):
                self._refusals.lift(run, self._lifts_up_to)
        self._spec_is_implied, self.disconnected_run = implied, None
        if self.contact is not None:
            self.contact.spec = spec
        self.retry_now()

    def drop_idle_spec(self, *, even_if_declared: bool = False) -> None:
        """Withdraw an implied spec once its peer has gone, or such specs would pile up for ever."""
        is_idle = self.spec and not (self.record or self.link)
        if is_idle and (self._spec_is_implied or even_if_declared):
            self._set_spec(None)

    def retry_now(self) -> None:
        """Skip the back-off and forget earlier failures, because a caller is waiting."""
        self.error, self._is_outdated = None, True
        self._backoff.skip()
        self._step()

    def disconnect(self, reason: str, goodbye: str) -> None:
        """Stop wanting a link, close the current one, and fail the parked transfers."""
        self._set_spec(None)
        self.their_spec = self.error = None
        self._lifts_up_to = 0
        if self.contact is not None:
            self.contact.spec, self.contact.is_present = None, False
        self._abandon_attempt()
        self._drop_link(reason, goodbye)
        if self.peer is not None:
            self.peer.core.fail_parked(PeerUnavailable(f"no link to peer {self.alias!r}: {reason}"))
        self._step()

    def note_link_down(self, link: Link, reason: str) -> None:
        link.close(reason, "")
        if link is not self._started:
            return
        _log.info("%s", reason)
        self.link = self._started = None
        self.error = PeerUnavailable(reason)
        self._backoff.note_link_down(self._started_at)
        self._step()

    def admit(self, handshake: Handshake) -> None:
        """Accept a link that the other agent has dialled, or raise the reason for refusing it."""
        me, current = self.context.identity, self._started
        self._check_not_refused(handshake.run)
        if handshake.request.current_transport is not None:
            trial = recovery.accept_trial(
                self.context, handshake, self.own_spec or ConnectionSpec()
            )
            self.context.event_loop.spawn(trial)
            return
        if current is not None and current.peer.run_id == handshake.run:
            if handshake.request.dial_count <= current.peer_dial_count:
                raise PeerUnavailable("a newer link has overtaken this one")
        elif (link := self.healthy_link) and self._is_listed_run(link.peer.run_id):
            raise PeerUnavailable(f"it still knows another run as {self.alias!r}")
        if self._is_handshaking and me.run < handshake.run and self._is_listed_run(handshake.run):
            raise PeerUnavailable("both sides dialled at once, and its own dial goes ahead")
        self._abandon_attempt()
        # The old link's lanes must have stopped before the new link carries a byte.
        self._drop_link("it opened a new link", "it has a newer link with you")
        accepting = admission.accept(handshake, self._accept)
        self._begin(handshake.run, accepting, cleanup=handshake.channel.close)

    def wake_waiters(self) -> None:
        """Wake whoever is waiting on `changed`."""
        self.changed.set()
        self.changed = asyncio.Event()

    def _check_not_refused(self, run: str) -> None:
        self._refusals.lift(run, self._lifts_up_to)
        if run in self._refusals:
            raise PeerGone(f"it has disconnected {self.alias!r}, and must call connect_to again")

    def _is_listed_run(self, run: str) -> bool:
        return self.record is not None and self.record.run == run

    def _step(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self.link is not None:
            self._renew_if_unfit(self.link)
            if self._was_in_topology and not self.is_wanted:
                self._was_in_topology = False
                self.context.event_loop.spawn(self._drop_if_unwanted(self.link))
        if self.is_wanted and self.record and self._started is None and self._attempt is None:
            if (delay := self._backoff.dial_at + self._dial_delay() - time.monotonic()) > 0:
                self._timer = self.context.event_loop.loop.call_later(delay, self._step)
            else:
                self._is_dialling = True
                dial = functools.partial(self._dial, self.record)
                self._begin(self.record.run, admission.dial(dial))
        self.wake_waiters()
        self._observer.reconciler_changed(self)

    def _renew_if_unfit(self, link: Link) -> None:
        if (spec := self.own_spec) and not link.satisfies(spec):
            link.renew("another kind of link was asked for")

    async def _drop_if_unwanted(self, link: Link) -> None:
        """Drop a link that the topology no longer wants, if the peer is still listed.

        The topology's spec also ends when the peer's record merely expires, and the link must
        survive that.
        """
        presence = self.context.presence
        try:
            record = await self.context.event_loop.offload(
                lambda: presence.fetch_record(self.alias)
            )
        except MeshError as error:
            _log.debug("keeping the link to %r for now: %s", self.alias, error)
            record = None
        if record is None or self.is_wanted:
            self._was_in_topology = True  # The next `_step` will check again.
        else:
            link.renew("the topology no longer wants it")

    def _dial_delay(self) -> float:
        """Return how long to leave the dialling to the peer, as crossed dials waste a handshake.

        The side that wants the link dials first. If both want it, the lower run id dials first.
        """
        if self.own_spec is None:
            return _HEAD_START
        # After a first link, dialling at once is how a caller learns that the peer has gone.
        if self.has_linked or self.record is None or self.record.run > self.context.identity.run:
            return 0.0
        if self.their_spec or self.topology_spec:
            return _HEAD_START
        return BURST_TIME if self.is_in_burst else 0.0

    def _forget_failures(self) -> None:
        self.error = None
        self._backoff.reset()

    def _begin(
        self, run: str, work: Coroutine[Any, Any, None], cleanup: Callable[[], None] = lambda: None
    ) -> None:
        """Run `work` as the current attempt, and back off if it ends without a link."""

        def conclude(task: asyncio.Task[None]) -> None:
            work.close()  # The task may have been cancelled before it started `work`.
            cleanup()
            if task is self._attempt:
                self._attempt = None
                self._is_dialling = self._is_handshaking = False
                if self.link is None:
                    self._drop_link("its set-up failed", "it could not finish setting up")
                    if self._is_outdated:
                        self._forget_failures()
                    else:
                        self._backoff.note_failure()
                self._step()

        self._is_outdated, self._attempt_run = False, run
        self._attempt = self.context.event_loop.spawn(self._noting_failure(work))
        self._attempt.add_done_callback(conclude)

    async def _noting_failure(self, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
        except (MeshError, OSError, MemoryError) as error:
            shortage = shortage_behind(error)  # It may pass, so it must not be a lasting error.
            kind = type(error) if isinstance(error, MeshError) and not shortage else PeerUnavailable
            cause = str(shortage or error) or "it did not answer in time"
            _log.debug("cannot link to %r: %s", self.alias, cause)
            failure = kind(f"cannot link to peer {self.alias!r}: {cause}")
            if not self._is_outdated:
                self.error = failure
                if self.peer is not None and self.has_lasting_error:
                    # The parked transfers fail, and a link without staging may serve the next.
                    self.peer.needs_staging = False
            if (contact := self.active_contact) and contact.note_failure(
                failure,
                was_reached=self._is_handshaking or not self._is_dialling,
                timeout=self.context.settings.timeout,
            ):
                self._give_up(contact, failure)

    def _abandon_attempt(self) -> None:
        if self._attempt is not None:
            self._attempt.cancel()
        self._attempt = None
        self._is_dialling = self._is_handshaking = False

    def _drop_link(self, reason: str, goodbye: str) -> None:
        if self._started is not None:
            self._started.close(reason, goodbye)
        self.link = self._started = None

    def _request(self) -> LinkRequest:
        request = dialling.make_request(
            self.context, self.own_spec or ConnectionSpec(), dial_count=self._dial_count
        )
        peer = self.peer
        stages = peer is not None and peer.needs_staging and peer.run_id == self._attempt_run
        return structs.replace(request, is_in_watch=self.is_in_watch, needs_staging=stages)

    async def _dial(self, record: Record) -> None:
        self._dial_count += 1
        request = self._request()
        channel = await dialling.connect(self.context, record, request.spec)
        try:
            self._is_handshaking = True
            handshake = await auth.authenticate_as_dialler(
                channel, self.context.identity, record, request
            )
            await self._establish(handshake, request)
        finally:
            channel.close()

    async def _accept(self, handshake: Handshake) -> None:
        request = self._request()
        await dialling.welcome(self.context, handshake, request)
        await self._establish(handshake, request)

    async def _establish(self, handshake: Handshake, request: LinkRequest) -> None:
        """Turn a finished handshake into an attached link. Both ends run this."""
        if self.peer is None or self.peer.run_id != handshake.run:
            if self.peer is not None:
                self.peer.end(
                    StaleRegion(
                        f"peer {self.alias!r} has restarted since this handle was made; "
                        "call get_handle again"
                    )
                )
            self.peer = Peer(self.context, self.alias, handshake.run)
        peer = self.peer
        peer.needs_staging |= handshake.request.needs_staging
        link = self._started = await dialling.start_link(self.context, handshake, request, peer)
        self._started_at = time.monotonic()
        self._is_dialling = self._is_handshaking = False
        self._observer.link_started(self, link)
        self._check_not_refused(handshake.run)  # It may just have been, under another alias.
        await link.restore_handles()
        if link is not self._started:
            return
        self.context.transfer_stats.open(peer.core, self.alias, peer.run_id, link.choice.transport)
        link.core.attach()
        link.was_attached = True
        # The spec may have changed meanwhile. Check that before any other thread can see the link.
        self._renew_if_unfit(link)
        self.link, self.error, self.has_linked = link, None, True
        self.disconnected_run = None
        if contact := self.active_contact:
            contact.note_link()
            # Both ends now want the link, so each repairs it, and learns when the other has gone.
            self.their_spec = handshake.request.spec
        choice = link.choice
        level = logging.WARNING if choice.is_degraded else logging.INFO
        details = choice.lanes.note or choice.passed_over
        _log.log(level, "linked to %r over %s; %s", self.alias, choice.transport, details)
        if not choice.lanes.is_same_host and self.context.transports.has_nics():
            self.context.event_loop.spawn(
                recovery.supervise(self.context, link, handshake.is_dialler, lambda: self.record)
            )
