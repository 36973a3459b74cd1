"""All of an agent's peers and links, and the routing of events to them."""

import asyncio
import collections
import contextlib
import logging
import time
from collections.abc import Awaitable, Iterator, Sequence
from typing import TypeVar

from ctrlplane._models import LinkReport, WatchBatch, Wish
from meshrdma import _core
from meshrdma._callbacks import Callbacks
from meshrdma._errors import ConnectTimeout, MeshError, PeerUnavailable, StaleRegion
from meshrdma._links import demand
from meshrdma._links.context import Context
from meshrdma._links.handshake import Meeting
from meshrdma._links.link import Found, Link
from meshrdma._links.peer import Peer
from meshrdma._links.roster import Roster
from meshrdma._links.run import Run
from meshrdma._presence import SETTLING_DELAY

T = TypeVar("T")

_log = logging.getLogger("meshrdma")

_EVENTS_PER_TURN = 256
_ALIASES_REMEMBERED = 16_384
_DEPARTED_PEERS_AWAITED = 1024
_LOOKUP_TRIES = 4


class Mesh:
    """For the event loop's thread, though any thread may copy `peers` and `standings`."""

    def __init__(self, context: Context, callbacks: Callbacks) -> None:
        self.peers: dict[str, Peer] = {}
        self.standings: dict[str, LinkReport] = {}
        self.roster = Roster(callbacks, self._linked_run)
        self._context = context
        self._links: dict[int, tuple[Peer, Link]] = {}  # from their start until they are quiet
        self._by_run: dict[int, Peer] = {}
        self._callers: collections.Counter[str] = collections.Counter()
        self._unparking: set[str] = set()
        self._awaited: set[str] = set()
        self._ever_linked: dict[str, None] = {}  # the latest aliases, oldest first
        self._refused: dict[str, str] = {}  # likewise, with their runs that were disconnected
        self._departed: dict[Peer, None] = {}  # that `connect_to` still wants, oldest first
        self._closed_by: MeshError | None = None

    def start(self) -> None:
        context = self._context
        context.reactor.loop.add_reader(context.engine.fileno(), self.dispatch_events)
        context.listener.serve(context.reactor, context.identity, self._admit)

    def observe(self, batch: WatchBatch) -> None:
        if self._closed_by is not None:
            return
        if batch.snapshot:
            for alias in self.peers.keys() - {view.alias for view in batch.views}:
                self.peers[alias].observe_plan(None)
                self.peers[alias].observe(self.peers[alias].record, None)
        for view in batch.views:
            if view.wish or view.planned or view.alias in self.peers:
                peer = self._peer(view.alias)
                peer.observe_plan(view.planned)
                peer.observe(view.record, view.wish)
        self.roster.observe(batch)

    def declare(self, alias: str, wish: Wish) -> None:
        with self._attending(alias) as peer:
            peer.wish_for(wish)

    async def await_link(self, alias: str, timeout: float | None) -> None:
        with self._attending(alias) as peer:
            await demand.link_as_declared(self._context, peer, timeout)

    async def link_for_use(self, alias: str) -> Link:
        with self._attending(alias) as peer:
            return await demand.link_for_use(self._context, peer)

    def expect_mail(self, alias: str) -> None:
        """Get a link for those who await a letter from `alias`, or fail them."""
        if alias not in self._awaited and self._context.engine.awaits_mail(alias):
            self._awaited.add(alias)
            self._context.reactor.spawn(self._serve_receivers(alias))

    async def look_up(self, alias: str, keys: Sequence[str | int]) -> tuple[Link, list[Found]]:
        with self._attending(alias) as peer:
            for retries_left in reversed(range(_LOOKUP_TRIES)):
                link = await demand.link_for_use(self._context, peer)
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
        with self._attending(alias) as peer:
            if peer.healthy_link is None:
                await demand.refresh(self._context, peer)
            if peer.healthy_link is None and peer.record is not None:
                peer.refused_run = peer.record.run
            elif peer.run is not None:
                peer.refused_run = peer.run.nonce
            peer.part("this agent disconnected it", "it has disconnected this agent")
        links = [link for owner, link in self._links.values() if owner.alias == alias]
        await self._within_timeout(links, [link.until_quiet() for link in links])

    def revoke(self, regions: list[int], are_named: bool, expires: float | None) -> Awaitable[None]:
        """Make every peer, and every queued transfer of ours, let go of withdrawn regions."""
        for peer in self.peers.values() if are_named else ():  # no transfer of ours uses a loan
            if peer.run is not None:
                peer.run.core.purge()
        holders = [link for _, link in self._links.values() if link.holds_any(regions)]
        return self._within_timeout(holders, [link.revoke(regions, expires) for link in holders])

    def busy_at(self) -> float:
        """From any thread: when bytes were last known to be under way with some peer."""
        runs = [run for peer in self.peers.copy().values() if (run := peer.run)]
        if any(run.core.is_busy for run in runs):
            return time.monotonic()
        return max((run.busy_at for run in runs), default=0.0)

    async def close(self, error: MeshError, goodbye: str) -> None:
        """End all links for good. Raises if a frozen peer may still touch our memory."""
        self._closed_by = self._closed_by or error
        self._context.listener.close()
        for peer in list(self.peers.values()):
            peer.observe_plan(None)
            peer.part(str(error), goodbye)
            peer.error = error
            if peer.run is not None:
                peer.run.end(error)
        self.peers.clear()
        self._context.engine.fail_receivers(None, error)
        links = [link for _, link in self._links.values()]
        await self._within_timeout(links, [link.until_quiet() for link in links])

    async def settle(self) -> None:
        """Wait for every transfer that is under way, this agent's or a peer's."""
        await asyncio.gather(*(link.settle() for _, link in self._links.values()))

    def send_pins(self, run: Run) -> None:
        for _, link in self._links.values():
            if link.run is run and link.core.failure is None:
                link.send_pins()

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
            elif (peer := self._by_run.get(subject)) and peer.run and peer.run.core.id == subject:
                if kind == _core.EVENT_REVOKED:
                    peer.run.forget(detail)
                else:
                    self._unpark(peer)
        return True

    def link_started(self, peer: Peer, link: Link) -> None:
        self._links[link.core.id] = (peer, link)
        self._by_run = {key: known for key, known in self._by_run.items() if known is not peer}
        self._by_run[link.run.core.id] = peer
        link.send_pins()
        _remember(self._ever_linked, peer.alias, None)

    def peer_changed(self, peer: Peer) -> None:
        self.roster.review(peer.alias)
        self._note_standing(peer)
        if (link := peer.healthy_link) and link.run.core.has_parked:
            self._unpark(peer)
        if peer.is_attempting or self._callers[peer.alias] or self._closed_by:
            return
        peer.drop_idle_wish()
        self._note_departure(peer)
        self._note_standing(peer)
        is_wanted = peer.wish or peer.their_wish or peer.planned or peer.link
        if not is_wanted and self.peers.get(peer.alias) is peer:
            self._forget(peer)

    def _note_departure(self, peer: Peer) -> None:
        """A declared connection awaits its peer's restart, but most that leave never come back."""
        if not (peer.wish and peer.has_linked) or peer.record or peer.link:
            self._departed.pop(peer, None)
            return
        self._departed[peer] = None
        if len(self._departed) > _DEPARTED_PEERS_AWAITED:
            del self._departed[oldest := next(iter(self._departed))]
            oldest.drop_idle_wish(even_if_declared=True)
            self.peer_changed(oldest)

    def _forget(self, peer: Peer) -> None:
        """Unless the program still has handles on its regions, which must be able to heal."""
        if (run := peer.run) is not None:
            if run.core.has_parked:
                return
            run.drop_cache(lambda _: self._context.reactor.post(self.peer_changed, peer))
            if list(run.handles.values()):  # its length may still count one that is being freed
                return
            self._by_run.pop(run.core.id, None)
            run.end(StaleRegion(f"peer {peer.alias!r} has unregistered it, or has left"))
        del self.peers[peer.alias]
        if peer.refused_run is not None:
            _remember(self._refused, peer.alias, peer.refused_run)

    def _note_standing(self, peer: Peer) -> None:
        standing = peer.standing
        if self.peers.get(peer.alias) is peer and standing != self.standings.get(peer.alias):
            if standing is None:
                del self.standings[peer.alias]
            else:
                self.standings[peer.alias] = standing
            self._context.presence.report_soon(SETTLING_DELAY)

    def _peer(self, alias: str) -> Peer:
        if self._closed_by is not None:
            raise type(self._closed_by)(str(self._closed_by))
        if alias not in self.peers:
            peer = self.peers[alias] = Peer(self._context, alias, self)
            peer.was_known = alias in self._ever_linked
            peer.refused_run = self._refused.pop(alias, None)
        return self.peers[alias]

    @contextlib.contextmanager
    def _attending(self, alias: str) -> Iterator[Peer]:
        """The peer, kept from being forgotten meanwhile."""
        peer = self._peer(alias)
        self._callers[alias] += 1
        try:
            yield peer
        finally:
            self._callers[alias] -= 1
            if not self._callers[alias]:
                del self._callers[alias]
            self.peer_changed(peer)

    def _admit(self, meeting: Meeting) -> None:
        with self._attending(meeting.alias) as peer:
            peer.admit(meeting)

    def _linked_run(self, alias: str) -> str | None:
        link = self.peers[alias].link if alias in self.peers else None
        return link.run.nonce if link else None

    def _on_link_event(
        self, kind: int, peer: Peer, link: Link, detail: int, payload: bytes
    ) -> None:
        if kind == _core.EVENT_MESSAGE:
            if link.core.failure is None:
                link.receive(payload)
        elif kind == _core.EVENT_RELEASED:
            link.note_released(detail)
        else:
            reason = payload.decode(errors="replace")
            peer.note_link_down(link, reason)
            self._context.reactor.spawn(self._bury(link))
            if self._context.pins.run_of(peer.alias) == link.run.nonce:
                self._context.reactor.spawn(self._review_pins(peer.alias, link.run.nonce))
            if link.is_draining:
                self.expect_mail(peer.alias)
            elif link.was_attached:
                self._context.engine.fail_receivers(peer.alias, PeerUnavailable(reason))

    async def _serve_receivers(self, alias: str) -> None:
        engine = self._context.engine
        try:
            try:
                await self.link_for_use(alias)
            except ConnectTimeout as error:
                if alias in self._ever_linked:
                    raise
                _log.warning("still waiting for a message, but there is %s", error)
                while engine.awaits_mail(alias) and alias not in self._ever_linked:
                    with contextlib.suppress(ConnectTimeout):  # it may yet start
                        await self.link_for_use(alias)
        except MeshError as error:
            engine.fail_receivers(alias, error)
        finally:
            self._awaited.discard(alias)

    async def _review_pins(self, alias: str, run: str) -> None:
        """Pins outlast a link only if the same run comes back on another."""
        try:
            if (await self.link_for_use(alias)).run.nonce == run:
                return
        except MeshError as error:
            _log.info("releasing the pins of %r: %s", alias, error)
        if self._context.pins.run_of(alias) == run:
            self._context.pins.set(alias, run, ())

    async def _bury(self, link: Link) -> None:
        await link.until_quiet()
        del self._links[link.core.id]

    def _unpark(self, peer: Peer) -> None:
        if peer.alias not in self._unparking and self._closed_by is None:
            self._unparking.add(peer.alias)
            self._context.reactor.spawn(self._serve_parked(peer.alias))

    async def _serve_parked(self, alias: str) -> None:
        """Get a link for the transfers that were submitted without one, or fail them."""
        try:
            while (peer := self.peers.get(alias)) and (run := peer.run) and run.core.has_parked:
                try:
                    with self._attending(alias):
                        link = await demand.link_for_use(self._context, peer)
                except MeshError as error:
                    run.core.fail_parked(error)
                else:
                    if link.core.pins:
                        await self._context.reactor.offload(link.run.core.resume)
                    else:
                        link.run.core.resume()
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
                link.run.alias for link in links if link.core.failure and not link.core.is_quiet()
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
