"""Makes tensors of raw memory, and converts between dtypes."""

import sys
from typing import Any

import numpy

from meshrdma import _core
from meshrdma._memory import dtypes
from meshrdma._memory.describe import allocate, describe
from meshrdma._memory.libraries import is_from
from meshrdma._memory.strided import Strided
from meshrdma.weights._slabs import Bytes
from meshrdma.weights._state import LocalShard


def as_tensor(memory: Strided, dtype: Any, owner: Bytes | None = None) -> Any:
    """Return a view of host memory. It keeps `owner` alive, if the memory lies within that."""
    if not memory.nbytes:
        return allocate(memory.shape, dtype)
    low, high = memory.extent
    if owner is None:
        raw = numpy.frombuffer(_core.view_memory(low, high - low), numpy.uint8)
    else:
        start = low - _core.buffer_address(owner)
        raw = owner[start : start + high - low]
    if not is_from("torch", "dtype", dtype):
        return numpy.ndarray(memory.shape, dtype, raw, memory.origin - low, memory.strides)
    strides = [stride // memory.itemsize for stride in memory.strides]
    return sys.modules["torch"].from_numpy(raw).view(dtype).as_strided(memory.shape, strides)


def converted(source: Any, name: str) -> Any:
    """Return a torch tensor or a numpy array in the named dtype, on the source's device."""
    is_torch = is_from("torch", "Tensor", source)
    dtype = dtypes.from_name(name, "torch" if is_torch else "numpy")
    if not is_from("torch", "dtype", dtype):
        return numpy.asarray(source.detach() if is_torch else source).astype(dtype)
    if not is_torch:
        source = sys.modules["torch"].from_numpy(numpy.array(source))
    return source.detach().to(dtype)


def copy(target: Strided, name: str, source: LocalShard) -> None:
    """Convert a caller's tensor to the named dtype, into dense host memory."""
    tensor, memory = source.tensor, source.memory
    if not is_from("torch", "Tensor", tensor) and not isinstance(tensor, numpy.ndarray):
        tensor = allocate(memory.shape, dtypes.from_name(memory.dtype, memory.library))
        describe(tensor).copy_from(memory)
    if not memory.nbytes:
        return
    if is_from("torch", "Tensor", tensor):  # torch converts as it copies, with no temporary.
        as_tensor(target, dtypes.from_name(name, "torch")).copy_(tensor.detach())
    else:
        target.copy_from(describe(converted(tensor, name)))
