"""Turns any kind of tensor into a `Strided`.

Every transfer of a tensor comes through here, so the paths for torch and numpy must stay short.
"""

import sys
from collections.abc import Callable
from typing import Any

from meshrdma import _core
from meshrdma._cuda import devices, streams
from meshrdma._errors import RegistrationError
from meshrdma._memory import dtypes
from meshrdma._memory.holds import check_array_type, hold_array
from meshrdma._memory.libraries import is_from
from meshrdma._memory.strided import Strided, dense_strides

_LARGE_BYTES = 32 * 2**20  # glibc keeps smaller blocks for reuse, so they seldom fault.

# This has the function for each torch or numpy type that has passed its checks.
_describers: dict[type, Callable[[Any], Strided]] = {Strided: lambda it: it}

# `describer_of(type(tensor), describe)(tensor)` does what `describe(tensor)` does with one call
# fewer, which is measurable in the smallest transfers.
describer_of = _describers.get


def describe(tensor: Any) -> Strided:
    """Describe a torch tensor, a numpy array, or a DLPack, CUDA array or buffer object.

    The result has a hold on the memory, which the caller must release or drop.
    """
    return describer_of(type(tensor), _describe_other)(tensor)


def allocate(shape: tuple[int, ...], dtype: Any, *, prefers_gpu: bool = False) -> Any:
    """Return a new torch tensor for a torch dtype, and otherwise a new numpy array."""
    if is_from("torch", "dtype", dtype):
        torch = sys.modules["torch"]
        device = "cuda" if prefers_gpu and torch.cuda.is_available() else "cpu"
        tensor = torch.empty(shape, dtype=dtype, device=device)
        # Faulting in small pages takes about as long as a copy. numpy asks for huge ones by itself.
        if device == "cpu" and tensor.nbytes >= _LARGE_BYTES:
            _core.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
        return tensor
    import numpy

    return numpy.empty(shape, dtype)


def _describe_other(tensor: Any) -> Strided:
    """Describe a tensor whose type is not in `_describers`, and add the type if it belongs."""
    if is_from("torch", "Tensor", tensor):
        from meshrdma._memory import torch_storage

        torch_storage.check_type(tensor)
        _describers[type(tensor)] = torch_storage.describe
        return torch_storage.describe(tensor)
    if is_from("numpy", "ndarray", tensor):
        check_array_type(tensor)
        _describers[type(tensor)] = _describe_numpy
        return _describe_numpy(tensor)
    if hasattr(tensor, "__dlpack__") or type(tensor).__name__ == "PyCapsule":
        from meshrdma._memory import dlpack

        return dlpack.describe(tensor)
    if hasattr(tensor, "__cuda_array_interface__"):
        return _describe_cuda_array(tensor)
    try:
        view = memoryview(tensor)
    except TypeError:
        raise TypeError(
            f"a {type(tensor).__name__} is not a tensor; pass a torch tensor, a numpy "
            "array, or a DLPack or buffer object"
        ) from None
    import numpy

    return _describe_numpy(numpy.asarray(view))


def _describe_numpy(array: Any) -> Strided:
    dtype = dtypes.name_of(array.dtype)
    return Strided(
        _core.buffer_address(array),
        array.shape,
        array.strides,
        array.itemsize,
        0,
        hold_array(array),
        dtype,
        array.flags.writeable,
        "numpy",
    )


def _describe_cuda_array(array: Any) -> Strided:
    import numpy

    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise RegistrationError("a masked array is two arrays; register its data")
    dtype, shape = numpy.dtype(interface["typestr"]), tuple(interface["shape"])
    name = dtypes.name_of(dtype)
    origin, is_read_only = interface["data"]
    strides = tuple(interface.get("strides") or dense_strides(shape, dtype.itemsize))
    low, high = Strided(origin, shape, strides, dtype.itemsize).extent
    if gpu := _core.locate_gpu(low, high - low):
        devices.checked(gpu)
        if (producer := interface.get("stream")) is not None:
            streams.wait_for_events(_core.record_events(producer, streams.mask_of([gpu])))
    else:
        _core.probe_memory(low, high - low)  # It is pinned host memory, or else a bad pointer.
    hold = _core.hold(array)
    return Strided(origin, shape, strides, dtype.itemsize, gpu, hold, name, not is_read_only)
