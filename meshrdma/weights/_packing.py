"""Puts a state's tensors into a publisher's store, as copies in slabs or in place."""

import array
from collections.abc import Iterable
from typing import Any

import numpy
import xxhash

from meshrdma._memory import dtypes
from meshrdma._memory.describe import describe
from meshrdma._memory.libraries import is_from
from meshrdma._memory.strided import Strided, copy_ranges, dense
from meshrdma.weights import _convert, _manifest
from meshrdma.weights._manifest import Kind, Layout, integers
from meshrdma.weights._slabs import Slab, aligned
from meshrdma.weights._state import LocalShard, wait_for_kernels
from meshrdma.weights._store import Store, region_of

_FIRST_SLAB = 2**20
_LARGEST_GUESS = 256 * 2**20
_REMEDY = "lower keep=, or publish with copy=False"


def check_dtype(dtype: Any) -> Any:
    """Return the torch or numpy dtype that floating-point tensors are to be converted to."""
    if isinstance(dtype, str):
        dtype = dtypes.from_name(dtype.removeprefix("torch."), "numpy")
    elif not is_from("torch", "dtype", dtype):
        dtype = numpy.dtype(dtype)
    if not _is_floating(dtypes.name_of(dtype)):
        raise ValueError(f"dtype must be a floating-point one, not {dtype}")
    return dtype


def _is_floating(name: str) -> bool:
    return name.startswith(("float", "bfloat"))


class Packer:
    """Builds one rank's layout and store. When `add` returns, copied tensors may change."""

    def __init__(self, dtype: Any, spare_slabs: list[Slab], *, copy: bool) -> None:
        self.slabs: list[Slab] = []
        self.origins_in_place: set[int] = set()
        self._dtype, self._spares, self._copy = dtype, spare_slabs, copy
        self._keys: list[str] = []  # A key comes once for each of its bands.
        self._kind_indexes: list[int] = []
        self._kinds: dict[
            Kind, tuple[int, Kind, int]
        ] = {}  # Each has its index, itself and its size.
        self._ties: dict[int, int] = {}
        self._regions: list[tuple[Any, Strided]] = []
        self._rows = array.array("q")  # Each untied shard has its region, address and size here.
        self._slab_region = self._free_from = self._free_to = 0

    def add(self, shards: list[tuple[str, LocalShard]], *, is_all: bool) -> None:
        """Unless `is_all`, more may follow, whose memory may then be that of these by chance."""
        wait_for_kernels(local.memory.gpu for _, local in shards)
        origins = integers([local.memory.origin for _, local in shards])
        distinct, counts = numpy.unique(origins, return_counts=True)
        repeated = set(distinct[counts > 1].tolist())
        firsts: dict[object, int] = {}
        to_copy = []
        for key, local in shards:
            position, memory, kind = len(self._keys), local.memory, self._kind_of(local)
            if kind not in self._kinds:
                self._kinds[kind] = len(self._kinds), kind, kind.nbytes
            kind_index, kind, nbytes = self._kinds[kind]
            self._keys.append(key)
            self._kind_indexes.append(kind_index)
            may_be_tied = nbytes and memory.origin in repeated
            if may_be_tied and firsts.setdefault(local.identity, position) != position:
                self._ties[position] = firsts[local.identity]
            elif self._copy or not memory.is_dense or isinstance(local.tensor, Strided):
                to_copy.append((len(self._rows), local, kind, nbytes))
                self._rows.extend((0, 0, nbytes))
            else:
                self._rows.extend((len(self._regions), memory.origin, nbytes))
                self._regions.append((local.tensor, memory))
                self.origins_in_place.add(memory.origin)
        if to_copy:
            self._reserve(sum(aligned(nbytes) for *_, nbytes in to_copy), is_all=is_all)
            self._copy_in(to_copy)

    def finish(self) -> tuple[Store, bytes, bytes]:
        """Hash the chunks. Return the store, the encoded layout and the hashes."""
        regions, origins, nbytes = integers(self._rows).reshape(-1, 3).T
        sizes, addresses = _manifest.chunks_of(nbytes, origins)
        store = Store(len(sizes))
        store.is_in_place = bool(self.origins_in_place)
        store.add(self._regions)
        counts = -(-nbytes // _manifest.CHUNK_BYTES)
        store.place(numpy.arange(len(sizes)), regions.repeat(counts), addresses)
        store.set_ready(slice(None))
        layout = Layout(self._keys, list(self._kinds), self._kind_indexes, self._ties)
        self._regions = []
        return store, _manifest.encode(layout), _hash(store, sizes)

    def _kind_of(self, local: LocalShard) -> Kind:
        memory, dtype = local.memory, self._dtype
        name, itemsize = memory.dtype, memory.itemsize
        if dtype is not None and _is_floating(name):
            name, itemsize = dtypes.name_of(dtype), dtype.itemsize
        return Kind(
            name, itemsize, memory.library or "numpy", local.shape, local.start, memory.shape
        )

    def _reserve(self, nbytes: int, *, is_all: bool) -> None:
        if self.slabs and self._free_from + nbytes <= self._free_to:
            return
        if not is_all:  # The total is unknown, so each slab is twice as large as the last.
            guess = min(2 * self.slabs[-1].nbytes, _LARGEST_GUESS) if self.slabs else _FIRST_SLAB
            nbytes = max(nbytes, guess)
        while self._spares and not self._spares[0].is_free_for(nbytes):
            del self._spares[0]
        self.slabs.append(self._spares.pop(0) if self._spares else Slab(nbytes, _REMEDY))
        lent = self.slabs[-1].lend()
        self._slab_region = len(self._regions)
        self._regions.append((lent, describe(lent)))
        self._free_from = self.slabs[-1].address
        self._free_to = self._free_from + self.slabs[-1].nbytes

    def _copy_in(self, to_copy: Iterable[tuple[int, LocalShard, Kind, int]]) -> None:
        plain = array.array("q")
        for row, local, kind, nbytes in to_copy:
            address, memory = self._free_from, local.memory
            self._rows[row], self._rows[row + 1] = self._slab_region, address
            self._free_from += aligned(nbytes)
            if kind.dtype != memory.dtype:
                _convert.copy(dense(address, kind.size, kind.itemsize), kind.dtype, local)
            elif memory.is_dense and not memory.gpu:
                plain.extend((address, memory.origin, nbytes))
            else:
                dense(address, kind.size, kind.itemsize).copy_from(memory)
        copy_ranges(*integers(plain).reshape(-1, 3).T)


def _hash(store: Store, sizes: _manifest.Integers) -> bytes:
    if not any(memory.gpu for _, memory in store.regions):
        return _manifest.hash_chunks(store.addresses, sizes).tobytes()
    scratch, digests = numpy.empty(_manifest.CHUNK_BYTES, numpy.uint8), []
    for address, size, region in zip(store.addresses, sizes, region_of(store.index), strict=True):
        chunk = dense(int(address), (int(size),), 1, store.regions[region][1].gpu)
        describe(scratch[:size]).copy_from(chunk)
        digests.append(xxhash.xxh3_128_digest(scratch[:size].data))
    return b"".join(digests)
