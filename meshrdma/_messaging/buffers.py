"""The memory that a message leaves from or lands in, as one run of bytes."""

import math
from typing import Any

from meshrdma import _core
from meshrdma._cuda.streams import mask_of
from meshrdma._errors import AccessDenied
from meshrdma._memory.describe import describe
from meshrdma._memory.span import span_of_pointer
from meshrdma._memory.strided import Strided, dense

_CALLER = 6  # frames from a pointer's warning up to the user's call


class Buffer:
    """A tensor's elements in row-major order, at `address` on `gpu`.

    That is a copy in host memory if the tensor is strided, or if it is small and the CPU may not
    touch it now. Nothing may touch the tensor until `mark` has been reached, or
    after `hold` has been released.
    """

    def __init__(self, data: Any, stream: Any, *, is_written: bool) -> None:
        self._tensor, writable, keeper = _elements_of(data)
        if is_written and not writable:
            raise AccessDenied("the buffer is read-only memory, so a message cannot land in it")
        tensor = self._tensor
        self.address, self.gpu, self.nbytes = tensor.origin, tensor.gpu, tensor.nbytes
        is_plain = stream is None and not self.gpu
        self.mark = None if is_plain else _core.record_events(stream, mask_of([self.gpu]))
        is_out_of_reach = bool(self.gpu) or (is_written and self.mark is not None)
        is_small = self.nbytes <= _core.MAX_PAYLOAD
        self.is_copy = bool(self.nbytes) and (not tensor.is_dense or (is_small and is_out_of_reach))
        self.landing = self.address  # in host memory, for a message that comes within its letter
        scratch = None
        if self.is_copy or (is_written and is_out_of_reach):
            scratch = bytearray(self.nbytes if self.is_copy else _core.MAX_PAYLOAD)
            self.landing = _core.buffer_address(scratch)
        self.hold = _core.hold(keeper, scratch)
        if self.is_copy:
            self.address, self.gpu = self.landing, 0

    def view(self) -> memoryview:
        return _core.view_memory(self.address, self.nbytes)

    def pack(self) -> None:
        tensor = self._tensor
        dense(self.landing, tensor.shape, tensor.itemsize, None).copy_from(tensor)

    def save_to(self, host_address: int, nbytes: int) -> None:
        _bytes_at(host_address, nbytes).copy_from(_bytes_at(self.address, nbytes, self.gpu))

    def load_from(self, host_address: int, nbytes: int) -> None:
        _bytes_at(self.address, nbytes, self.gpu).copy_from(_bytes_at(host_address, nbytes))

    def unpack(self, nbytes: int) -> None:
        """Put what has landed in host memory into the start of the tensor."""
        rest, source = self._tensor, self.landing
        for axis in range(len(rest.shape)):  # whole steps along each axis in turn
            step = math.prod(rest.shape[axis + 1 :]) * rest.itemsize
            count = nbytes // step if step else 0
            part = rest.along(axis, range(count))
            part.copy_from(dense(source, part.shape, part.itemsize, None))
            source, nbytes = source + count * step, nbytes - count * step
            rest = rest.along(axis, range(count, count + 1))
        if nbytes:  # part of an element, or a tensor without axes
            _bytes_at(rest.origin, nbytes, rest.gpu).copy_from(_bytes_at(source, nbytes))


def _bytes_at(address: int, nbytes: int, gpu: int = 0) -> Strided:
    return dense(address, (nbytes,), 1, None, gpu)


def _elements_of(data: Any) -> tuple[Strided, bool, object]:
    if not isinstance(data, tuple | list):
        origin, shape, strides, unit, itemsize, _, writable, keeper, gpu = describe(data)
        return Strided(origin, tuple(shape), strides, unit, itemsize, None, gpu), writable, keeper
    if len(data) != 3 or any(getattr(each, "ndim", 0) for each in data):
        kinds = ", ".join(type(each).__name__ for each in data[:4])
        raise TypeError(f"expected one tensor or (ptr, offset, length), not ({kinds})")
    span = span_of_pointer(*data, stacklevel=_CALLER)
    return _bytes_at(span.address, span.nbytes, span.gpu), span.writable, None
