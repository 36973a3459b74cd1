"""Describes the tensors of a caller's state, including the box that a DTensor has on this rank."""

import functools
import math
import sys
from collections.abc import Iterable
from typing import Any

from msgspec import Struct, structs

from meshrdma import _core
from meshrdma._cuda.streams import mask_of, wait_for_events
from meshrdma._errors import RegistrationError
from meshrdma._memory import dtypes
from meshrdma._memory.describe import describe
from meshrdma._memory.strided import Strided, dense
from meshrdma.weights._manifest import Shape


class LocalShard(Struct, frozen=True, gc=False):
    """The box of a tensor that this process has. Except for a DTensor, that is all of it."""

    tensor: Any  # For a DTensor, this is its local tensor.
    memory: Strided
    shape: Shape  # of the whole tensor
    start: Shape

    @property
    def identity(self) -> object:
        """A value that is equal for tied weights."""
        memory = self.memory
        return memory.origin, memory.shape, memory.strides, memory.dtype, self.shape, self.start


def is_dtensor(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def local_of(key: str, value: Any, *, allow_meta: bool = False) -> LocalShard:
    """Describe a tensor, and hold its memory in place until the result is released or dropped."""
    try:
        # `to_local` may return a placeholder for a copy.
        tensor = value._local_tensor if is_dtensor(value) else value
        if allow_meta and getattr(tensor, "is_meta", False):
            # Such a tensor has no address, so its Python object tells which keys are tied.
            memory = dense(id(value), tuple(tensor.shape), tensor.element_size())
            memory = structs.replace(memory, dtype=dtypes.name_of(tensor.dtype), library="torch")
        else:
            memory = describe(tensor)
        if tensor is value:
            return LocalShard(tensor, memory, memory.shape, _zeros(len(memory.shape)))
        start = _start_of(value)
    except (TypeError, ValueError, RegistrationError) as error:
        raise type(error)(f"{key!r}: {error}") from None
    if len(memory.shape) != len(start):
        # torch gives a flat, empty tensor to a rank that has no part of the DTensor.
        zeros = _zeros(len(start))
        memory = structs.replace(memory, shape=zeros, strides=zeros)
    return LocalShard(tensor, memory, tuple(value.shape), start)


def box_of(key: str, dtensor: Any) -> tuple[range, ...]:
    """Return the indexes of the whole tensor that this rank has."""
    local = local_of(key, dtensor, allow_meta=True)
    local.memory.release()
    return tuple(
        range(at, at + size) for at, size in zip(local.start, local.memory.shape, strict=True)
    )


def release(locals_: Iterable[LocalShard]) -> None:
    """Release the holds now, so that no traceback or closure keeps a storage from being resized."""
    for local in locals_:
        if (hold := local.memory.hold) is not None:
            hold.release()


def events_before(stream: Any, into: Strided) -> object:
    """Record, on the caller's thread, the queued work that a later copy to `into` must wait for."""
    return _core.record_events(stream, mask_of([into.gpu])) if stream or into.gpu else None


def wait_for_kernels(gpus: Iterable[int]) -> None:
    """Wait for the work that is queued on the current streams of those devices."""
    if mask := mask_of(set(gpus)):
        wait_for_events(_core.record_events(None, mask))


@functools.cache
def _zeros(ndim: int) -> Shape:
    return (0,) * ndim


def _start_of(dtensor: Any) -> Shape:
    mesh = dtensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        raise ValueError("this rank is not in the DTensor's device mesh")
    start, size = _box(
        tuple(dtensor.shape), dtensor.placements, tuple(mesh.shape), tuple(coordinate)
    )
    local = dtensor._local_tensor
    if size != tuple(local.shape) and (0 not in size or local.numel()):
        raise ValueError(
            f"its local tensor has shape {tuple(local.shape)}, where its placements give {size}"
        )
    return start


@functools.lru_cache(maxsize=1024)
def _box(shape: Shape, placements: Any, mesh: Shape, coordinate: Shape) -> tuple[Shape, Shape]:
    """Return the start and the size of the box that a rank has under torch's placements.

    Each `Shard` placement splits what is left, as `torch.chunk` does. FSDP over tensor parallelism
    uses a strided shard, which splits what the later placements have left.
    """
    start, size = [0] * len(shape), list(shape)
    plain, strided = [], []
    for axis, placement in enumerate(placements):
        if (factor := getattr(placement, "split_factor", None)) is not None:
            later = [
                mesh[each]
                for each in range(axis + 1, len(mesh))
                if getattr(placements[each], "dim", None) == placement.dim
            ]
            if factor != math.prod(later):
                raise ValueError(f"its placement {placement!r} is not one box; redistribute it")
            strided.append(axis)
        elif placement.is_shard():
            plain.append(axis)
        elif not placement.is_replicate():
            raise ValueError(f"its placement is {placement!r}, which is no value; redistribute it")
    for axis in plain + strided[::-1]:
        dim = placements[axis].dim
        chunk = -(-size[dim] // mesh[axis])
        offset = min(chunk * coordinate[axis], size[dim])
        start[dim], size[dim] = start[dim] + offset, min(chunk, size[dim] - offset)
    return tuple(start), tuple(size)
