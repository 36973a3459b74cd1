"""A caller's tensors, each as the box of its whole that this process has."""

import functools
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec import Struct

from meshrdma import _core
from meshrdma._cuda.streams import mask_of
from meshrdma._errors import RegistrationError
from meshrdma._memory.describe import describe
from meshrdma._memory.libraries import is_from
from meshrdma._memory.strided import Strided
from meshrdma._weights.manifest import Shape


class Local(Struct, frozen=True, gc=False):
    tensor: Any  # a plain one: for a DTensor, its local tensor
    memory: Strided
    dtype: str
    is_writable: bool
    shape: Shape  # of the whole
    start: Shape
    hold: _core.Hold

    @property
    def identity(self) -> object:
        """Equal for tied weights."""
        memory = self.memory
        strides = tuple([stride * memory.unit for stride in memory.strides])
        return memory.origin, memory.shape, strides, self.dtype, self.shape, self.start

    @property
    def library(self) -> str | None:
        return "torch" if is_from("torch", "Tensor", self.tensor) else "numpy"


Locals = Iterable[tuple[str, Local]]


def as_mapping(state: Any) -> Any:
    """A module's state dict, or else `state` itself."""
    if is_from("torch.nn", "Module", state):
        return state.state_dict(keep_vars=True)  # which saves a `detach` for each
    return (
        state
        if isinstance(state, Mapping) or not hasattr(state, "state_dict")
        else state.state_dict()
    )


def locals_of(pairs: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Local]]:
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    for key, value in pairs:
        if not isinstance(key, str):
            raise TypeError(f"the keys of a state must be str, not {type(key).__name__}")
        try:
            if dtensor is not None and type(value) is dtensor:
                tensor = value._local_tensor  # `to_local` may hand back a copy's placeholder
                whole, start = tuple(value.shape), _start_of(value)
            else:
                tensor, whole, start = value, None, None
            origin, shape, strides, unit, itemsize, dtype, writable, keeper, gpu = describe(tensor)
        except (TypeError, ValueError, RegistrationError) as error:
            raise type(error)(f"{key!r}: {error}") from None
        shape = tuple(shape)
        if start is None:
            whole, start = shape, (0,) * len(shape)
        elif len(shape) != len(start):  # torch gives a rank with no part of it a flat, empty tensor
            shape = strides = (0,) * len(start)
        memory = Strided(origin, shape, strides, unit, itemsize, keeper, gpu)
        yield key, Local(tensor, memory, dtype, writable, whole or shape, start, keeper)


def let_go_of(locals: Locals) -> None:
    """At once, so that no traceback or closure keeps their storages from being resized."""
    for _, local in locals:
        local.hold.release()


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
    """Each Shard splits what is left as `torch.chunk` does.

    FSDP over tensor parallelism has a strided shard, which splits what the later ones have left.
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


def record_events_of(locals: Locals) -> object:
    """The work that the caller's current streams have yet to do."""
    mask = mask_of(local.memory.gpu for _, local in locals)
    return _core.record_events(None, mask) if mask else None
