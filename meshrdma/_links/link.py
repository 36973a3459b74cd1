"""The Python side of a running link: lookups, revocations and draining, in both directions."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Literal, TypeVar

import msgspec

from ctrlplane._schema.models import ConnectionSpec
from meshrdma import _core
from meshrdma._base.event_loop import poll
from meshrdma._errors import (
    MeshError,
    OutOfResources,
    PeerUnavailable,
    RegistrationError,
    StaleRegion,
)
from meshrdma._links.context import Context
from meshrdma._links.ipc_exports import IpcExports
from meshrdma._links.peer import Peer
from meshrdma._memory.registry import Registration
from meshrdma._memory.test_pattern import PATTERN_KEY
from meshrdma._transports.selection import Choice
from meshrdma._wireup.auth import Handshake
from meshrdma._wireup.channel import decode
from meshrdma._wireup.protocol import (
    MAX_KEYS_PER_LOOKUP,
    Busy,
    Drain,
    Failure,
    Lookup,
    Publish,
    RegionKey,
    Reply,
    Retain,
)

T = TypeVar("T")

_log = logging.getLogger("meshrdma")

_REVOKE_TIMEOUT = 5.0  # A peer that has not released a region by then loses its link.
# Reads that a NIC has been given get this much longer, as refusing one would break the link.
_NIC_READ_ALLOWANCE = 1.0

Found = _core.RemoteRegion | MeshError  # the result of looking up one region
_Message = Lookup | Publish | Drain | Busy | Retain | Reply


class Link:
    """One control socket and its lanes. `core` is the C link, which carries the transfers.

    A link is started (C owns the control socket), then attached (it carries our own transfers),
    perhaps draining, then closed, and at last quiesced (the peer can no longer touch our memory).
    Only the event loop thread may call its methods, but any thread may read its attributes.
    """

    def __init__(
        self,
        context: Context,
        peer: Peer,
        choice: Choice,
        spec: ConnectionSpec,
        handshake: Handshake,
        heartbeat_period: float,
    ) -> None:
        self.core = choice.lanes.core
        self.peer = peer
        self.choice = choice
        self.encryption: Literal["all", "control", "none"] = (
            "all" if choice.lanes.is_encrypted else "control" if handshake.channel.tls else "none"
        )
        self.is_draining = False  # While this is set, new transfers are parked for the next link.
        self.was_attached = False
        # This wakes `recovery.supervise`, when our NICs have changed or the link has closed.
        self.needs_review = asyncio.Event()
        self.spec = spec  # this end's spec when the link was set up
        # The peer's dials up to this number are older than this link.
        self.peer_dial_count = handshake.request.dial_count
        self.exports = IpcExports(self.core, choice.transport)
        self._context = context
        self._heartbeat_period = heartbeat_period
        self._serials = itertools.count()
        self._requests: dict[int, asyncio.Future[list[Found]]] = {}
        self._shared_regions: set[int] = set()  # our regions that the peer may be using
        self._released = asyncio.Event()
        self._busy_blocks = 0
        self._lookup_limits: set[asyncio.Timeout] = set()  # Each Busy starts them again.

    @property
    def note(self) -> str | None:
        """What keeps the link from its best speed, whether found in its set-up or since."""
        return "; ".join(filter(None, (self.choice.lanes.note, self.core.note))) or None

    @property
    def open_requests(self) -> int:
        return len(self._requests)

    def close(self, reason: str, goodbye: str) -> None:
        """Close the link. `reason` is for this end's errors, and `goodbye` is sent to the peer.

        Our lanes have stopped on return, but a same-host peer may still be finishing a copy.
        """
        self.core.close(reason, goodbye)
        for reply in self._requests.values():
            if not reply.done():
                reply.set_result([])
        self._released.set()
        self.needs_review.set()

    def renew(self, reason: str) -> None:
        """Drain and close the link, so that no transfer fails. The reconciler makes the next."""
        if not self.is_draining:
            self.is_draining = True
            self._context.event_loop.spawn(self._renew(reason))

    async def finish_transfers(self) -> None:
        """Wait until both ends have finished the transfers that they have begun."""
        self.renew("its agent is draining")
        await poll(lambda: self.core.failure is not None)

    async def until_quiesced(self, regions: set[int] | None = None) -> None:
        """Wait until the program may drop these regions, or all. The link must be closed."""
        await poll(self.core.is_quiesced)
        await self.exports.until_safe_to_drop(regions)

    async def run_registering(self, function: Callable[[], T]) -> T:
        """Call a function that may register memory. With a NIC that can block, so offload it."""
        if self.core.registers_memory:
            with self.reporting_busy():
                return await self._context.event_loop.offload(function)
        return function()

    def satisfies(self, spec: ConnectionSpec) -> bool:
        if spec == self.spec:
            return True
        lanes = self.choice.lanes
        here, there = zip(*lanes.rails, strict=True)
        return (
            spec.transport in (None, self.choice.transport)
            and (lanes.is_same_host or spec.qp_num <= lanes.width)
            and (not lanes.uses_ib_port or spec.ib_port in (1, self.spec.ib_port))
            and (spec.local_device is None or {spec.local_device} == set(here))
            and (spec.peer_device is None or {spec.peer_device} == set(there))
        )

    def receive(self, payload: bytes) -> None:
        """Handle a message that the peer's Python side sent on the control socket."""
        try:
            message = decode(payload, _Message)
        except PeerUnavailable as error:
            self.close(str(error), "it could not read a message")
            return
        match message:
            case Lookup():
                self._context.event_loop.spawn(self._serve_lookup(message))
            case Publish():
                self._context.event_loop.spawn(self._publish(reply_to=message.serial))
            case Busy():
                self._note_busy()
            case Retain():
                self._context.retentions.set(self.peer.alias, self.peer.run_id, message.names)
            case Drain():
                self.is_draining = True
                self._context.event_loop.spawn(self._drain(reply_to=message.serial))
            case Reply():
                # Unpack the keys at once, since a region's revocation may be the very next event.
                found = [self._unpack(result) for result in message.results]
                if (reply := self._requests.get(message.serial)) and not reply.done():
                    reply.set_result(found)

    async def restore_handles(self) -> None:
        """Get new rkeys for the handles from earlier links, and drop those whose region is gone."""
        regions = list(self.peer.handles)
        for region, found in zip(regions, await self.look_up(regions), strict=True):
            if isinstance(found, OutOfResources):
                raise found  # The handle is still good, and the next link may restore it.
            if isinstance(found, MeshError):
                _log.debug("a handle did not survive the new link: %s", found)
                self.peer.forget(region)

    async def look_up(self, keys: Sequence[str | int]) -> list[Found]:
        found: list[Found] = []
        for start in range(0, len(keys), MAX_KEYS_PER_LOOKUP):
            found += await self._look_up_batch(list(keys[start : start + MAX_KEYS_PER_LOOKUP]))
        return found

    async def ask_to_publish(self) -> bool:
        """Wait until the peer has published its regions. Returns False if the link closes."""
        await self._request(Publish)
        return self.core.failure is None

    @contextlib.contextmanager
    def reporting_busy(self) -> Iterator[None]:
        """Send Busy regularly during the block.

        Use it around work that the peer waits for too, and whose progress it cannot see.
        """
        if not self._busy_blocks:
            self._report_busy_later()
        self._busy_blocks += 1
        try:
            yield
        finally:
            self._busy_blocks -= 1
            if not self._busy_blocks:
                self._busy_timer.cancel()

    def _report_busy_later(self) -> None:
        loop = self._context.event_loop.loop
        self._busy_timer = loop.call_later(self._heartbeat_period, self._report_busy)

    def _report_busy(self) -> None:
        self.peer.busy_at = time.monotonic()
        self._send(Busy())
        self._report_busy_later()

    def _note_busy(self) -> None:
        self.peer.busy_at = time.monotonic()
        for limit in self._lookup_limits:
            if not limit.expired():
                limit.reschedule(self.peer.busy_at + self._context.settings.timeout)

    def send_retentions(self) -> None:
        """Tell the peer which regions to keep. This applies to every lookup that is sent later."""
        if self.peer.retentions is not None:
            self._send(Retain(list(self.peer.retentions)))

    def has_shared_any(self, regions: list[int]) -> bool:
        return not self._shared_regions.isdisjoint(regions)

    def note_released(self, region: int) -> None:
        self._shared_regions.discard(region)
        self.exports.discard(region)
        self._released.set()

    def revoke(self, regions: list[int], expires: float | None) -> Awaitable[None]:
        """Ask the peer now to release these regions, and return the wait until it has.

        A peer that takes too long loses the link. With `expires`, the time at which the peer stops
        reading of its own accord, the wait also ends then.
        """
        for region in (in_use := self._shared_regions.intersection(regions)):
            self.core.revoke(region)
        if expires is None:
            return self._until_released(in_use)
        return self._until_expired(
            in_use, expires + (_NIC_READ_ALLOWANCE if self.core.registers_memory else 0)
        )

    async def _until_expired(self, in_use: set[int], expires: float) -> None:
        # The peer discards whatever it reads after `expires`.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(expires):
                await self._until_released(in_use)

    async def _until_released(self, in_use: set[int]) -> None:
        try:
            async with asyncio.timeout(min(self._context.settings.timeout, _REVOKE_TIMEOUT)):
                while not in_use.isdisjoint(self._shared_regions) and self.core.failure is None:
                    self._released.clear()
                    await self._released.wait()
        except TimeoutError:
            _log.warning("peer %r did not let go of a region; dropping its link", self.peer.alias)
        if not in_use.isdisjoint(self._shared_regions):
            self.close("it did not let go of a region in time", "it revoked a region")
            await self.until_quiesced(in_use)

    def _send(self, message: object) -> None:
        self.core.send(msgspec.msgpack.encode(message))

    async def _renew(self, reason: str) -> None:
        await asyncio.gather(self._drain(), self._request(Drain))
        self.close(reason, reason)

    async def _drain(self, reply_to: int | None = None) -> None:
        with self.reporting_busy():
            await poll(self.core.drain)
        if reply_to is not None:
            self._send(Reply(reply_to, []))

    async def _publish(self, reply_to: int) -> None:
        await self._context.registry.listing.until_published()
        self._send(Reply(reply_to, []))

    async def _request(self, make: Callable[[int], object]) -> list[Found]:
        """Send a request and return the reply's results, or no results if the link closes first."""
        serial = next(self._serials)
        reply: asyncio.Future[list[Found]] = self._context.event_loop.loop.create_future()
        self._requests[serial] = reply
        try:
            self._send(make(serial))
            return await reply if self.core.failure is None else []
        finally:
            del self._requests[serial]

    async def _look_up_batch(self, keys: list[str | int]) -> list[Found]:
        timeout = self._context.settings.timeout
        try:
            async with asyncio.timeout(timeout) as limit:
                self._lookup_limits.add(limit)
                try:
                    found = await self._request(lambda serial: Lookup(serial, keys))
                finally:
                    self._lookup_limits.remove(limit)
        except TimeoutError:
            raise PeerUnavailable(
                f"peer {self.peer.alias!r} did not answer a lookup within {timeout:g} s; "
                "it is frozen, one of its threads never releases the GIL, or the path to it "
                "drops large frames"
            ) from None
        if len(found) != len(keys):
            raise PeerUnavailable(self.core.failure or f"peer {self.peer.alias!r} answered in part")
        return found

    def _unpack(self, result: RegionKey | Failure) -> Found:
        if isinstance(result, Failure):
            return result.error()
        try:
            return self.peer.adopt(self.core, result)
        except MeshError as error:
            return error

    async def _serve_lookup(self, lookup: Lookup) -> None:
        registry = self._context.registry
        keys = lookup.keys[:MAX_KEYS_PER_LOOKUP]
        if PATTERN_KEY in keys:
            # `meshrdma doctor` reads this test pattern.
            registry.register_test_pattern(self._context.identity.run)
        registry.end_moved(it.description.name for it in map(registry.find, keys) if it)
        while True:
            entries = [registry.share(key) for key in keys]
            results = await self._pack_all(keys, entries)
            # Another thread may withdraw a shared region now, but only this one revokes it. There
            # is no await between this check and the send, so the revocation follows the reply.
            if all(entry is None or registry.find(entry.id) for entry in entries):
                break
            await asyncio.sleep(0)  # A registration is being replaced.
        self._shared_regions.update(
            result.region for result in results if isinstance(result, RegionKey)
        )
        self.exports.add(entries)
        self._send(Reply(lookup.serial, results))

    async def _pack_all(
        self, keys: list[str | int], entries: list[Registration | None]
    ) -> list[RegionKey | Failure]:
        # The peer raises only its first failure, so only that one is worth a search for near names.
        first_missing = keys[entries.index(None)] if None in entries else None
        return await self.run_registering(
            lambda: [self._pack(*pair, first_missing) for pair in zip(keys, entries, strict=True)]
        )

    def _pack(
        self, key: str | int, entry: Registration | None, first_missing: str | int | None
    ) -> RegionKey | Failure:
        me = f"peer {self._context.identity.alias!r}"
        if entry is None:
            suggests = key is first_missing and isinstance(key, str)
            return Failure.of(self._context.registry.not_found(str(key), me, suggests))
        try:
            packed_rkey = self.core.pack_rkey(entry.handle)
            return RegionKey(entry.id, entry.description, entry.span.address, packed_rkey)
        except RegistrationError as error:
            return Failure.of(RegistrationError(f"{me}: {error}"))
        except (StaleRegion, PeerUnavailable, OutOfResources) as error:
            return Failure.of(error)
