"""The description of a strided tensor in this process, and ways to slice and copy one."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, structs

from meshrdma import _core


class Strided(Struct, frozen=True, gc=False):
    """Where the elements of a tensor lie in this process's memory, whichever library made it.

    `describe.describe` makes one from a tensor. A peer's tensor is described by a `Layout` instead.
    Before copying device memory, the caller must wait for the kernels that use it.
    """

    origin: int  # the address of the element whose indexes are all 0
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    itemsize: int
    gpu: int = 0  # see meshrdma/_cuda/devices.py
    hold: _core.Hold | None = None  # keeps the memory in place until it is released or dropped
    dtype: str = ""  # empty where only the bytes matter
    writable: bool = True
    library: str | None = None  # "torch" or "numpy", if the tensor came through one of those

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def is_dense(self) -> bool:
        step = self.itemsize
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if size != 1 and stride != step:
                return False
            step *= size
        return True

    @property
    def extent(self) -> tuple[int, int]:
        """The address of the lowest byte, and the address just past the highest."""
        low = high = self.origin
        if 0 in self.shape or not self.itemsize:
            return low, high
        for axis, stride in enumerate(self.strides):
            if stride < 0:
                low += (self.shape[axis] - 1) * stride
            else:
                high += (self.shape[axis] - 1) * stride
        return low, high + self.itemsize

    def release(self) -> None:
        """Release the hold, which every slice shares. Nobody may touch the memory afterwards."""
        if self.hold is not None:
            self.hold.release()

    def part(self, ranges: tuple[range, ...]) -> "Strided":
        """Return the slice that keeps the given indexes of each axis."""
        pairs = list(zip(ranges, self.strides, strict=True))
        return structs.replace(
            self,
            origin=self.origin + sum(each.start * stride for each, stride in pairs),
            shape=tuple(map(len, ranges)),
            strides=tuple(each.step * stride for each, stride in pairs),
        )

    def along(self, axis: int, chosen: range) -> "Strided":
        """Return the slice that keeps the given indexes of one axis, and all of the others."""
        return self.part(tuple(chosen if i == axis else range(n) for i, n in enumerate(self.shape)))

    def copy_from(self, source: "Strided") -> None:
        if not self.nbytes:
            return
        if self.gpu or source.gpu:
            axes = list(zip(self.shape, self.strides, source.strides, strict=True))
            _core.copy_with_gpu(
                self.origin, self.gpu, source.origin, source.gpu, self.itemsize, axes
            )
        else:
            self.as_array()[...] = source.as_array()

    def as_bytes(self) -> "Strided":
        """Describe the same memory as `uint8`, with a last axis for the bytes of each element."""
        shape, strides = self.shape, self.strides
        if self.itemsize > 1:
            shape, strides = (*shape, self.itemsize), (*strides, 1)
        return Strided(self.origin, shape, strides, 1, self.gpu, self.hold, "uint8")

    def as_array(self) -> Any:
        """Return a numpy view of the raw elements. For device memory, it must not be read."""
        import numpy

        low, high = self.extent
        kind = f"u{self.itemsize}" if self.itemsize in (1, 2, 4, 8) else f"V{self.itemsize}"
        return numpy.ndarray(
            self.shape, kind, _core.view_memory(low, high - low), self.origin - low, self.strides
        )


def dense(
    origin: int, shape: tuple[int, ...], itemsize: int, gpu: int = 0, hold: _core.Hold | None = None
) -> Strided:
    """Describe a contiguous, row-major tensor."""
    return Strided(origin, shape, dense_strides(shape, itemsize), itemsize, gpu, hold)


def dense_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple(itertools.accumulate(shape[::-1], operator.mul, initial=itemsize))[-2::-1]


def is_expanded(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Tell whether an axis repeats the same memory, as after broadcasting."""
    repeats = any(n > 1 and not stride for n, stride in zip(shape, strides, strict=True))
    return repeats and 0 not in shape


def copy_ranges(targets: Any, sources: Any, lengths: Any) -> None:
    """Copy many ranges of host memory without the GIL. The arguments are int64 numpy arrays."""
    _core.copy_ranges(targets.tobytes(), sources.tobytes(), lengths.tobytes())
