"""Presents the memory of a `send` or a `recv` as one contiguous range of bytes."""

import math
from collections.abc import Sequence
from typing import Any

from msgspec import structs

from meshrdma import _core
from meshrdma._cuda.streams import mask_of
from meshrdma._errors import AccessDenied
from meshrdma._memory.describe import describe
from meshrdma._memory.span import span_of_pointer
from meshrdma._memory.strided import Strided, dense

_STACK_LEVEL = 7  # the frames between the warning about a pointer's offset and the user's call


class Buffer:
    """A tensor's elements in row-major order, as `nbytes` bytes at `address` on `gpu`.

    If `is_copy` is true, those bytes are a bounce buffer in host memory. One is used if the tensor
    is strided, or if it is small and the CPU may not touch it now.

    Nothing may touch the tensor until its CUDA `events` have completed, or after `hold` has
    been released.
    """

    def __init__(self, data: Any, stream: Any, *, is_written: bool) -> None:
        tensor = _describe_pointer(data) if isinstance(data, (tuple, list)) else describe(data)
        if is_written and not tensor.writable:
            raise AccessDenied("the buffer is read-only memory, so a message cannot land in it")
        # Only `self.hold` may refer to the tensor's hold, so that releasing it drops that one.
        self._tensor = structs.replace(tensor, hold=None)
        self.address, self.gpu, self.nbytes = tensor.origin, tensor.gpu, tensor.nbytes
        is_plain = stream is None and not self.gpu
        self.events = None if is_plain else _core.record_events(stream, mask_of([self.gpu]))
        is_inaccessible = bool(self.gpu) or (is_written and self.events is not None)
        is_small = self.nbytes <= _core.MAX_PAYLOAD
        self.is_copy = bool(self.nbytes) and (not tensor.is_dense or (is_small and is_inaccessible))
        # This is where a message lands in host memory if it arrives inside an active message.
        self.host_address = self.address
        bounce_buffer = None
        if self.is_copy or (is_written and is_inaccessible):
            bounce_buffer = bytearray(self.nbytes if self.is_copy else _core.MAX_PAYLOAD)
            self.host_address = _core.buffer_address(bounce_buffer)
        self.hold = _core.hold(tensor.hold, bounce_buffer)
        if self.is_copy:
            self.address, self.gpu = self.host_address, 0

    def view(self) -> memoryview:
        return _core.view_memory(self.address, self.nbytes)

    def pack(self) -> None:
        """Copy the tensor into the bounce buffer."""
        tensor = self._tensor
        dense(self.host_address, tensor.shape, tensor.itemsize).copy_from(tensor)

    def save_to(self, host_address: int, nbytes: int) -> None:
        _bytes_at(host_address, nbytes).copy_from(_bytes_at(self.address, nbytes, self.gpu))

    def load_from(self, host_address: int, nbytes: int) -> None:
        _bytes_at(self.address, nbytes, self.gpu).copy_from(_bytes_at(host_address, nbytes))

    def unpack(self, nbytes: int) -> None:
        """Copy the `nbytes` bytes at `host_address` into the start of the tensor."""
        rest, source = self._tensor, self.host_address
        # Copy as many whole steps as fit along each axis in turn.
        for axis in range(len(rest.shape)):
            step = math.prod(rest.shape[axis + 1 :]) * rest.itemsize
            count = nbytes // step if step else 0
            part = rest.along(axis, range(count))
            part.copy_from(dense(source, part.shape, part.itemsize))
            source, nbytes = source + count * step, nbytes - count * step
            rest = rest.along(axis, range(count, count + 1))
        if nbytes:  # What is left is part of an element, or a tensor without axes.
            _bytes_at(rest.origin, nbytes, rest.gpu).copy_from(_bytes_at(source, nbytes))


def _bytes_at(address: int, nbytes: int, gpu: int = 0) -> Strided:
    return dense(address, (nbytes,), 1, gpu)


def _describe_pointer(data: Sequence[Any]) -> Strided:
    if len(data) != 3 or any(getattr(each, "ndim", 0) for each in data):
        kinds = ", ".join(type(each).__name__ for each in data[:4])
        raise TypeError(f"expected one tensor or (ptr, offset, length), not ({kinds})")
    span = span_of_pointer(*data, stacklevel=_STACK_LEVEL)
    return Strided(span.address, (span.nbytes,), (1,), 1, span.gpu, writable=span.writable)
