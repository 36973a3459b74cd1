"""Buffers of each kind of memory, which are filled and compared without any transport."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import meshrdma
from meshrdma import _core
from meshrdma._cli.pattern import pattern
from meshrdma._cuda import devices as cuda_devices

HOST, MAPPED = "host", "agent.empty"  # Any other kind of memory is a device, such as "cuda:0".
ROW_BYTES = 8192


class Window(NamedTuple):
    """The part of a buffer that a transfer moves. The bytes around it must stay as they were."""

    first_row: int = 0
    end_row: int | None = None
    row_step: int = 1
    first_column: int = 0
    columns: int = ROW_BYTES

    @property
    def slices(self) -> tuple[slice, slice]:
        rows = slice(self.first_row, self.end_row, self.row_step)
        return rows, slice(self.first_column, self.first_column + self.columns)


class Buffer:
    """Rows of bytes that start as the pattern of `seed`. With a name, they are registered."""

    def __init__(
        self, agent: meshrdma.PeerAgent, name: str | None, memory: str, size: int, seed: int
    ) -> None:
        self._agent, self._name = agent, name
        self._shape = (size // ROW_BYTES, ROW_BYTES)
        self._gpu = 0 if memory in (HOST, MAPPED) else cuda_devices.parse(memory)
        self._array: Any
        if memory == MAPPED and name is not None:
            self._array = agent.empty(name, self._shape, np.uint8)
        elif self._gpu:
            self._array = cuda_devices.empty(self._shape, np.uint8, self._gpu)
        else:
            self._array = np.empty(self._shape, np.uint8)
        self.fill(seed)
        if memory != MAPPED and name is not None:
            agent.register_tensor(name, self._array)

    def unregister(self) -> None:
        if self._name is not None:
            self._agent.unregister_memory_region(self._name)
            self._name = None

    def fill(self, seed: int) -> None:
        self._seed, source = seed, self._pattern(seed)
        if self._gpu:
            _copy(self._address, self._gpu, source.ctypes.data, 0, source.nbytes)
        else:
            self._array[...] = source

    def view(self, window: Window) -> Any:
        if not self._gpu:
            return self._array[window.slices]
        interface = self._array.__cuda_array_interface__ | {
            "shape": (len(range(self._shape[0])[window.slices[0]]), window.columns),
            "strides": (window.row_step * ROW_BYTES, 1),
            "data": (self._address + window.first_row * ROW_BYTES + window.first_column, False),
        }
        return SimpleNamespace(__cuda_array_interface__=interface, owner=self._array)

    def difference(self, seed: int, window: Window) -> str | None:
        """Say what is wrong, unless just the window has been replaced by the pattern of `seed`."""
        expected, found = self._pattern(self._seed), self._array
        expected[window.slices] = self._pattern(seed)[window.slices]
        if self._gpu:
            found = np.empty_like(expected)
            _copy(found.ctypes.data, 0, self._address, self._gpu, found.nbytes)
        is_wrong = (found != expected).ravel()
        if not is_wrong.any():
            return None
        first = int(is_wrong.argmax())
        return (
            f"{np.count_nonzero(is_wrong)} of {is_wrong.size} bytes are wrong, and the first, at "
            f"offset {first}, is {found.flat[first]:#04x} in place of {expected.flat[first]:#04x}"
        )

    @property
    def _address(self) -> int:
        return int(self._array.__cuda_array_interface__["data"][0])

    def _pattern(self, seed: int) -> NDArray[np.uint8]:
        return pattern(seed, self._shape[0] * ROW_BYTES).reshape(self._shape)


def _copy(target: int, target_gpu: int, source: int, source_gpu: int, size: int) -> None:
    _core.copy_with_gpu(target, target_gpu, source, source_gpu, 1, [(size, 1, 1)])
