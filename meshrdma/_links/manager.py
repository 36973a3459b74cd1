"""All of an agent's peers and links, and the routing of events to them."""

import asyncio
import collections
import contextlib
import logging
import time
from collections.abc import Awaitable, Iterator, Sequence
from typing import TypeVar

from ctrlplane._schema.models import ConnectionSpec, LinkReport, WatchBatch
from meshrdma import _core
from meshrdma._control.presence import SETTLING_DELAY
from meshrdma._errors import ConnectTimeout, MeshError, PeerUnavailable, StaleRegion
from meshrdma._futures.callbacks import Callbacks
from meshrdma._links import wait_for_link
from meshrdma._links.context import Context
from meshrdma._links.link import Found, Link
from meshrdma._links.peer import Peer
from meshrdma._links.peer_events import PeerEvents
from meshrdma._links.reconciler import Reconciler
from meshrdma._wireup.auth import Handshake

T = TypeVar("T")

_log = logging.getLogger("meshrdma")

_EVENTS_PER_TURN = 256
_ALIASES_REMEMBERED = 16_384
_DEPARTED_PEERS_AWAITED = 1024
_LOOKUP_TRIES = 4


class LinkManager:
    """For the event loop's thread, though any thread may copy `reconcilers` and `standings`."""

    def __init__(self, context: Context, callbacks: Callbacks) -> None:
        self.reconcilers: dict[str, Reconciler] = {}
        self.standings: dict[str, LinkReport] = {}
        self.peer_events = PeerEvents(callbacks, self._linked_run)
        self._context = context
        self._links: dict[
            int, tuple[Reconciler, Link]
        ] = {}  # from their start until they are quiet
        self._by_run: dict[int, Reconciler] = {}
        self._callers: collections.Counter[str] = collections.Counter()
        self._unparking: set[str] = set()
        self._awaited: set[str] = set()
        self._ever_linked: dict[str, None] = {}  # the latest aliases, oldest first
        self._refused: dict[str, str] = {}  # likewise, with their runs that were disconnected
        self._departed: dict[Reconciler, None] = {}  # that `connect_to` still wants, oldest first
        self._closed_by: MeshError | None = None

    def start(self) -> None:
        context = self._context
        context.event_loop.loop.add_reader(context.engine.fileno(), self.dispatch_events)
        context.listener.serve(context.event_loop, context.identity, self._admit)

    def observe(self, batch: WatchBatch) -> None:
        if self._closed_by is not None:
            return
        if batch.snapshot:
            for alias in self.reconcilers.keys() - {view.alias for view in batch.views}:
                self.reconcilers[alias].observe_plan(None)
                self.reconcilers[alias].observe(self.reconcilers[alias].record, None)
        for view in batch.views:
            if view.spec or view.planned or view.alias in self.reconcilers:
                reconciler = self._peer(view.alias)
                reconciler.observe_plan(view.planned)
                reconciler.observe(view.record, view.spec)
        self.peer_events.observe(batch)

    def declare(self, alias: str, spec: ConnectionSpec) -> None:
        with self._attending(alias) as reconciler:
            reconciler.spec_for(spec)

    async def await_link(self, alias: str, timeout: float | None) -> None:
        with self._attending(alias) as reconciler:
            await wait_for_link.link_as_declared(self._context, reconciler, timeout)

    async def link_for_use(self, alias: str) -> Link:
        with self._attending(alias) as reconciler:
            return await wait_for_link.link_for_use(self._context, reconciler)

    def expect_mail(self, alias: str) -> None:
        """Get a link for those who await a letter from `alias`, or fail them."""
        if alias not in self._awaited and self._context.engine.has_receivers(alias):
            self._awaited.add(alias)
            self._context.event_loop.spawn(self._serve_receivers(alias))

    async def look_up(self, alias: str, keys: Sequence[str | int]) -> tuple[Link, list[Found]]:
        with self._attending(alias) as reconciler:
            for retries_left in reversed(range(_LOOKUP_TRIES)):
                link = await wait_for_link.link_for_use(self._context, reconciler)
                try:
                    found = await link.look_up(keys)
                    break
                except PeerUnavailable:
                    # The link may have been renewed, or have died with a restarted peer ready.
                    if link.core.failure is None or not retries_left:
                        raise
        return link, found

    async def resolve(self, alias: str, names: list[str]) -> dict[str, _core.RemoteRegion]:
        with self._attending(alias):
            _, found = await self.look_up(alias, names)
        handles = {}
        for name, result in zip(names, found, strict=True):
            if isinstance(result, MeshError):
                raise result
            handles[name] = result
        return handles

    async def disconnect(self, alias: str) -> None:
        with self._attending(alias) as reconciler:
            if reconciler.healthy_link is None:
                await wait_for_link.refresh(self._context, reconciler)
            if reconciler.healthy_link is None and reconciler.record is not None:
                reconciler.refused_run = reconciler.record.run
            elif reconciler.peer is not None:
                reconciler.refused_run = reconciler.peer.run_id
            reconciler.part("this agent disconnected it", "it has disconnected this agent")
        links = [link for owner, link in self._links.values() if owner.alias == alias]
        await self._within_timeout(links, [link.until_quiesced() for link in links])

    def revoke(self, regions: list[int], are_named: bool, expires: float | None) -> Awaitable[None]:
        """Make every peer, and every queued transfer of ours, let go of withdrawn regions."""
        for reconciler in (
            self.reconcilers.values() if are_named else ()
        ):  # no transfer of ours uses a loan
            if reconciler.peer is not None:
                reconciler.peer.core.purge()
        holders = [link for _, link in self._links.values() if link.holds_any(regions)]
        return self._within_timeout(holders, [link.revoke(regions, expires) for link in holders])

    def busy_at(self) -> float:
        """From any thread: when bytes were last known to be under way with some peer."""
        runs = [run for reconciler in self.reconcilers.copy().values() if (run := reconciler.peer)]
        if any(run.core.is_busy for run in runs):
            return time.monotonic()
        return max((run.busy_at for run in runs), default=0.0)

    async def close(self, error: MeshError, goodbye: str) -> None:
        """End all links for good. Raises if a frozen peer may still touch our memory."""
        self._closed_by = self._closed_by or error
        self._context.listener.close()
        for reconciler in list(self.reconcilers.values()):
            reconciler.observe_plan(None)
            reconciler.part(str(error), goodbye)
            reconciler.error = error
            if reconciler.peer is not None:
                reconciler.peer.end(error)
        self.reconcilers.clear()
        self._context.engine.fail_receivers(None, error)
        links = [link for _, link in self._links.values()]
        await self._within_timeout(links, [link.until_quiesced() for link in links])

    async def settle(self) -> None:
        """Wait for every transfer that is under way, this agent's or a peer's."""
        await asyncio.gather(*(link.settle() for _, link in self._links.values()))

    def send_retentions(self, run: Peer) -> None:
        for _, link in self._links.values():
            if link.peer is run and link.core.failure is None:
                link.send_retentions()

    def note_nics_changed(self) -> None:
        for _, link in self._links.values():
            link.nudged.set()

    def dispatch_events(self) -> bool:
        """Returns whether there may be more."""
        for _ in range(_EVENTS_PER_TURN):
            if (event := self._context.engine.next_event()) is None:
                return False
            kind, subject, detail, payload = event
            if kind == _core.EVENT_DONE:
                continue  # taking the event has called its listeners
            if kind == _core.EVENT_INBOX_FULL:
                _log.warning(
                    "refusing what peer %r and others send: this agent holds as many unread %s as "
                    "MESHRDMA_UNREAD_MIB allows",
                    *(payload.decode(), ("notifications", "immediates", "messages")[detail]),
                )
            elif subject in self._links:
                self._on_link_event(kind, *self._links[subject], detail, payload)
            elif (
                (reconciler := self._by_run.get(subject))
                and reconciler.peer
                and reconciler.peer.core.id == subject
            ):
                if kind == _core.EVENT_REVOKED:
                    reconciler.peer.forget(detail)
                else:
                    self._unpark(reconciler)
        return True

    def link_started(self, reconciler: Reconciler, link: Link) -> None:
        self._links[link.core.id] = (reconciler, link)
        self._by_run = {
            key: known for key, known in self._by_run.items() if known is not reconciler
        }
        self._by_run[link.peer.core.id] = reconciler
        link.send_retentions()
        _remember(self._ever_linked, reconciler.alias, None)

    def peer_changed(self, reconciler: Reconciler) -> None:
        self.peer_events.review(reconciler.alias)
        self._note_standing(reconciler)
        if (link := reconciler.healthy_link) and link.peer.core.has_parked:
            self._unpark(reconciler)
        if reconciler.is_attempting or self._callers[reconciler.alias] or self._closed_by:
            return
        reconciler.drop_idle_spec()
        self._note_departure(reconciler)
        self._note_standing(reconciler)
        is_wanted = (
            reconciler.spec or reconciler.their_spec or reconciler.planned or reconciler.link
        )
        if not is_wanted and self.reconcilers.get(reconciler.alias) is reconciler:
            self._forget(reconciler)

    def _note_departure(self, reconciler: Reconciler) -> None:
        """A declared connection awaits its peer's restart, but most that leave never come back."""
        if not (reconciler.spec and reconciler.has_linked) or reconciler.record or reconciler.link:
            self._departed.pop(reconciler, None)
            return
        self._departed[reconciler] = None
        if len(self._departed) > _DEPARTED_PEERS_AWAITED:
            del self._departed[oldest := next(iter(self._departed))]
            oldest.drop_idle_spec(even_if_declared=True)
            self.peer_changed(oldest)

    def _forget(self, reconciler: Reconciler) -> None:
        """Unless the program still has handles on its regions, which must be able to heal."""
        if (run := reconciler.peer) is not None:
            if run.core.has_parked:
                return
            run.drop_cache(lambda _: self._context.event_loop.post(self.peer_changed, reconciler))
            if list(run.handles.values()):  # its length may still count one that is being freed
                return
            self._by_run.pop(run.core.id, None)
            run.end(StaleRegion(f"peer {reconciler.alias!r} has unregistered it, or has left"))
        del self.reconcilers[reconciler.alias]
        if reconciler.refused_run is not None:
            _remember(self._refused, reconciler.alias, reconciler.refused_run)

    def _note_standing(self, reconciler: Reconciler) -> None:
        standing = reconciler.standing
        if self.reconcilers.get(reconciler.alias) is reconciler and standing != self.standings.get(
            reconciler.alias
        ):
            if standing is None:
                del self.standings[reconciler.alias]
            else:
                self.standings[reconciler.alias] = standing
            self._context.presence.report_soon(SETTLING_DELAY)

    def _peer(self, alias: str) -> Reconciler:
        if self._closed_by is not None:
            raise type(self._closed_by)(str(self._closed_by))
        if alias not in self.reconcilers:
            reconciler = self.reconcilers[alias] = Reconciler(self._context, alias, self)
            reconciler.was_known = alias in self._ever_linked
            reconciler.refused_run = self._refused.pop(alias, None)
        return self.reconcilers[alias]

    @contextlib.contextmanager
    def _attending(self, alias: str) -> Iterator[Reconciler]:
        """The peer, kept from being forgotten meanwhile."""
        reconciler = self._peer(alias)
        self._callers[alias] += 1
        try:
            yield reconciler
        finally:
            self._callers[alias] -= 1
            if not self._callers[alias]:
                del self._callers[alias]
            self.peer_changed(reconciler)

    def _admit(self, handshake: Handshake) -> None:
        with self._attending(handshake.alias) as reconciler:
            reconciler.admit(handshake)

    def _linked_run(self, alias: str) -> str | None:
        link = self.reconcilers[alias].link if alias in self.reconcilers else None
        return link.peer.run_id if link else None

    def _on_link_event(
        self, kind: int, reconciler: Reconciler, link: Link, detail: int, payload: bytes
    ) -> None:
        if kind == _core.EVENT_MESSAGE:
            if link.core.failure is None:
                link.receive(payload)
        elif kind == _core.EVENT_RELEASED:
            link.note_released(detail)
        else:
            reason = payload.decode(errors="replace")
            reconciler.note_link_down(link, reason)
            self._context.event_loop.spawn(self._bury(link))
            if self._context.retentions.run_of(reconciler.alias) == link.peer.run_id:
                self._context.event_loop.spawn(
                    self._review_retentions(reconciler.alias, link.peer.run_id)
                )
            if link.is_draining:
                self.expect_mail(reconciler.alias)
            elif link.was_attached:
                self._context.engine.fail_receivers(reconciler.alias, PeerUnavailable(reason))

    async def _serve_receivers(self, alias: str) -> None:
        engine = self._context.engine
        try:
            try:
                await self.link_for_use(alias)
            except ConnectTimeout as error:
                if alias in self._ever_linked:
                    raise
                _log.warning("still waiting for a message, but there is %s", error)
                while engine.has_receivers(alias) and alias not in self._ever_linked:
                    with contextlib.suppress(ConnectTimeout):  # it may yet start
                        await self.link_for_use(alias)
        except MeshError as error:
            engine.fail_receivers(alias, error)
        finally:
            self._awaited.discard(alias)

    async def _review_retentions(self, alias: str, run: str) -> None:
        """Pins outlast a link only if the same run comes back on another."""
        try:
            if (await self.link_for_use(alias)).peer.run_id == run:
                return
        except MeshError as error:
            _log.info("releasing the pins of %r: %s", alias, error)
        if self._context.retentions.run_of(alias) == run:
            self._context.retentions.set(alias, run, ())

    async def _bury(self, link: Link) -> None:
        await link.until_quiesced()
        del self._links[link.core.id]

    def _unpark(self, reconciler: Reconciler) -> None:
        if reconciler.alias not in self._unparking and self._closed_by is None:
            self._unparking.add(reconciler.alias)
            self._context.event_loop.spawn(self._serve_parked(reconciler.alias))

    async def _serve_parked(self, alias: str) -> None:
        """Get a link for the transfers that were submitted without one, or fail them."""
        try:
            while (
                (reconciler := self.reconcilers.get(alias))
                and (run := reconciler.peer)
                and run.core.has_parked
            ):
                try:
                    with self._attending(alias):
                        link = await wait_for_link.link_for_use(self._context, reconciler)
                except MeshError as error:
                    run.core.fail_parked(error)
                else:
                    if link.core.registers_memory:
                        await self._context.event_loop.offload(link.peer.core.resume)
                    else:
                        link.peer.core.resume()
        finally:
            self._unparking.discard(alias)

    async def _within_timeout(self, links: list[Link], waits: list[Awaitable[None]]) -> None:
        if not waits:
            return
        timeout = self._context.settings.timeout
        try:
            async with asyncio.timeout(2 * timeout):
                await asyncio.gather(*waits)
        except TimeoutError:
            stuck = [
                link.peer.alias
                for link in links
                if link.core.failure and not link.core.is_quiesced()
            ]
            raise PeerUnavailable(
                f"peer {', '.join(map(repr, stuck))} is frozen in the middle of a copy to or from "
                "this process. The memory stays held; try again once it has resumed or been killed"
            ) from None


def _remember(table: dict[str, T], alias: str, value: T) -> None:
    table.pop(alias, None)
    table[alias] = value
    if len(table) > _ALIASES_REMEMBERED:
        del table[next(iter(table))]
