"""Describes where a peer's tensor lies in its region, and applies numpy's basic indexing to it."""

import operator
from typing import Any

from msgspec import Struct

from ctrlplane._schema.limits import MAX_DIMENSIONS
from ctrlplane._schema.models import Region
from meshrdma._errors import PeerUnavailable


class Layout(Struct, frozen=True, gc=False):
    """Where the elements of a peer's tensor, or of a view of it, lie in the peer's region.

    It has offsets where a `Strided`, which describes a tensor in this process, has addresses.
    """

    origin: int  # the offset of the element whose indexes are all 0
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    itemsize: int
    dtype: str
    library: str | None

    def index(self, key: Any) -> "Layout":
        shape, strides = self.shape, self.strides
        if type(key) is int and shape and 0 <= key < shape[0]:
            origin, shape, strides = self.origin + key * strides[0], shape[1:], strides[1:]
        else:
            origin, shape, strides = _index(self, key)
        return Layout(origin, shape, strides, self.itemsize, self.dtype, self.library)

    def has_gaps(self) -> bool:
        covered = self.itemsize
        for step, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and step > covered:
                return True
            covered += (size - 1) * step
        return False


def layout_of(region: Region) -> Layout:
    """Return the layout of a whole region. One that was registered by pointer is a 1-D uint8."""
    if region.dtype is None or region.shape is None or region.strides is None:
        return Layout(0, (region.nbytes,), (1,), 1, "uint8", None)
    if len(region.shape) != len(region.strides):
        raise PeerUnavailable(f"the peer's description of {region.name!r} is malformed")
    distances = [(n - 1) * stride for n, stride in zip(region.shape, region.strides, strict=True)]
    origin = -sum(distance for distance in distances if distance < 0)
    itemsize = max(region.nbytes - sum(map(abs, distances)), 0)
    return Layout(
        origin, tuple(region.shape), tuple(region.strides), itemsize, region.dtype, region.library
    )


def _index(layout: Layout, key: Any) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    origin, shape, strides = layout.origin, [], []
    for axis, chosen in expand_index(key, layout.shape):
        if axis is None:
            shape.append(1)
            strides.append(0)
        elif isinstance(chosen, range):
            size = len(chosen)
            origin += chosen.start * layout.strides[axis] if size else 0
            shape.append(size)
            strides.append(layout.strides[axis] * (chosen.step if size > 1 else 1))
        else:
            origin += chosen * layout.strides[axis]
    return origin, tuple(shape), tuple(strides)


def expand_index(key: Any, shape: tuple[int, ...]) -> list[tuple[int | None, range | int]]:
    """Expand an index into one `(axis, chosen)` pair for each axis.

    `axis` is None for an axis that the index adds. `chosen` is the range of indexes that the axis
    keeps, or the single integer that removes the axis.
    """
    key = key if isinstance(key, tuple) else (key,)
    parts: list[tuple[int | None, range | int]] = []
    axis, has_ellipsis, dropped = 0, False, 0
    for item in key:
        if item is None:
            parts.append((None, range(1)))
        elif item is Ellipsis:
            if has_ellipsis:
                raise IndexError("an index can have only one ellipsis")
            end = axis + max(len(shape) - _axes_named(key), 0)
            parts += [(each, range(shape[each])) for each in range(axis, end)]
            axis, has_ellipsis = end, True
        elif axis == len(shape):
            raise IndexError(f"{_axes_named(key)} indexes are too many for shape {shape}")
        elif type(item) is slice:
            parts.append((axis, range(shape[axis])[item]))
            axis += 1
        else:
            parts.append((axis, _position(item, axis, shape[axis])))
            axis, dropped = axis + 1, dropped + 1
    parts += [(each, range(shape[each])) for each in range(axis, len(shape))]
    if len(parts) - dropped > MAX_DIMENSIONS:
        raise IndexError(f"a tensor can have at most {MAX_DIMENSIONS} dimensions")
    return parts


def _axes_named(key: tuple[Any, ...]) -> int:
    return sum(item is not None and item is not Ellipsis for item in key)


def _position(item: Any, axis: int, size: int) -> int:
    if type(item) is not int and not _is_integer(item):
        raise IndexError(
            "a remote tensor takes integers, slices, None and ..., not "
            f"{type(item).__name__}; to pick a list of indexes, use read_blocks or write_blocks"
        )
    if not -size <= (position := operator.index(item)) < size:
        raise IndexError(f"index {position} is out of bounds for axis {axis} with size {size}")
    return position % size


def _is_integer(item: Any) -> bool:
    """Masks and one-element arrays have `__index__` too, but numpy does not index by it."""
    kind = str(getattr(item, "dtype", "bool" if isinstance(item, bool) else "int"))
    return hasattr(item, "__index__") and not getattr(item, "ndim", 0) and "int" in kind
