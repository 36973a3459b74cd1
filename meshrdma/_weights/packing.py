"""Registers a state's tensors for readers, either in place or as copies.

Copies are packed into slabs, which are large host arrays that the agent owns.
"""

import sys
from typing import Any

from msgspec import structs

from meshrdma._cuda.streams import wait_for_events
from meshrdma._memory import dtypes
from meshrdma._memory.libraries import is_from
from meshrdma._memory.registry import Registration, Registry
from meshrdma._memory.span import span_of
from meshrdma._memory.strided import Strided, dense
from meshrdma._weights.manifest import Shard
from meshrdma._weights.overlap import Footprint
from meshrdma._weights.state import LocalShard, LocalShards, record_events_of

_ALIGNMENT = 64
_FIRST_SLAB = 2**20
_LARGEST_GUESS = 256 * 2**20


class VersionBuffers:
    """The shards of one served version, and the anonymous regions that they lie in.

    Whoever makes one must make sure that its regions are deregistered.
    """

    def __init__(self, registry: Registry) -> None:
        self.shards: list[Shard] = []
        self.regions: list[Registration] = []
        self.slabs: list[Any] = []
        self.footprint = Footprint()  # of the caller's tensors that are served in place
        self._registry = registry

    def register(self, tensor: Any) -> Registration:
        span = span_of(tensor)
        try:
            self.regions.append(self._registry.register_anonymous(span))
        except BaseException:
            span.release()
            raise
        return self.regions[-1]

    def add_in_place(
        self, local_shards: list[tuple[str, LocalShard]], *, with_digests: bool
    ) -> None:
        self.footprint = Footprint(local_shards)
        firsts: dict[object, Shard] = {}
        for key, local in local_shards:
            memory, identity = local.memory, local.identity
            if (first := firsts.get(identity)) is not None:
                self._add_alias(key, first, tie=first.key)
                continue
            region = self.register(local.tensor)
            digest = memory.digest() if with_digests else None
            firsts[identity] = self._add(key, local, memory.dtype, region, memory, digest)

    def add_copies(self, local_shards: LocalShards, dtype: Any, spare_slabs: list[Any]) -> None:
        """Copy the tensors into slabs.

        The size of a list is known, so it gets one slab. A generator gets more slabs as it goes.
        """
        firsts: dict[object, Shard] = {}
        wanted, used = _FIRST_SLAB, 0
        if is_generator := not isinstance(local_shards, list):
            digests: dict[object, int] = {}
        else:
            distinct = {local.identity: local for _, local in local_shards}.values()
            wanted = sum(_aligned(_packed_form(local, dtype)[2]) for local in distinct)
        for key, local in local_shards:
            first = firsts.get(identity := local.identity)
            if is_generator:  # The generator may have filled the same memory with new values.
                wait_for_events(record_events_of([(key, local)]))
                digest, before = local.memory.digest(), digests.get(identity)
                digests[identity], first = digest, first if digest == before else None
            if first is not None:
                # A generator's temporaries may have one address and equal bytes by chance.
                self._add_alias(key, first, tie=None if is_generator else first.key)
                continue
            name, itemsize, nbytes = _packed_form(local, dtype)
            if not self.slabs or used + nbytes > len(self.slabs[-1]):
                self.slabs.append(_slab(max(wanted, nbytes), spare_slabs))
                self.register(self.slabs[-1])
                wanted, used = min(2 * wanted, _LARGEST_GUESS), 0
            region = self.regions[-1]
            copy = dense(region.span.address + used, local.memory.shape, itemsize)
            if name == local.memory.dtype:
                copy.copy_from(local.memory)
            elif nbytes:
                _convert(local.tensor, self.slabs[-1][used : used + nbytes], name)
            used += _aligned(nbytes)
            firsts[identity] = self._add(key, local, name, region, copy, copy.digest())

    def _add(
        self,
        key: str,
        local: LocalShard,
        dtype: str,
        region: Registration,
        stored: Strided,
        digest: int | None,
    ) -> Shard:
        library = local.memory.library or "numpy"
        shard = Shard(
            *(key, dtype, stored.itemsize, library, local.shape, local.start, stored.shape),
            *(region.id, stored.origin - region.span.address, stored.strides, digest, None),
        )
        self.shards.append(shard)
        return shard

    def _add_alias(self, key: str, first: Shard, *, tie: str | None) -> None:
        self.shards.append(structs.replace(first, key=key, tie=tie))


def check_dtype(dtype: Any) -> Any:
    """Return the torch or numpy dtype that floating-point tensors are to be converted to."""
    if isinstance(dtype, str):
        dtype = dtypes.from_name(dtype.removeprefix("torch."), "numpy")
    elif not is_from("torch", "dtype", dtype):
        import numpy

        dtype = numpy.dtype(dtype)
    if not _is_floating(dtypes.name_of(dtype)):
        raise ValueError(f"dtype must be a floating-point one, not {dtype}")
    return dtype


def _is_floating(name: str) -> bool:
    return name.startswith(("float", "bfloat"))


def _packed_form(local: LocalShard, dtype: Any) -> tuple[str, int, int]:
    """Return the dtype's name, the itemsize and the size in bytes of a tensor's copy."""
    memory = local.memory
    if dtype is None or not _is_floating(memory.dtype):
        return memory.dtype, memory.itemsize, memory.nbytes
    return dtypes.name_of(dtype), dtype.itemsize, memory.nbytes // memory.itemsize * dtype.itemsize


def _convert(source: Any, target: Any, name: str) -> None:
    """Convert `source` to the named dtype, and store it in `target`, a 1-D array of bytes."""
    import numpy

    dtype = dtypes.from_name(name, "torch" if is_from("torch", "Tensor", source) else "numpy")
    if is_from("torch", "dtype", dtype):
        torch = sys.modules["torch"]
        if not isinstance(source, torch.Tensor):
            source = torch.from_numpy(numpy.array(source))
        torch.from_numpy(target).view(dtype).view(source.shape).copy_(source.detach())
    else:
        source = numpy.asarray(source)
        target.view(dtype).reshape(source.shape)[...] = source


def _slab(nbytes: int, spares: list[Any]) -> Any:
    """Reuse an evicted version's slab if one fits, since fresh pages cost more than the copy."""
    import numpy

    while spares:
        if nbytes <= len(spare := spares.pop(0)) <= 2 * nbytes:
            return spare
        del spare
    return numpy.empty(nbytes, numpy.uint8)


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
