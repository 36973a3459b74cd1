"""Applies torch's `view` and `permute` to a layout."""

import math
from typing import Any

from msgspec import structs

from ctrlplane._schema.arguments import as_integer, check_integer
from ctrlplane._schema.limits import MAX_DIMENSIONS
from meshrdma._memory import dtypes
from meshrdma._tensors.layout import Layout

_MOST_ELEMENTS = 2**56


def view(layout: Layout, arguments: tuple[Any, ...]) -> Layout:
    """`arguments` are sizes, one sequence of sizes, or one dtype."""
    if not arguments:
        raise TypeError("view takes a shape or a dtype; the shape without dimensions is ()")
    if len(arguments) == 1 and (described := _describe_dtype(arguments[0])):
        return _with_dtype(layout, *described)
    shape = _complete(_unpacked(arguments), layout.shape)
    return structs.replace(layout, shape=shape, strides=_strides_for(layout, shape))


def permute(layout: Layout, arguments: tuple[Any, ...]) -> Layout:
    dims, rank = [as_integer("each dim", it) for it in _unpacked(arguments)], len(layout.shape)
    if sorted(dim + rank if dim < 0 else dim for dim in dims) != list(range(rank)):
        raise ValueError(f"dims must name each axis of shape {layout.shape} once, but are {dims}")
    shape, strides = (tuple(it[dim] for dim in dims) for it in (layout.shape, layout.strides))
    return structs.replace(layout, shape=shape, strides=strides)


def _unpacked(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    is_packed = len(arguments) == 1 and isinstance(arguments[0], tuple | list)
    return tuple(arguments[0]) if is_packed else arguments


def _complete(given: tuple[Any, ...], old: tuple[int, ...]) -> tuple[int, ...]:
    """Check a new shape for a tensor of shape `old`, and fill in its -1."""
    asked = tuple(check_integer("each size", size, -1, _MOST_ELEMENTS) for size in given)
    if len(asked) > MAX_DIMENSIONS:
        raise ValueError(f"a tensor can have at most {MAX_DIMENSIONS} dimensions")
    if asked.count(-1) > 1 or (-1 in asked and 0 in asked):
        raise ValueError(f"shape {asked} does not determine the size that -1 stands for")
    count = math.prod(old)
    shape = tuple(count // -math.prod(asked) if size == -1 else size for size in asked)
    if math.prod(shape) != count:
        raise ValueError(f"shape {asked} does not fit the {count} elements of shape {old}")
    return shape


def _strides_for(layout: Layout, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Split the layout's evenly spaced runs of elements into the new axes, innermost first."""
    if 0 in shape:
        return (layout.itemsize,) * len(shape)
    runs = _runs(layout)
    left, step, strides = 1, layout.itemsize, []
    for size in reversed(shape):
        if left == 1 and size > 1:
            left, step = runs.pop(0)
        if left % size:
            raise ValueError(
                f"a tensor of shape {layout.shape} and byte strides {layout.strides} has no view "
                f"of shape {shape}, because that would merge axes that are not contiguous with "
                "each other; permute it first, or keep those axes apart"
            )
        strides.append(step)
        left, step = left // size, step * size
    return tuple(reversed(strides))


def _runs(layout: Layout) -> list[tuple[int, int]]:
    """Merge the axes that can merge. Returns each size and stride, innermost first."""
    runs: list[tuple[int, int]] = []
    for size, stride in zip(layout.shape[::-1], layout.strides[::-1], strict=True):
        if runs and stride == math.prod(runs[-1]):
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        elif size > 1:
            runs.append((size, stride))
    return runs


def _describe_dtype(value: Any) -> tuple[str, int, str] | None:
    """Return a dtype's name, item size and library, or None if `value` is meant as a shape."""
    if isinstance(value, int | tuple | list):
        return None
    if type(value).__module__ == "torch" and type(value).__name__ == "dtype":
        return dtypes.name_of(value), value.itemsize, "torch"
    import numpy

    if not isinstance(value, numpy.dtype | type | str):
        return None
    dtype = numpy.dtype(value)
    if dtype.hasobject or dtype.shape or not dtype.itemsize:
        raise TypeError(f"a remote tensor cannot have the dtype {dtype}")
    return dtypes.name_of(dtype), dtype.itemsize, "numpy"


def _with_dtype(layout: Layout, name: str, itemsize: int, library: str) -> Layout:
    shape, strides = layout.shape, layout.strides
    if itemsize != layout.itemsize:
        is_contiguous = bool(shape) and (shape[-1] <= 1 or strides[-1] == layout.itemsize)
        if not is_contiguous or shape[-1] * layout.itemsize % itemsize:
            raise ValueError(
                f"to view {layout.dtype} as {name}, the last axis must be contiguous and hold a "
                f"multiple of {itemsize} bytes; the shape is {shape} and the byte strides {strides}"
            )
        shape = (*shape[:-1], shape[-1] * layout.itemsize // itemsize)
        strides = (*strides[:-1], itemsize)
    return Layout(layout.origin, shape, strides, itemsize, name, library)
