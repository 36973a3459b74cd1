"""The reconciler for one alias: while either side wishes for a link, it keeps one up."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from msgspec import structs

from ctrlplane._limits import MAX_REASON_LENGTH
from ctrlplane._models import AgentRecord, LinkReport, Wish
from meshrdma._errors import (
    MeshError,
    PeerUnavailable,
    StaleRegion,
)
from meshrdma._links import dialling, handshake, recovery
from meshrdma._links.context import Context
from meshrdma._links.handshake import Meeting
from meshrdma._links.link import Link
from meshrdma._links.messages import Offer, PeerGone, Welcome
from meshrdma._links.run import Run

_log = logging.getLogger("meshrdma")

_HEAD_START = 0.25  # for the side that should dial first; the other does only if that fails
_FIRST_RETRY = 0.02
_LAST_RETRY = 2.0
_STABLE_AFTER = 2.0  # a link that lasts this long wipes the record of failures


class Observer(Protocol):
    def link_started(self, peer: "Peer", link: Link) -> None: ...
    def peer_changed(self, peer: "Peer") -> None: ...


class Peer:
    """For the event loop's thread, though any thread may read its attributes.

    Every input ends in `_step`, which compares what is wanted with what there is.
    """

    def __init__(self, context: Context, alias: str, observer: Observer) -> None:
        self.alias = alias
        self.record: AgentRecord | None = None
        self.wish: Wish | None = None
        self.their_wish: Wish | None = None
        self.planned: Wish | None = None  # what the topology wants
        self.refused_run: str | None = None  # the one that `disconnect` ended
        self.run: Run | None = None
        self.has_linked = False
        self.was_known = False  # it had a link before it was forgotten
        self.link: Link | None = None  # attached, though it may just have failed
        self.error: MeshError | None = None  # of the last attempt
        self.changed = asyncio.Event()  # replaced each time that it is set
        self.refreshing = asyncio.Lock()  # these three are for `demand.refresh`
        self.refreshes_begun = self.refreshes_ended = 0
        self._context = context
        self._observer = observer
        self._started: Link | None = None  # from before it is attached
        self._started_at = 0.0
        self._attempt: asyncio.Task[None] | None = None
        self._is_introducing = False  # the attempt is a dial that has got through
        self._is_dialling = False
        self._is_outdated = False  # the attempt began before the latest caller came
        self._wish_is_implied = False  # by first use, and not by connect_to
        self._was_planned = False  # so a link that nobody wants any more is ours to drop
        self._dials = 0
        self._failures = 0
        self._dial_at = 0.0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def healthy_link(self) -> Link | None:
        link = self.link
        return None if link is None or link.is_draining or link.core.failure else link

    @property
    def is_wanted(self) -> bool:
        is_wished = bool(self.wish or self.their_wish or self.planned)
        return is_wished and not self._is_run(self.refused_run or "")

    @property
    def own_wish(self) -> Wish | None:
        """This agent's and the topology's together. A path that connect_to names goes first."""
        wish, planned = self.wish, self.planned
        if planned is None:
            return wish
        is_overridden = any(each and each.names_a_path for each in (wish, self.their_wish))
        wish = wish or Wish()
        transport = wish.transport if is_overridden else planned.transport
        return structs.replace(wish, transport=transport, qp_num=max(wish.qp_num, planned.qp_num))

    @property
    def standing(self) -> LinkReport | None:
        """What the control plane is told. None if there is no link and nobody wants one."""
        if link := self.healthy_link:
            return LinkReport(link.choice.transport)
        if not (self.wish or self.their_wish or self.planned):
            return None
        reason = str(self.error or "") if self.is_wanted else f"it disconnected {self.alias!r}"
        return LinkReport(None, reason[:MAX_REASON_LENGTH] or None)

    @property
    def is_attempting(self) -> bool:
        return self._attempt is not None

    @property
    def has_lasting_error(self) -> bool:
        """Whether the last attempt failed in a way that another will not mend."""
        return self.error is not None and not isinstance(self.error, PeerUnavailable)

    def observe(self, record: AgentRecord | None, their_wish: Wish | None) -> None:
        """Take in what the control plane says. A link outlives a record that merely lapses."""
        if record is not None and (self.record is None or self.record.run != record.run):
            self._forget_failures()
            if self._is_dialling and self.record is not None:
                self._abandon_attempt()
            if self._started is not None and self._started.run.nonce != record.run:
                self._drop_link("another run has taken its alias", "it sees a newer run of you")
        if their_wish != self.their_wish:
            self._forget_failures()
        self.record, self.their_wish = record, their_wish
        self._step()

    def observe_plan(self, planned: Wish | None) -> None:
        """Follow it with `observe`."""
        if planned != self.planned:
            self._forget_failures()
        self.planned = planned
        self._was_planned |= planned is not None

    def wish_for(self, wish: Wish, *, implied: bool = False) -> None:
        if wish != self.wish:
            self._context.presence.publish_wish(self.alias, wish)
        self.wish, self._wish_is_implied, self.refused_run = wish, implied, None
        self.hurry()

    def drop_idle_wish(self, *, even_if_declared: bool = False) -> None:
        """An implied wish ends with the peer, or passing peers would pile up for ever."""
        is_idle = self.wish and not (self.record or self.link)
        if is_idle and (self._wish_is_implied or even_if_declared):
            self._context.presence.publish_wish(self.alias, None)
            self.wish = None

    def hurry(self) -> None:
        """Somebody is waiting, so try now, whatever happened before."""
        self._forget_failures()
        self._is_outdated = True
        self._step()

    def part(self, reason: str, goodbye: str) -> None:
        """Stop wanting a link, and close the one there is."""
        if self.wish is not None:
            self._context.presence.publish_wish(self.alias, None)
        self.wish = self.their_wish = self.error = None
        self._abandon_attempt()
        self._drop_link(reason, goodbye)
        if self.run is not None:
            self.run.core.fail_parked(PeerUnavailable(f"no link to peer {self.alias!r}: {reason}"))
        self._step()

    def note_link_down(self, link: Link, reason: str) -> None:
        link.close(reason, "")
        if link is not self._started:
            return
        _log.info("%s", reason)
        self.link = self._started = None
        self.error = PeerUnavailable(reason)
        if time.monotonic() - self._started_at > _STABLE_AFTER:
            self._failures = 0
        self._back_off()
        self._step()

    def admit(self, meeting: Meeting) -> None:
        """Take a link that the peer dialled, or raise why not."""
        me, current = self._context.identity, self._started
        if meeting.run == self.refused_run:
            raise PeerGone(f"it has disconnected {self.alias!r}, and must call connect_to again")
        if meeting.offer.rival is not None:
            trial = recovery.accept_trial(self._context, meeting, self.own_wish or Wish())
            self._context.reactor.spawn(trial)
            return
        if current is not None and current.run.nonce == meeting.run:
            if meeting.offer.dials <= current.peer_dials:
                raise PeerUnavailable("a newer link has overtaken this one")
        elif (link := self.healthy_link) and self._is_run(link.run.nonce):
            raise PeerUnavailable(f"it still knows another run as {self.alias!r}")
        if self._is_introducing and me.run < meeting.run and self._is_run(meeting.run):
            raise PeerUnavailable("both sides dialled at once, and its own dial goes ahead")
        self._abandon_attempt()
        # The old epoch's lanes must be dead before a new one's can carry a byte.
        self._drop_link("it opened a new link", "it has a newer link with you")
        self._begin(self._accept(meeting), cleanup=meeting.channel.close)

    def announce(self) -> None:
        """Wake whoever is waiting on `changed`."""
        self.changed.set()
        self.changed = asyncio.Event()

    def _is_run(self, nonce: str) -> bool:
        return self.record is not None and self.record.run == nonce

    def _step(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self.link is not None:
            self._renew_if_unfit(self.link)
            if self._was_planned and not self.is_wanted:
                self._was_planned = False
                self._context.reactor.spawn(self._drop_if_unwanted(self.link))
        if self.is_wanted and self.record and self._started is None and self._attempt is None:
            if (delay := self._dial_at + self._deference() - time.monotonic()) > 0:
                self._timer = self._context.reactor.loop.call_later(delay, self._step)
            else:
                self._is_dialling = True
                self._begin(self._dial(self.record))
        self.announce()
        self._observer.peer_changed(self)

    def _renew_if_unfit(self, link: Link) -> None:
        if (wish := self.own_wish) and not _satisfies(link, wish):
            link.renew("another kind of link was asked for")

    async def _drop_if_unwanted(self, link: Link) -> None:
        """A plan also ends when the peer's record merely lapses, which its link must outlive."""
        presence = self._context.presence
        try:
            record = await self._context.reactor.offload(lambda: presence.lookup(self.alias))
        except MeshError as error:
            _log.debug("keeping the link to %r for now: %s", self.alias, error)
            record = None
        if record is None or self.is_wanted:
            self._was_planned = True  # for the next news to try again
        else:
            link.renew("the topology no longer wants it")

    def _deference(self) -> float:
        """How long to leave the dialling to the peer, since crossed dials waste a handshake."""
        if self.own_wish is None:
            return _HEAD_START
        is_lower = self.record is not None and self.record.run < self._context.identity.run
        # After a first link, dialling at once is how a caller learns that the peer has gone.
        is_mutual = self.their_wish or self.planned
        return _HEAD_START if is_mutual and is_lower and not self.has_linked else 0.0

    def _forget_failures(self) -> None:
        self.error, self._failures = None, 0
        self._dial_at = time.monotonic()

    def _back_off(self) -> None:
        delay = min(_FIRST_RETRY * 2 ** min(self._failures, 16), _LAST_RETRY)
        self._failures += 1
        self._dial_at = time.monotonic() + delay

    def _begin(
        self, work: Coroutine[Any, Any, None], cleanup: Callable[[], None] = lambda: None
    ) -> None:
        def conclude(task: asyncio.Task[None]) -> None:
            work.close()  # in case it was cancelled before it began
            cleanup()
            if task is self._attempt:
                self._attempt = None
                self._is_dialling = self._is_introducing = False
                if self.link is None:
                    self._drop_link("its set-up failed", "it could not finish setting up")
                    if self._is_outdated:
                        self._forget_failures()
                    else:
                        self._back_off()
                self._step()

        self._is_outdated = False
        self._attempt = self._context.reactor.spawn(self._noting_failure(work))
        self._attempt.add_done_callback(conclude)

    async def _noting_failure(self, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
        except (MeshError, OSError) as error:
            kind = type(error) if isinstance(error, MeshError) else PeerUnavailable
            cause = str(error) or "it did not answer in time"
            _log.debug("cannot link to %r: %s", self.alias, cause)
            if not self._is_outdated:
                self.error = kind(f"cannot link to peer {self.alias!r}: {cause}")

    def _abandon_attempt(self) -> None:
        if self._attempt is not None:
            self._attempt.cancel()
        self._attempt = None
        self._is_dialling = self._is_introducing = False

    def _drop_link(self, reason: str, goodbye: str) -> None:
        if self._started is not None:
            self._started.close(reason, goodbye)
        self.link = self._started = None

    def _offer(self) -> Offer:
        return dialling.make_offer(self._context, self.own_wish or Wish(), dials=self._dials)

    async def _dial(self, record: AgentRecord) -> None:
        self._dials += 1
        channel = await dialling.connect(self._context, record)
        try:
            self._is_introducing = True
            offer = self._offer()
            meeting = await handshake.introduce(channel, self._context.identity, record, offer)
            await self._establish(meeting, offer)
        finally:
            channel.close()

    async def _accept(self, meeting: Meeting) -> None:
        offer = self._offer()
        meeting.channel.patience = dialling.step_timeout(self._context)
        await meeting.channel.send(Welcome(offer))
        await self._establish(meeting, offer)

    async def _establish(self, meeting: Meeting, offer: Offer) -> None:
        if self.run is None or self.run.nonce != meeting.run:
            if self.run is not None:
                self.run.end(
                    StaleRegion(
                        f"peer {self.alias!r} has restarted since this handle was made; "
                        "call get_handle again"
                    )
                )
            self.run = Run(self._context, self.alias, meeting.run)
        run = self.run
        link = self._started = await dialling.start_link(self._context, meeting, offer, run)
        self._started_at = time.monotonic()
        self._is_dialling = self._is_introducing = False
        self._observer.link_started(self, link)

        regions = list(run.handles)
        for region, found in zip(regions, await link.look_up(regions), strict=True):
            if isinstance(found, MeshError):
                _log.debug("a handle did not survive the new link: %s", found)
                run.forget(region)
        if link is not self._started:
            return
        self._context.ledger.open(run.core, self.alias, link.choice.transport)
        link.core.attach()
        link.was_attached = True
        self._renew_if_unfit(link)  # before any thread can see it: the wish may have changed
        self.link, self.error, self.has_linked = link, None, True
        transport, passed_over = link.choice.transport, link.choice.passed_over
        level = logging.WARNING if link.choice.is_degraded else logging.INFO
        _log.log(
            level,
            "linked to %r over %s; %s",
            self.alias,
            transport,
            link.choice.lanes.note or passed_over,
        )
        if transport != "local" and self._context.transports.can_recover():
            self._context.reactor.spawn(
                recovery.watch_over(self._context, link, meeting.is_dialler, lambda: self.record)
            )


def _satisfies(link: Link, wish: Wish) -> bool:
    if wish == link.wish:
        return True
    here, there = zip(*link.choice.lanes.rails, strict=True)
    return (
        wish.transport in (None, link.choice.transport)
        and (link.choice.transport == "local" or wish.qp_num <= link.choice.lanes.width)
        and (link.choice.transport != "rdma" or wish.ib_port in (1, link.wish.ib_port))
        and (wish.local_device is None or {wish.local_device} == set(here))
        and (wish.peer_device is None or {wish.peer_device} == set(there))
    )
