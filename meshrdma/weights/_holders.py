"""One holder of a version, as a reader uses it: another agent, or this one."""

from collections.abc import Callable
from typing import Any

import numpy
from msgspec import structs

from meshrdma._api.agent import PeerAgent
from meshrdma._core import Transfer
from meshrdma._cuda.streams import NO_WAIT
from meshrdma._errors import StaleRegion
from meshrdma._memory.describe import describe
from meshrdma._memory.strided import Strided, copy_ranges
from meshrdma._tensors.remote import RemoteTensor, RemoteTensors
from meshrdma.weights import _manifest
from meshrdma.weights._catalogue import Catalogue
from meshrdma.weights._directory import Offer, Part
from meshrdma.weights._manifest import Integers, Manifest
from meshrdma.weights._store import Store, offset_of, region_of

# It waits for a transfer with the holder, and returns the result or gives up.
Finish = Callable[["Holder", Transfer], Any]
# Each is a region's number, the source within that region, and the destination.
Move = tuple[int, Strided, Strided]


class Holder:
    def __init__(self, agent: PeerAgent, peer: str, record: Part | Offer) -> None:
        self.peer, self.record = peer, record
        self.failures = 0
        self.is_ahead = False  # It began before this reader, which may wait for its chunks.
        self._agent = agent
        self._retaining: Transfer | None = None
        self._index: Integers | None = None
        self._regions: dict[str, RemoteTensor] = {}

    @property
    def is_trusted(self) -> bool:
        """Only a publisher's own copy cannot have changed since it was hashed."""
        return isinstance(self.record, Part) and not self.record.is_in_place

    def begin(self) -> None:
        """Start to retain the version, or start again if that has failed."""
        was = self._retaining
        if was is None or (was.done() and was.exception() is not None):
            self._retaining = self._agent.retain(self.peer, f"{self.record.prefix}/manifests")

    def close(self) -> None:
        retaining, self._retaining = self._retaining, None
        if retaining is not None and not retaining.cancel():
            retaining.add_done_callback(lambda it: it.exception() or it.wait().release())

    def manifests(self, finish: Finish) -> list[Manifest]:
        content = finish(self, self._retained(finish).read())
        return _manifest.decode_manifests(content)

    def locate(self, catalogue: Catalogue, ids: Integers, finish: Finish) -> Integers:
        """Return the holder's index entry for each chunk."""
        if isinstance(self.record, Offer):
            low = int(ids.min())
            entries: Integers = self._read_index(slice(low, int(ids.max()) + 1), finish)[ids - low]
            return entries
        own, positions = catalogue.ranks[self.record.rank]
        entries = numpy.zeros(len(ids), numpy.int64)
        at = own.searchsorted(ids).clip(max=len(own) - 1)
        if len(own) and (has := own[at] == ids).any():
            if self._index is None:
                self._index = self._read_index(slice(None), finish)
            entries[has] = self._index[positions[at[has]]]
        return entries

    def read_chunks(
        self, entries: Integers, sizes: Integers, addresses: Integers, finish: Finish
    ) -> Transfer | None:
        """Start to read chunks into host memory. None means that they are there already."""
        regions, offsets = region_of(entries), offset_of(entries)
        follows = (offsets[1:] == offsets[:-1] + sizes[:-1]) & (regions[1:] == regions[:-1])
        follows &= addresses[1:] == addresses[:-1] + sizes[:-1]
        starts = numpy.flatnonzero(numpy.append(True, ~follows))
        runs = (
            regions[starts],
            offsets[starts],
            addresses[starts],
            numpy.add.reduceat(sizes, starts),
        )
        moves = [
            (region, Strided(offset, (size,), (1,), 1), Strided(address, (size,), (1,), 1))
            for region, offset, address, size in zip(*(it.tolist() for it in runs), strict=True)
        ]
        return self.read(moves, finish)

    def read(self, moves: list[Move], finish: Finish) -> Transfer | None:
        regions = self._look_up({str(region) for region, _, _ in moves}, finish)
        views, outs = [], []
        for region, source, target in moves:
            source, target = source.as_bytes(), target.as_bytes()
            views.append(
                regions[str(region)].view_bytes(source.shape, source.strides, source.origin)
            )
            outs.append(target)
        return RemoteTensors.of(views).read(outs, stream=NO_WAIT)

    def _retained(self, finish: Finish) -> RemoteTensor:
        self.begin()
        assert self._retaining is not None
        tensor: RemoteTensor = finish(self, self._retaining).tensor
        return tensor

    def _read_index(self, part: slice, finish: Finish) -> Integers:
        index: Integers = finish(self, self._look_up({"index"}, finish)["index"][part].read())
        return index

    def _look_up(self, names: set[str], finish: Finish) -> dict[str, RemoteTensor]:
        if missing := list(names - self._regions.keys()):
            self._retained(finish)
            whole = [f"{self.record.prefix}/{name}" for name in missing]
            found = finish(self, self._agent.remote_async(self.peer, whole))
            self._regions.update(zip(missing, found, strict=True))
        return self._regions


class OwnHolder(Holder):
    """This agent. Its reference to the store keeps the store's slabs from being reused."""

    def __init__(self, agent: PeerAgent, record: Part | Offer, store: Store) -> None:
        super().__init__(agent, agent.alias, record)
        self._store = store

    def begin(self) -> None:
        pass

    def close(self) -> None:
        self._store = Store(0)
        self._store.is_withdrawn = True

    def manifests(self, finish: Finish) -> list[Manifest]:
        return self._live().manifests

    def read(self, moves: list[Move], finish: Finish) -> None:
        store = self._live()
        held = {region: describe(store.regions[region][0]) for region, _, _ in moves}
        try:
            if any(it.origin != store.regions[region][1].origin for region, it in held.items()):
                raise StaleRegion("its tensors have been given other memory")
            plain: list[int] = []
            for region, source, target in moves:
                origin, gpu = held[region].origin + source.origin, held[region].gpu
                if not gpu and not target.gpu and source.strides == target.strides == (1,):
                    plain += target.origin, origin, source.nbytes
                else:
                    target.copy_from(structs.replace(source, origin=origin, gpu=gpu))
            copy_ranges(*_manifest.integers(plain).reshape(-1, 3).T)
        finally:
            for memory in held.values():
                memory.release()

    def _read_index(self, part: slice, finish: Finish) -> Integers:
        return self._live().index[part].copy()

    def _live(self) -> Store:
        if self._store.is_withdrawn:
            raise StaleRegion("this agent has withdrawn it")
        return self._store
