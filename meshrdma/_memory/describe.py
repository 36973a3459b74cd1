"""The local end of a copy: any tensor, registered or not. This is a hot path."""

import sys
from collections.abc import Callable
from typing import Any

from meshrdma import _core
from meshrdma._memory import dtypes
from meshrdma._memory.holds import check_array_type, hold_array
from meshrdma._memory.libraries import is_from
from meshrdma._memory.span import span_of

# origin, shape, strides, the bytes that a stride of 1 stands for, itemsize, dtype, whether it is
# writable, a hold that keeps its memory in place until it is released or dropped, and its gpu
Local = tuple[int, tuple[int, ...], tuple[int, ...], int, int, str, bool, _core.Hold, int]


def describe(tensor: Any) -> Local:
    kind = type(tensor)
    if (describer := _describers.get(kind)) is None:
        describer = _describe_any
        if is_from("torch", "Tensor", tensor):
            from meshrdma._memory import torch_storage

            torch_storage.check_type(tensor)
            describer = _describers[kind] = torch_storage.describe
        elif is_from("numpy", "ndarray", tensor):
            check_array_type(tensor)
            describer = _describers[kind] = _describe_numpy
    return describer(tensor)


def allocate(shape: tuple[int, ...], dtype: Any, *, prefers_gpu: bool = False) -> Any:
    if is_from("torch", "dtype", dtype):
        torch = sys.modules["torch"]
        device = "cuda" if prefers_gpu and torch.cuda.is_available() else "cpu"
        return torch.empty(shape, dtype=dtype, device=device)
    import numpy

    return numpy.empty(shape, dtype)


def _describe_numpy(array: Any) -> Local:
    dtype = dtypes.name_of(array.dtype)
    origin, writable = _core.buffer_address(array), array.flags.writeable
    return (
        origin,
        array.shape,
        array.strides,
        1,
        array.itemsize,
        dtype,
        writable,
        hold_array(array),
        0,
    )


def _describe_any(tensor: Any) -> Local:
    span = span_of(tensor)
    assert span.dtype is not None
    assert span.hold is not None
    shape, strides = tuple(span.shape or ()), tuple(span.strides or ())
    return (
        span.origin,
        shape,
        strides,
        1,
        span.itemsize,
        span.dtype,
        span.writable,
        span.hold,
        span.gpu,
    )


_describers: dict[type, Callable[[Any], Local]] = {}
