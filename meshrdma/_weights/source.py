"""Reads from one holder of a version."""

from collections.abc import Sequence

import msgspec
from msgspec import structs

from ctrlplane._schema.models import Holder
from meshrdma import _core
from meshrdma._core import READ, RemoteRegion, Transfer
from meshrdma._cuda.streams import mask_of, wait_for_events
from meshrdma._errors import MeshError, RegionNotFound, StaleRegion, VersionUnavailable
from meshrdma._links.link import Link
from meshrdma._memory.strided import Strided
from meshrdma._runtime.runtime import Runtime
from meshrdma._weights import manifest
from meshrdma._weights.manifest import Manifest, Shard
from meshrdma._weights.moves import Move, within
from meshrdma._weights.version_store import Entry, VersionStore


class Source:
    """A reader's connection to one holder, with that holder's manifest and region handles.

    Only the event loop's thread may call `open`, `retain` and `release`.
    """

    def __init__(self, runtime: Runtime, holder: Holder) -> None:
        self.holder = holder
        self.is_on_this_host = False
        self.manifest = Manifest([])
        self._runtime = runtime
        self._shards: dict[str, Shard] = {}
        self._handles: dict[int, RemoteRegion] = {}
        self._link: Link | None = None
        self._is_retained = False

    async def open(self, *, retained: bool) -> None:
        """Connect and read the manifest. Whatever happens, the caller must call `release` later."""
        alias, served = self.holder.alias, self.holder.served
        link = self._link = await self._runtime.link_manager.link_for_use(alias)
        if link.peer.run_id != self.holder.run:
            raise VersionUnavailable(f"{alias!r} has restarted")
        self.is_on_this_host = link.choice.lanes.is_same_host
        if retained:
            self.retain()
        (handle,) = await self._look_up([served.manifest])
        content = bytearray(handle.nbytes)
        size, address = (len(content),), _core.buffer_address(content)
        views = [(handle, 0, address, 0, content, size, 1, (1,), (1,))]

        transfer = await link.run_registering(
            lambda: self._runtime.engine.submit_views(READ, views, None, None, None, None, None)
        )
        await transfer
        try:
            self._adopt(manifest.decode(content))
        except msgspec.DecodeError as error:
            raise VersionUnavailable(f"the manifest at {alias!r} is malformed: {error}") from None
        regions = list({shard.region for shard in self.manifest.shards})
        self._handles = dict(zip(regions, await self._look_up(regions), strict=True))

    def retain(self) -> None:
        if not self._is_retained:
            self._is_retained = True
            self._retentions().append(self.holder.served.manifest)
            self._announce_retentions()

    def release(self) -> None:
        if self._is_retained:
            self._is_retained = False
            self._retentions().remove(self.holder.served.manifest)
            self._announce_retentions()

    def has(self, move: Move) -> bool:
        shard = move.shard
        if (stored := self._shards.get(shard.key)) is shard:
            return True
        if stored is None:
            return False
        if stored.digest is None:
            return within(stored, move.indexes()) is not None
        # Ranks that publish the same box may have different values in it.
        return (stored.start, stored.size, stored.digest) == (shard.start, shard.size, shard.digest)

    def submit(self, moves: Sequence[Move], stream: object) -> Transfer:
        views = []
        for move in moves:
            stored, into = self._shards[move.shard.key], move.into
            origin, strides = stored.origin, stored.strides
            if move.ranges is not None or stored.size != move.shard.size:
                remote = self._elements(stored, 0, move)
                origin, strides = remote.origin, remote.strides
            handle = self._handles[stored.region]
            views.append((
                handle, origin, into.origin, into.gpu, into.hold,
                into.shape, into.itemsize, strides, into.strides,
            ))  # fmt: skip
        return self._runtime.engine.submit_views(READ, views, None, None, None, stream, None)

    def _elements(self, stored: Shard, base: int, move: Move) -> Strided:
        ranges = within(stored, move.indexes())
        assert ranges is not None
        whole = Strided(base + stored.origin, stored.size, stored.strides, stored.itemsize)
        return whole.part(ranges)

    def _adopt(self, found: Manifest) -> None:
        self.manifest, self._shards = found, {shard.key: shard for shard in found.shards}

    def _retentions(self) -> list[int]:
        assert self._link is not None
        if (peer := self._link.peer).retentions is None:
            peer.retentions = []
        return peer.retentions

    def _announce_retentions(self) -> None:
        assert self._link is not None
        self._runtime.link_manager.send_retentions(self._link.peer)

    async def _look_up(self, regions: list[int]) -> list[RemoteRegion]:
        alias, handles = self.holder.alias, []
        link, results = await self._runtime.link_manager.look_up(alias, regions)
        for result in results:
            has_restarted = link.peer.run_id != self.holder.run
            if has_restarted or isinstance(result, RegionNotFound | StaleRegion):
                raise VersionUnavailable(f"{alias!r} has withdrawn it")
            if isinstance(result, MeshError):
                raise result
            handles.append(result)
        return handles


class OwnSource(Source):
    """This agent itself as a holder. It has no link to itself, so it copies the bytes directly."""

    async def open(self, *, retained: bool) -> None:
        self.retain()
        if (entry := self._find_entry()) is None:
            raise VersionUnavailable("this agent has withdrawn it")
        self.is_on_this_host, self._entry = True, entry
        self._bases = {it.id: (it.span.address, it.span.gpu) for it in entry.buffers.regions}
        self._holds = [it.span.hold.copy() for it in entry.buffers.regions if it.span.hold]
        self._adopt(Manifest(entry.buffers.shards))

    def submit(self, moves: Sequence[Move], stream: object) -> Transfer:
        wait_for_events(_core.record_events(stream, mask_of(move.into.gpu for move in moves)))
        for move in moves:
            stored = self._shards[move.shard.key]
            base, gpu = self._bases[stored.region]
            move.into.copy_from(structs.replace(self._elements(stored, base, move), gpu=gpu))
        if self._find_entry() is not self._entry:
            raise StaleRegion("this agent has withdrawn it")
        return self._runtime.engine.submit_views(READ, [], None, None, None, None, None)

    def _find_entry(self) -> Entry | None:
        return self._runtime.extension(VersionStore).find(self.holder.served.manifest)

    def _retentions(self) -> list[int]:
        return self._runtime.extension(VersionStore).own_retentions

    def _announce_retentions(self) -> None:
        self._runtime.retentions.set(self.holder.alias, self.holder.run, self._retentions())
