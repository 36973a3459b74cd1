"""Describes the tensors of a caller's state, including the part that a DTensor has here."""

import functools
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec import Struct, structs

from meshrdma import _core
from meshrdma._cuda.streams import mask_of
from meshrdma._errors import RegistrationError
from meshrdma._memory.describe import describe
from meshrdma._memory.libraries import is_from
from meshrdma._memory.strided import Strided
from meshrdma._weights.manifest import Shape


class LocalShard(Struct, frozen=True, gc=False):
    """The box of a tensor that this process has. Except for a DTensor, that is all of it."""

    tensor: Any  # a plain tensor; for a DTensor, its local tensor
    memory: Strided
    shape: Shape  # of the whole tensor
    start: Shape

    @property
    def identity(self) -> object:
        """A value that is equal for tied weights."""
        memory = self.memory
        return memory.origin, memory.shape, memory.strides, memory.dtype, self.shape, self.start


LocalShards = Iterable[tuple[str, LocalShard]]


def as_mapping(state: Any) -> Any:
    """Return the state dict of a module, or else `state` itself."""
    if is_from("torch.nn", "Module", state):
        return state.state_dict(keep_vars=True)  # `keep_vars` saves a `detach` for each tensor.
    if isinstance(state, Mapping) or not hasattr(state, "state_dict"):
        return state
    return state.state_dict()


def local_shards_of(pairs: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, LocalShard]]:
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    for key, value in pairs:
        if not isinstance(key, str):
            raise TypeError(f"the keys of a state must be str, not {type(key).__name__}")
        try:
            if dtensor is not None and type(value) is dtensor:
                tensor = value._local_tensor  # `to_local` may return a placeholder for a copy.
                whole, start = tuple(value.shape), _start_of(value)
            else:
                tensor, whole, start = value, None, None
            memory = describe(tensor)
        except (TypeError, ValueError, RegistrationError) as error:
            raise type(error)(f"{key!r}: {error}") from None
        if start is None:
            start = (0,) * len(memory.shape)
        elif len(memory.shape) != len(start):
            # torch gives a flat, empty tensor to a rank that has no part of the DTensor.
            zeros = (0,) * len(start)
            memory = structs.replace(memory, shape=zeros, strides=zeros)
        yield key, LocalShard(tensor, memory, whole or memory.shape, start)


def release_holds(local_shards: LocalShards) -> None:
    """Release the holds now, so that no traceback or closure keeps a storage from being resized."""
    for _, local in local_shards:
        local.memory.release()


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


def record_events_of(local_shards: LocalShards) -> object:
    """Record CUDA events for the work on the current streams of these tensors' devices."""
    mask = mask_of(local.memory.gpu for _, local in local_shards)
    return _core.record_events(None, mask) if mask else None
