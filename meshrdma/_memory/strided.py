"""Elements at an address: slicing them, and copying and hashing them within this process."""

import math
from collections.abc import Iterator
from typing import Any

import xxhash
from msgspec import Struct, structs

from meshrdma import _core
from meshrdma._memory.strides import dense_strides

_HASHED_AT_ONCE = 4 * 2**20  # of elements that must be gathered first


class Strided(Struct, frozen=True, gc=False):
    """For a device's, the caller sees to it that no kernel is still at work on them."""

    origin: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    unit: int  # the bytes that a stride of 1 stands for
    itemsize: int
    keeper: object  # of its memory
    gpu: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def is_dense(self) -> bool:
        step = self.itemsize
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if size != 1 and stride * self.unit != step:
                return False
            step *= size
        return True

    @property
    def extent(self) -> tuple[int, int]:
        """The address of its lowest byte, and the one past its highest."""
        low = high = self.origin
        for size, stride in zip(self.shape, self.strides, strict=True):
            reach = (size - 1) * stride * self.unit
            low, high = low + min(reach, 0), high + max(reach, 0)
        return (low, high + self.itemsize) if self.nbytes else (self.origin, self.origin)

    def part(self, ranges: tuple[range, ...]) -> "Strided":
        pairs = list(zip(ranges, self.strides, strict=True))
        return structs.replace(
            self,
            origin=self.origin + self.unit * sum(each.start * stride for each, stride in pairs),
            shape=tuple(map(len, ranges)),
            strides=tuple(each.step * stride for each, stride in pairs),
        )

    def along(self, axis: int, chosen: range) -> "Strided":
        return self.part(tuple(chosen if i == axis else range(n) for i, n in enumerate(self.shape)))

    def copy_from(self, source: "Strided") -> None:
        if not self.nbytes:
            return
        if self.gpu or source.gpu:
            axes = zip(self.shape, self.strides, source.strides, strict=True)
            steps = [(size, mine * self.unit, its * source.unit) for size, mine, its in axes]
            _core.copy_with_gpu(
                self.origin, self.gpu, source.origin, source.gpu, self.itemsize, steps
            )
        else:
            self._array()[...] = source._array()

    def digest(self) -> int:
        state = xxhash.xxh3_64()
        for run in self._runs() if self.nbytes else ():
            state.update(run)
        return state.intdigest()

    def _runs(self) -> Iterator[Any]:
        """Its bytes in row-major order, without ever gathering much."""
        axis = next((axis for axis, size in enumerate(self.shape) if size > 1), None)
        if self.is_dense and not self.gpu:
            yield _core.view_memory(self.origin, self.nbytes)
        elif axis is None or self.nbytes <= _HASHED_AT_ONCE:
            run = bytearray(self.nbytes)
            dense(_core.buffer_address(run), self.shape, self.itemsize, run).copy_from(self)
            yield run
        else:
            size = self.shape[axis]
            yield from self.along(axis, range(size // 2))._runs()
            yield from self.along(axis, range(size // 2, size))._runs()

    def _array(self) -> Any:
        import numpy

        low, high = self.extent
        strides = [stride * self.unit for stride in self.strides]
        kind = f"u{self.itemsize}" if self.itemsize in (1, 2, 4, 8) else f"V{self.itemsize}"
        return numpy.ndarray(
            self.shape, kind, _core.view_memory(low, high - low), self.origin - low, strides
        )


def dense(
    origin: int, shape: tuple[int, ...], itemsize: int, keeper: object, gpu: int = 0
) -> Strided:
    return Strided(origin, shape, dense_strides(shape, itemsize), 1, itemsize, keeper, gpu)
