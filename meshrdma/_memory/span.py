"""Finds the range of bytes to register for a tensor or a raw pointer."""

import sys
import warnings
import weakref
from typing import Any

from msgspec import Struct

from ctrlplane._schema.arguments import check_integer
from ctrlplane._schema.limits import MAX_DIMENSIONS, MAX_DTYPE_LENGTH
from meshrdma import _core
from meshrdma._cuda import devices
from meshrdma._errors import RegistrationError
from meshrdma._memory.describe import describe
from meshrdma._memory.strided import Strided


class Span(Struct, eq=False, gc=False):
    """A contiguous range of bytes that can be registered as a region.

    For a tensor it is the smallest range that covers every element, so it includes any gaps.
    """

    address: int
    nbytes: int
    writable: bool
    gpu: int = 0
    hold: _core.Hold | None = None  # keeps the bytes alive and in place
    elements: Strided | None = None  # None for a range that was given as a pointer
    tensor: weakref.ref[Any] | None = None  # a torch tensor, which may be given other memory
    arena_offset: int = -1  # the offset in the arena's file, for memory from `agent.empty`

    def release(self) -> None:
        """Release the hold. Nobody may touch the bytes afterwards."""
        if self.hold is not None:
            self.hold.release()


def span_of_pointer(ptr: int, offset: int, length: int, *, stacklevel: int) -> Span:
    """Take the three arguments of DLSlime's API.

    Its callers pass a tensor's `data_ptr()` and `storage_offset()`, so `offset` is ignored.
    """
    ptr = check_integer("ptr", ptr, 0, 2 * sys.maxsize + 1)
    length = check_integer("length", length, 0, sys.maxsize)
    if check_integer("offset", offset, 0, sys.maxsize):
        warnings.warn(
            f"offset={offset} does not move the region, which starts at ptr; "
            "data_ptr() already includes a tensor's storage offset",
            stacklevel=stacklevel,
        )
    if gpu := _core.locate_gpu(ptr, length):
        return Span(ptr, length, writable=True, gpu=devices.checked(gpu))
    return Span(ptr, length, writable=_core.probe_memory(ptr, length))


def span_of(tensor: Any) -> Span:
    """Take any tensor that `describe` takes. The caller must release the span."""
    elements = describe(tensor)
    rank, dtype_length = len(elements.shape), len(elements.dtype)
    if rank > MAX_DIMENSIONS or dtype_length > MAX_DTYPE_LENGTH:
        elements.release()
        raise RegistrationError(
            f"a tensor may have {MAX_DIMENSIONS} dimensions and a dtype that takes "
            f"{MAX_DTYPE_LENGTH} characters to describe; this has {rank} and {dtype_length}"
        )
    low, high = elements.extent
    movable = weakref.ref(tensor) if elements.library == "torch" and low < high else None
    return Span(low, high - low, elements.writable, elements.gpu, elements.hold, elements, movable)
