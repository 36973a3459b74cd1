"""Finds the bytes behind a tensor or a pointer, and holds them in place."""

import sys
import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ctrlplane._schema.arguments import check_integer
from ctrlplane._schema.limits import MAX_DIMENSIONS, MAX_DTYPE_LENGTH
from meshrdma import _core
from meshrdma._cuda import devices, streams
from meshrdma._errors import RegistrationError
from meshrdma._memory import dtypes, holds
from meshrdma._memory.libraries import is_from
from meshrdma._memory.strides import dense_strides


@dataclass(slots=True)
class Span:
    """The smallest range of memory that covers every element."""

    address: int
    nbytes: int
    writable: bool
    dtype: str | None = None
    shape: list[int] | None = None
    strides: list[int] | None = None  # in bytes
    library: str | None = None
    origin: int = 0  # the address of the element whose indexes are all 0
    itemsize: int = 1
    arena_offset: int = -1
    gpu: int = 0  # a CUDA ordinal plus one
    hold: _core.Hold | None = None  # keeps the bytes alive and in place
    tensor: weakref.ref[Any] | None = None  # a torch tensor, which may be given other memory

    def release(self) -> None:
        """Nobody may touch the bytes any more."""
        if self.hold is not None:
            self.hold.release()


def span_of_pointer(ptr: int, offset: int, length: int, *, stacklevel: int) -> Span:
    """DLSlime's triple, in which callers pass a tensor's `data_ptr()` and `storage_offset()`."""
    ptr = check_integer("ptr", ptr, 0, 2 * sys.maxsize + 1)
    length = check_integer("length", length, 0, sys.maxsize)
    if check_integer("offset", offset, 0, sys.maxsize):
        warnings.warn(
            f"offset={offset} does not move the region, which starts at ptr; "
            "data_ptr() already includes a tensor's storage offset",
            stacklevel=stacklevel,
        )
    if gpu := _core.locate_gpu(ptr, length):
        return Span(ptr, length, writable=True, origin=ptr, gpu=devices.checked(gpu))
    return Span(ptr, length, writable=_core.probe_memory(ptr, length), origin=ptr)


def span_of(tensor: Any) -> Span:
    """Takes a torch tensor, a numpy array, or a DLPack or buffer object."""
    if is_from("torch", "Tensor", tensor):
        return _span_of_torch(tensor)
    if is_from("numpy", "ndarray", tensor):
        return _span_of_numpy(tensor)
    if hasattr(tensor, "__dlpack__") or type(tensor).__name__ == "PyCapsule":
        return _span_of_dlpack(tensor)
    if hasattr(tensor, "__cuda_array_interface__"):
        return _span_of_cuda_array(tensor)
    try:
        view = memoryview(tensor)
    except TypeError:
        raise TypeError(
            f"a {type(tensor).__name__} is not a tensor; pass a torch tensor, a numpy "
            "array, or a DLPack or buffer object"
        ) from None
    import numpy

    return _span_of_numpy(numpy.asarray(view))


def _strided(
    origin: int,
    itemsize: int,
    dtype: str,
    shape: Sequence[int],
    strides: Sequence[int],
    library: str | None,
) -> Span:
    if len(shape) > MAX_DIMENSIONS or len(dtype) > MAX_DTYPE_LENGTH:
        raise RegistrationError(
            f"a tensor may have {MAX_DIMENSIONS} dimensions and a dtype that takes "
            f"{MAX_DTYPE_LENGTH} characters to describe; this has {len(shape)} and {len(dtype)}"
        )
    below, above = 0, itemsize
    for size, stride in zip(shape, strides, strict=True):
        if stride < 0:
            below -= (size - 1) * stride
        else:
            above += (size - 1) * stride
    if 0 in shape:
        below = above = 0
    return Span(
        origin - below,
        below + above,
        True,
        dtype,
        list(shape),
        list(strides),
        library,
        origin,
        itemsize,
    )


def _span_of_torch(tensor: Any) -> Span:
    from meshrdma._memory import torch_storage

    torch_storage.check_type(tensor)
    origin, shape, strides, _, itemsize, dtype, _, hold, gpu = torch_storage.describe(tensor)
    span = _strided(origin, itemsize, dtype, shape, [step * itemsize for step in strides], "torch")
    span.gpu, span.hold = gpu, hold
    span.tensor = weakref.ref(tensor) if span.nbytes else None
    return span


def _span_of_numpy(array: Any) -> Span:
    holds.check_array_type(array)
    dtype = dtypes.name_of(array.dtype)
    address = _core.buffer_address(array)
    span = _strided(address, array.itemsize, dtype, array.shape, array.strides, "numpy")
    span.writable, span.hold = array.flags.writeable, holds.hold_array(array)
    return span


def _span_of_dlpack(tensor: Any) -> Span:
    from meshrdma._memory import dlpack

    export = dlpack.export(tensor)
    span = _strided(
        export.origin, export.itemsize, export.dtype, export.shape, export.strides, None
    )
    span.writable, span.gpu = export.writable, export.gpu
    span.hold = _core.hold(export.capsule, tensor)
    return span


def _span_of_cuda_array(array: Any) -> Span:
    import numpy

    facts = array.__cuda_array_interface__
    if facts.get("mask") is not None:
        raise RegistrationError("a masked array is two arrays; register its data")
    dtype, shape, (origin, is_read_only) = (
        numpy.dtype(facts["typestr"]),
        facts["shape"],
        facts["data"],
    )
    strides = facts.get("strides") or dense_strides(shape, dtype.itemsize)
    span = _strided(origin, dtype.itemsize, dtypes.name_of(dtype), shape, strides, None)
    span.writable, span.hold = not is_read_only, _core.hold(array)
    if gpu := _core.locate_gpu(span.address, span.nbytes):
        span.gpu = devices.checked(gpu)
        if (producer := facts.get("stream")) is not None:
            streams.wait_for(_core.record_events(producer, streams.mask_of([gpu])))
    else:
        _core.probe_memory(span.address, span.nbytes)  # pinned host memory, or a bad pointer
    return span
