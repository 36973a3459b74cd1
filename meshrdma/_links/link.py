"""A running link, as the agent sees it: lookups and revocations in both directions."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence

import msgspec

from ctrlplane._schema.models import ConnectionSpec
from meshrdma import _core
from meshrdma._base.event_loop import poll
from meshrdma._errors import MeshError, PeerUnavailable, RegistrationError, StaleRegion
from meshrdma._links.context import Context
from meshrdma._links.peer import Peer
from meshrdma._memory.registry import Registration
from meshrdma._memory.test_pattern import SAMPLE_KEY
from meshrdma._wireup.channel import decode
from meshrdma._wireup.negotiation import Choice
from meshrdma._wireup.protocol import (
    MAX_KEYS_PER_LOOKUP,
    Answer,
    Busy,
    Drain,
    Failure,
    Grant,
    Lookup,
    Retained,
)

_log = logging.getLogger("meshrdma")

_REVOKE_GRACE = 5.0  # a holder that has not let go by then loses the link
_NIC_GRACE = 1.0  # for the reads that a NIC has been given, which would break it if refused

Found = _core.RemoteRegion | MeshError


class Link:
    """For the event loop's thread, though any thread may read its attributes."""

    def __init__(
        self,
        context: Context,
        run: Peer,
        choice: Choice,
        spec: ConnectionSpec,
        peer_dials: int,
        heartbeat_period: float,
    ) -> None:
        self.core = choice.lanes.core
        self.peer = run
        self.choice = choice
        self.is_draining = False  # new transfers are parked for the next link
        self.was_attached = False
        self.nudged = asyncio.Event()  # our NICs have changed, or the link has closed
        self.spec = spec  # ours, at the time
        self.peer_dials = peer_dials  # a dial of the peer's up to this number is no news
        self._context = context
        self._heartbeat_period = heartbeat_period
        self._serials = itertools.count()
        self._requests: dict[int, asyncio.Future[list[Found]]] = {}
        self._granted: set[int] = set()  # our regions that the peer may be using
        self._released = asyncio.Event()

    @property
    def open_requests(self) -> int:
        return len(self._requests)

    def close(self, reason: str, goodbye: str) -> None:
        """Our lanes are dead on return. A same-host peer may still be finishing a copy."""
        self.core.close(reason, goodbye)
        for answer in self._requests.values():
            if not answer.done():
                answer.set_result([])
        self._released.set()
        self.nudged.set()

    def renew(self, reason: str) -> None:
        """Close it once both ends have finished their transfers, so that none of them fails."""
        if not self.is_draining:
            self.is_draining = True
            self._context.event_loop.spawn(self._renew(reason))

    async def settle(self) -> None:
        """Wait until both ends have finished the transfers that they have begun."""
        self.renew("its agent is draining")
        await poll(lambda: self.core.failure is not None)

    async def until_quiesced(self) -> None:
        """For a closed link: wait until the peer cannot be touching our memory."""
        await poll(self.core.is_quiesced)

    def receive(self, payload: bytes) -> None:
        try:
            message = decode(payload, Lookup | Drain | Busy | Retained | Answer)
        except PeerUnavailable as error:
            self.close(str(error), "it could not read a message")
            return
        if isinstance(message, Lookup):
            self._context.event_loop.spawn(self._answer(message))
            return
        if isinstance(message, Busy):
            self.peer.busy_at = time.monotonic()
            return
        if isinstance(message, Retained):
            self._context.retentions.set(self.peer.alias, self.peer.run_id, message.regions)
            return
        if isinstance(message, Drain):
            self.is_draining = True
            self._context.event_loop.spawn(self._drain(answering=message.serial))
            return
        # Adopted now, in the order of events: a revocation may be right behind its grant.
        found = [self._adopt(result) for result in message.results]
        if (answer := self._requests.get(message.serial)) and not answer.done():
            answer.set_result(found)

    async def look_up(self, keys: Sequence[str | int]) -> list[Found]:
        found: list[Found] = []
        for start in range(0, len(keys), MAX_KEYS_PER_LOOKUP):
            found += await self._ask(list(keys[start : start + MAX_KEYS_PER_LOOKUP]))
        return found

    @contextlib.contextmanager
    def saying_busy(self) -> Iterator[None]:
        """For awaiting transfers that the peer waits for too, and whose progress it cannot see."""

        timer: asyncio.TimerHandle

        def say() -> None:
            nonlocal timer
            self.peer.busy_at = time.monotonic()
            self.core.send(msgspec.msgpack.encode(Busy()))
            timer = loop.call_later(self._heartbeat_period, say)

        loop = self._context.event_loop.loop
        timer = loop.call_later(self._heartbeat_period, say)
        try:
            yield
        finally:
            timer.cancel()

    def send_retentions(self) -> None:
        """They hold for every lookup that is sent after this."""
        if self.peer.retentions is not None:
            self.core.send(msgspec.msgpack.encode(Retained(list(self.peer.retentions))))

    def note_released(self, region: int) -> None:
        self._granted.discard(region)
        self._released.set()

    def revoke(self, regions: list[int], expires: float | None) -> Awaitable[None]:
        """Ask now. The wait ends once the peer has let go of these regions, by consent or not."""
        for region in (held := self._granted.intersection(regions)):
            self.core.revoke(region)
        if expires is None:
            return self._until_released(held)
        return self._until_expired(
            held, expires + (_NIC_GRACE if self.core.registers_memory else 0)
        )

    async def _until_expired(self, held: set[int], expires: float) -> None:
        with contextlib.suppress(TimeoutError):  # it discards what it has read by now
            async with asyncio.timeout_at(expires):
                await self._until_released(held)

    async def _until_released(self, held: set[int]) -> None:
        try:
            async with asyncio.timeout(min(self._context.settings.timeout, _REVOKE_GRACE)):
                while not held.isdisjoint(self._granted) and self.core.failure is None:
                    self._released.clear()
                    await self._released.wait()
        except TimeoutError:
            _log.warning("peer %r did not let go of a region; dropping its link", self.peer.alias)
        if not held.isdisjoint(self._granted):
            self.close("it did not let go of a region in time", "it revoked a region")
            await self.until_quiesced()

    def holds_any(self, regions: list[int]) -> bool:
        return not self._granted.isdisjoint(regions)

    async def _renew(self, reason: str) -> None:
        await asyncio.gather(self._drain(), self._request(Drain))
        self.close(reason, reason)

    async def _drain(self, answering: int | None = None) -> None:
        with self.saying_busy():
            await poll(self.core.drain)
        if answering is not None:
            self.core.send(msgspec.msgpack.encode(Answer(answering, [])))

    async def _request(self, make: Callable[[int], object]) -> list[Found]:
        """The results of the answer, or none if the link closes first."""
        serial = next(self._serials)
        answer: asyncio.Future[list[Found]] = self._context.event_loop.loop.create_future()
        self._requests[serial] = answer
        try:
            self.core.send(msgspec.msgpack.encode(make(serial)))
            return await answer if self.core.failure is None else []
        finally:
            del self._requests[serial]

    async def _ask(self, keys: list[str | int]) -> list[Found]:
        timeout = self._context.settings.timeout
        try:
            async with asyncio.timeout(timeout):
                found = await self._request(lambda serial: Lookup(serial, keys))
        except TimeoutError:
            raise PeerUnavailable(
                f"peer {self.peer.alias!r} did not answer a lookup within {timeout:g} s; "
                "it is frozen, or one of its threads never releases the GIL"
            ) from None
        if len(found) != len(keys):
            raise PeerUnavailable(self.core.failure or f"peer {self.peer.alias!r} answered in part")
        return found

    def _adopt(self, result: Grant | Failure) -> Found:
        if isinstance(result, Failure):
            return result.error()
        try:
            return self.peer.adopt(self.core, result)
        except MeshError as error:
            return error

    async def _answer(self, lookup: Lookup) -> None:
        registry = self._context.registry
        keys = lookup.keys[:MAX_KEYS_PER_LOOKUP]
        if SAMPLE_KEY in keys:
            registry.lend_sample(self._context.identity.run)
        registry.end_moved(it.description.name for it in map(registry.find, keys) if it)
        while True:
            entries = [registry.find(key) for key in keys]
            results = await self._grant_all(keys, entries)
            # No await from this check to the send, so that a revocation cannot slip between.
            if all(entry is None or registry.find(entry.id) for entry in entries):
                break
            await asyncio.sleep(0)  # a registration is being replaced
        self._granted.update(result.region for result in results if isinstance(result, Grant))
        self.core.send(msgspec.msgpack.encode(Answer(lookup.serial, results)))

    async def _grant_all(
        self, keys: list[str | int], entries: list[Registration | None]
    ) -> list[Grant | Failure]:
        known = self._context.registry.names() if None in entries else []

        def grant_all() -> list[Grant | Failure]:
            return [self._grant(*pair, known) for pair in zip(keys, entries, strict=True)]

        return (
            await self._context.event_loop.offload(grant_all)
            if self.core.registers_memory
            else grant_all()
        )

    def _grant(
        self, key: str | int, entry: Registration | None, known: list[str]
    ) -> Grant | Failure:
        me = f"peer {self._context.identity.alias!r}"
        if entry is None:
            return Failure.of(self._context.registry.not_found(str(key), me, known))
        try:
            access = self.core.pack_rkey(entry.handle)
            return Grant(entry.id, entry.description, entry.span.address, access)
        except RegistrationError as error:
            return Failure.of(RegistrationError(f"{me}: {error}"))
        except (StaleRegion, PeerUnavailable) as error:
            return Failure.of(error)
