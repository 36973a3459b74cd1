"""The reconciler for one alias: while either side wishes for a link, it keeps one up."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from msgspec import structs

from ctrlplane._schema.limits import MAX_REASON_LENGTH
from ctrlplane._schema.models import AgentRecord, ConnectionSpec, LinkReport
from meshrdma._errors import MeshError, PeerUnavailable, StaleRegion
from meshrdma._links import dialling, recovery
from meshrdma._links.context import Context
from meshrdma._links.link import Link
from meshrdma._links.peer import Peer
from meshrdma._wireup import auth
from meshrdma._wireup.auth import Handshake
from meshrdma._wireup.protocol import LinkRequest, PeerGone, Welcome

_log = logging.getLogger("meshrdma")

_HEAD_START = 0.25  # for the side that should dial first; the other does only if that fails
_FIRST_RETRY = 0.02
_LAST_RETRY = 2.0
_STABLE_AFTER = 2.0  # a link that lasts this long wipes the record of failures


class Observer(Protocol):
    def link_started(self, peer: "Reconciler", link: Link) -> None: ...
    def peer_changed(self, peer: "Reconciler") -> None: ...


class Reconciler:
    """For the event loop's thread, though any thread may read its attributes.

    Every input ends in `_step`, which compares what is wanted with what there is.
    """

    def __init__(self, context: Context, alias: str, observer: Observer) -> None:
        self.alias = alias
        self.record: AgentRecord | None = None
        self.spec: ConnectionSpec | None = None
        self.their_spec: ConnectionSpec | None = None
        self.planned: ConnectionSpec | None = None  # what the topology wants
        self.refused_run: str | None = None  # the one that `disconnect` ended
        self.peer: Peer | None = None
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
        self._spec_is_implied = False  # by first use, and not by connect_to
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
        is_wished = bool(self.spec or self.their_spec or self.planned)
        return is_wished and not self._is_run(self.refused_run or "")

    @property
    def own_spec(self) -> ConnectionSpec | None:
        """This agent's and the topology's together. A path that connect_to names goes first."""
        spec, planned = self.spec, self.planned
        if planned is None:
            return spec
        is_overridden = any(each and each.names_a_path for each in (spec, self.their_spec))
        spec = spec or ConnectionSpec()
        transport = spec.transport if is_overridden else planned.transport
        return structs.replace(spec, transport=transport, qp_num=max(spec.qp_num, planned.qp_num))

    @property
    def standing(self) -> LinkReport | None:
        """What the control plane is told. None if there is no link and nobody wants one."""
        if link := self.healthy_link:
            return LinkReport(link.choice.transport)
        if not (self.spec or self.their_spec or self.planned):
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

    def observe(self, record: AgentRecord | None, their_spec: ConnectionSpec | None) -> None:
        """Take in what the control plane says. A link outlives a record that merely lapses."""
        if record is not None and (self.record is None or self.record.run != record.run):
            self._forget_failures()
            if self._is_dialling and self.record is not None:
                self._abandon_attempt()
            if self._started is not None and self._started.peer.run_id != record.run:
                self._drop_link("another run has taken its alias", "it sees a newer run of you")
        if their_spec != self.their_spec:
            self._forget_failures()
        self.record, self.their_spec = record, their_spec
        self._step()

    def observe_plan(self, planned: ConnectionSpec | None) -> None:
        """Follow it with `observe`."""
        if planned != self.planned:
            self._forget_failures()
        self.planned = planned
        self._was_planned |= planned is not None

    def spec_for(self, spec: ConnectionSpec, *, implied: bool = False) -> None:
        if spec != self.spec:
            self._context.presence.publish_spec(self.alias, spec)
        self.spec, self._spec_is_implied, self.refused_run = spec, implied, None
        self.hurry()

    def drop_idle_spec(self, *, even_if_declared: bool = False) -> None:
        """An implied wish ends with the peer, or passing peers would pile up for ever."""
        is_idle = self.spec and not (self.record or self.link)
        if is_idle and (self._spec_is_implied or even_if_declared):
            self._context.presence.publish_spec(self.alias, None)
            self.spec = None

    def hurry(self) -> None:
        """Somebody is waiting, so try now, whatever happened before."""
        self._forget_failures()
        self._is_outdated = True
        self._step()

    def part(self, reason: str, goodbye: str) -> None:
        """Stop wanting a link, and close the one there is."""
        if self.spec is not None:
            self._context.presence.publish_spec(self.alias, None)
        self.spec = self.their_spec = self.error = None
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
        if time.monotonic() - self._started_at > _STABLE_AFTER:
            self._failures = 0
        self._back_off()
        self._step()

    def admit(self, handshake: Handshake) -> None:
        """Take a link that the peer dialled, or raise why not."""
        me, current = self._context.identity, self._started
        if handshake.run == self.refused_run:
            raise PeerGone(f"it has disconnected {self.alias!r}, and must call connect_to again")
        if handshake.request.current_transport is not None:
            trial = recovery.accept_trial(
                self._context, handshake, self.own_spec or ConnectionSpec()
            )
            self._context.event_loop.spawn(trial)
            return
        if current is not None and current.peer.run_id == handshake.run:
            if handshake.request.dials <= current.peer_dials:
                raise PeerUnavailable("a newer link has overtaken this one")
        elif (link := self.healthy_link) and self._is_run(link.peer.run_id):
            raise PeerUnavailable(f"it still knows another run as {self.alias!r}")
        if self._is_introducing and me.run < handshake.run and self._is_run(handshake.run):
            raise PeerUnavailable("both sides dialled at once, and its own dial goes ahead")
        self._abandon_attempt()
        # The old epoch's lanes must be dead before a new one's can carry a byte.
        self._drop_link("it opened a new link", "it has a newer link with you")
        self._begin(self._accept(handshake), cleanup=handshake.channel.close)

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
                self._context.event_loop.spawn(self._drop_if_unwanted(self.link))
        if self.is_wanted and self.record and self._started is None and self._attempt is None:
            if (delay := self._dial_at + self._deference() - time.monotonic()) > 0:
                self._timer = self._context.event_loop.loop.call_later(delay, self._step)
            else:
                self._is_dialling = True
                self._begin(self._dial(self.record))
        self.announce()
        self._observer.peer_changed(self)

    def _renew_if_unfit(self, link: Link) -> None:
        if (spec := self.own_spec) and not _satisfies(link, spec):
            link.renew("another kind of link was asked for")

    async def _drop_if_unwanted(self, link: Link) -> None:
        """A plan also ends when the peer's record merely lapses, which its link must outlive."""
        presence = self._context.presence
        try:
            record = await self._context.event_loop.offload(lambda: presence.lookup(self.alias))
        except MeshError as error:
            _log.debug("keeping the link to %r for now: %s", self.alias, error)
            record = None
        if record is None or self.is_wanted:
            self._was_planned = True  # for the next news to try again
        else:
            link.renew("the topology no longer wants it")

    def _deference(self) -> float:
        """How long to leave the dialling to the peer, since crossed dials waste a handshake."""
        if self.own_spec is None:
            return _HEAD_START
        is_lower = self.record is not None and self.record.run < self._context.identity.run
        # After a first link, dialling at once is how a caller learns that the peer has gone.
        is_mutual = self.their_spec or self.planned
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
        self._attempt = self._context.event_loop.spawn(self._noting_failure(work))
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

    def _request(self) -> LinkRequest:
        return dialling.make_request(
            self._context, self.own_spec or ConnectionSpec(), dials=self._dials
        )

    async def _dial(self, record: AgentRecord) -> None:
        self._dials += 1
        channel = await dialling.connect(self._context, record)
        try:
            self._is_introducing = True
            request = self._request()
            handshake = await auth.introduce(channel, self._context.identity, record, request)
            await self._establish(handshake, request)
        finally:
            channel.close()

    async def _accept(self, handshake: Handshake) -> None:
        request = self._request()
        handshake.channel.timeout = dialling.step_timeout(self._context)
        await handshake.channel.send(Welcome(request))
        await self._establish(handshake, request)

    async def _establish(self, handshake: Handshake, request: LinkRequest) -> None:
        if self.peer is None or self.peer.run_id != handshake.run:
            if self.peer is not None:
                self.peer.end(
                    StaleRegion(
                        f"peer {self.alias!r} has restarted since this handle was made; "
                        "call get_handle again"
                    )
                )
            self.peer = Peer(self._context, self.alias, handshake.run)
        run = self.peer
        link = self._started = await dialling.start_link(self._context, handshake, request, run)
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
        self._context.transfer_stats.open(run.core, self.alias, link.choice.transport)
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
            self._context.event_loop.spawn(
                recovery.watch_over(self._context, link, handshake.is_dialler, lambda: self.record)
            )


def _satisfies(link: Link, spec: ConnectionSpec) -> bool:
    if spec == link.spec:
        return True
    here, there = zip(*link.choice.lanes.rails, strict=True)
    return (
        spec.transport in (None, link.choice.transport)
        and (link.choice.transport == "local" or spec.qp_num <= link.choice.lanes.width)
        and (link.choice.transport != "rdma" or spec.ib_port in (1, link.spec.ib_port))
        and (spec.local_device is None or {spec.local_device} == set(here))
        and (spec.peer_device is None or {spec.peer_device} == set(there))
    )
