"""One holder of a version, as a reader uses it."""

from collections.abc import Sequence

import msgspec
from msgspec import structs

from ctrlplane._schema.models import Holder
from meshrdma import _core
from meshrdma._core import READ, RemoteRegion, Transfer
from meshrdma._cuda.streams import mask_of, wait_for
from meshrdma._errors import MeshError, RegionNotFound, StaleRegion, VersionUnavailable
from meshrdma._links.link import Link
from meshrdma._memory.strided import Strided
from meshrdma._runtime.runtime import Runtime
from meshrdma._weights import manifest
from meshrdma._weights.manifest import Manifest, Shard
from meshrdma._weights.moves import Move, within
from meshrdma._weights.version_store import VersionStore


class Source:
    """Its coroutines and `unpin` are for the event loop's thread."""

    def __init__(self, runtime: Runtime, holder: Holder) -> None:
        self.holder = holder
        self.is_near = False  # on this host
        self.manifest = Manifest([])
        self._runtime = runtime
        self._places: dict[str, Shard] = {}
        self._handles: dict[int, RemoteRegion] = {}
        self._link: Link | None = None
        self._is_retained = False

    async def open(self, *, retained: bool) -> None:
        """Follow it with `unpin`, whatever happens."""
        link_manager, alias, served = (
            self._runtime.link_manager,
            self.holder.alias,
            self.holder.served,
        )
        link = self._link = await link_manager.link_for_use(alias)
        if link.peer.run_id != self.holder.run:
            raise VersionUnavailable(f"{alias!r} has restarted")
        self.is_near = link.choice.transport == "local"
        if retained:
            self.pin()
        (handle,) = await self._look_up([served.manifest])
        content = bytearray(handle.nbytes)
        size, address = (len(content),), _core.buffer_address(content)
        views = [(handle, 0, address, 0, content, size, 1, (1,), (1,), 1)]

        def read() -> Transfer:
            return self._runtime.engine.submit_views(READ, views, None, None, None, None, None)

        await (
            await self._runtime.event_loop.offload(read) if link.core.registers_memory else read()
        )
        try:
            self._adopt(manifest.decode(content))
        except msgspec.DecodeError as error:
            raise VersionUnavailable(f"the manifest at {alias!r} is malformed: {error}") from None
        regions = list({shard.region for shard in self.manifest.shards})
        self._handles = dict(zip(regions, await self._look_up(regions), strict=True))

    def pin(self) -> None:
        if not self._is_retained:
            self._is_retained = True
            self._retentions().append(self.holder.served.manifest)
            self._announce_retentions()

    def unpin(self) -> None:
        if self._is_retained:
            self._is_retained = False
            self._retentions().remove(self.holder.served.manifest)
            self._announce_retentions()

    def has(self, move: Move) -> bool:
        shard = move.shard
        if (place := self._places.get(shard.key)) is shard:
            return True
        if place is None:
            return False
        if place.digest is None:
            return within(place, move.indexes()) is not None
        # A tensor that every rank publishes may differ between them.
        return (place.start, place.size, place.digest) == (shard.start, shard.size, shard.digest)

    def submit(self, moves: Sequence[Move], stream: object) -> Transfer:
        views = []
        for move in moves:
            place, into = self._places[move.shard.key], move.into
            origin, strides = place.origin, place.strides
            if move.ranges is not None or place.size != move.shard.size:
                there = self._elements(place, 0, move)
                origin, strides = there.origin, there.strides
            handle = self._handles[place.region]
            views.append(
                (
                    handle,
                    origin,
                    into.origin,
                    into.gpu,
                    into.keeper,
                    into.shape,
                    into.itemsize,
                    strides,
                    into.strides,
                    into.unit,
                )
            )
        return self._runtime.engine.submit_views(READ, views, None, None, None, stream, None)

    def _elements(self, place: Shard, base: int, move: Move) -> Strided:
        ranges = within(place, move.indexes())
        assert ranges is not None
        whole = Strided(base + place.origin, place.size, place.strides, 1, place.itemsize, None)
        return whole.part(ranges)

    def _adopt(self, found: Manifest) -> None:
        self.manifest, self._places = found, {shard.key: shard for shard in found.shards}

    def _retentions(self) -> list[int]:
        assert self._link is not None
        if (run := self._link.peer).retentions is None:
            run.retentions = []
        return run.retentions

    def _announce_retentions(self) -> None:
        assert self._link is not None
        self._runtime.link_manager.send_retentions(self._link.peer)

    async def _look_up(self, regions: list[int]) -> list[RemoteRegion]:
        alias, handles = self.holder.alias, []
        link, results = await self._runtime.link_manager.look_up(alias, regions)
        for result in results:
            if link.peer.run_id != self.holder.run or isinstance(
                result, RegionNotFound | StaleRegion
            ):
                raise VersionUnavailable(f"{alias!r} has withdrawn it")
            if isinstance(result, MeshError):
                raise result
            handles.append(result)
        return handles


class OwnSource(Source):
    """This agent itself, which has no link to read through."""

    async def open(self, *, retained: bool) -> None:
        self.pin()
        if (
            entry := self._runtime.extension(VersionStore).find(self.holder.served.manifest)
        ) is None:
            raise VersionUnavailable("this agent has withdrawn it")
        self.is_near, self._held = True, entry
        self._bases = {loan.id: (loan.span.address, loan.span.gpu) for loan in entry.buffers.loans}
        self._keepers = [it.span.hold.copy() for it in entry.buffers.loans if it.span.hold]
        self._adopt(Manifest(entry.buffers.shards))

    def submit(self, moves: Sequence[Move], stream: object) -> Transfer:
        wait_for(_core.record_events(stream, mask_of(move.into.gpu for move in moves)))
        for move in moves:
            place = self._places[move.shard.key]
            base, gpu = self._bases[place.region]
            move.into.copy_from(structs.replace(self._elements(place, base, move), gpu=gpu))
        if (
            self._runtime.extension(VersionStore).find(self.holder.served.manifest)
            is not self._held
        ):
            raise StaleRegion("this agent has withdrawn it")
        return self._runtime.engine.submit_views(READ, [], None, None, None, None, None)

    def _retentions(self) -> list[int]:
        return self._runtime.extension(VersionStore).own_retentions

    def _announce_retentions(self) -> None:
        self._runtime.retentions.set(self.holder.alias, self.holder.run, self._retentions())
