"""Makes a state servable: packed into memory of the agent's own, or lent where it lies."""

import sys
from typing import Any

from msgspec import structs

from meshrdma._cuda.streams import wait_for
from meshrdma._memory import dtypes
from meshrdma._memory.libraries import is_from
from meshrdma._memory.registry import Registration, Registry
from meshrdma._memory.span import span_of
from meshrdma._memory.strided import Strided, dense
from meshrdma._weights.manifest import Shard
from meshrdma._weights.overlap import Footprint
from meshrdma._weights.state import Local, Locals, record_events_of

_ALIGNMENT = 64
_FIRST_SLAB = 2**20
_LARGEST_GUESS = 256 * 2**20


class VersionBuffers:
    """Shards, and the loans behind them. Whoever makes one must see the loans taken back."""

    def __init__(self, registry: Registry) -> None:
        self.shards: list[Shard] = []
        self.loans: list[Registration] = []
        self.slabs: list[Any] = []
        self.footprint = Footprint()  # of the caller's tensors that it serves in place
        self._registry = registry

    def lend(self, tensor: Any) -> Registration:
        span = span_of(tensor)
        try:
            self.loans.append(self._registry.lend(span))
        except BaseException:
            span.release()
            raise
        return self.loans[-1]

    def add_in_place(self, locals: list[tuple[str, Local]], *, with_digests: bool) -> None:
        self.footprint = Footprint(locals)
        firsts: dict[object, Shard] = {}
        for key, local in locals:
            memory, identity = local.memory, local.identity
            if (first := firsts.get(identity)) is not None:
                self._add_alias(key, first, tie=first.key)
                continue
            loan = self.lend(local.tensor)
            strides = tuple(stride * memory.unit for stride in memory.strides)
            place = Strided(memory.origin, memory.shape, strides, 1, memory.itemsize, None)
            digest = memory.digest() if with_digests else None
            firsts[identity] = self._add(key, local, local.dtype, loan, place, digest)

    def add_copies(self, locals: Locals, dtype: Any, spare_slabs: list[Any]) -> None:
        """A list is known whole, and gets one slab. A stream gets slabs as it goes."""
        firsts: dict[object, Shard] = {}
        wanted, used = _FIRST_SLAB, 0
        if is_stream := not isinstance(locals, list):
            sources: dict[object, int] = {}
        else:
            distinct = {local.identity: local for _, local in locals}.values()
            wanted = sum(_aligned(_packed_form(local, dtype)[2]) for local in distinct)
        for key, local in locals:
            first = firsts.get(identity := local.identity)
            if is_stream:  # its producer may have filled the same memory anew
                wait_for(record_events_of([(key, local)]))
                digest, before = local.memory.digest(), sources.get(identity)
                sources[identity], first = digest, first if digest == before else None
            if first is not None:
                # In a stream, two temporaries may have one address and equal bytes by chance.
                self._add_alias(key, first, tie=None if is_stream else first.key)
                continue
            name, itemsize, nbytes = _packed_form(local, dtype)
            if not self.slabs or used + nbytes > len(self.slabs[-1]):
                self.slabs.append(_slab(max(wanted, nbytes), spare_slabs))
                self.lend(self.slabs[-1])
                wanted, used = min(2 * wanted, _LARGEST_GUESS), 0
            loan = self.loans[-1]
            copy = dense(loan.span.address + used, local.memory.shape, itemsize, None)
            if name == local.dtype:
                copy.copy_from(local.memory)
            elif nbytes:
                _convert(local.tensor, self.slabs[-1][used : used + nbytes], name)
            used += _aligned(nbytes)
            firsts[identity] = self._add(key, local, name, loan, copy, copy.digest())

    def _add(
        self,
        key: str,
        local: Local,
        dtype: str,
        loan: Registration,
        place: Strided,
        digest: int | None,
    ) -> Shard:
        shard = Shard(
            *(key, dtype, place.itemsize, local.library, local.shape, local.start, place.shape),
            *(loan.id, place.origin - loan.span.address, place.strides, digest, None),
        )
        self.shards.append(shard)
        return shard

    def _add_alias(self, key: str, first: Shard, *, tie: str | None) -> None:
        self.shards.append(structs.replace(first, key=key, tie=tie))


def check_dtype(dtype: Any) -> Any:
    """A torch or numpy dtype, for floating-point tensors to be converted to."""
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


def _packed_form(local: Local, dtype: Any) -> tuple[str, int, int]:
    """Its dtype, itemsize and bytes."""
    memory = local.memory
    if dtype is None or not _is_floating(local.dtype):
        return local.dtype, memory.itemsize, memory.nbytes
    return dtypes.name_of(dtype), dtype.itemsize, memory.nbytes // memory.itemsize * dtype.itemsize


def _convert(source: Any, target: Any, name: str) -> None:
    """`target` is a row of bytes."""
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
    """An evicted version's if one fits, since fresh pages cost more than the copy."""
    import numpy

    while spares:
        if nbytes <= len(spare := spares.pop(0)) <= 2 * nbytes:
            return spare
        del spare
    return numpy.empty(nbytes, numpy.uint8)


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
