"""Names CUDA devices, and allocates memory on them.

Throughout meshrdma, in Python and in C, a variable named `gpu` says where memory is. 0 means host
memory, and `n + 1` means the CUDA device `cuda:n`. So `if gpu:` tests for device memory.
"""

import contextlib
import functools
import math
import os
import re
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from meshrdma import _core
from meshrdma._base.threads import role, start_thread
from meshrdma._errors import OutOfResources, RegistrationError

_DRIVER_NODES = ("/dev/nvidiactl", "/dev/dxg")  # WSL has the second one.

_used: set[int] = set()
# Each of these is called, on any thread, when the program first gives meshrdma memory of a GPU.
first_use_watchers: set[Callable[[], None]] = set()
os.register_at_fork(after_in_child=first_use_watchers.clear)


class GpuInfo(NamedTuple):
    """What the driver reports about one device."""

    name: str
    bus_id: str
    has_dma_buf: bool
    can_order_writes: bool  # It can order a NIC's writes, which GPUDirect requires.
    has_batched_copies: bool


@functools.cache
def describe(gpu: int) -> GpuInfo:
    """Ask the driver about a device. The first call loads the driver."""
    return GpuInfo(*_core.describe_gpu(gpu))


def checked(gpu: int) -> int:
    """Return `gpu`, or raise a RegistrationError if the driver has no such device."""
    if gpu not in _used:
        describe(gpu)
        _used.add(gpu)
        for watcher in first_use_watchers.copy():
            watcher()
    return gpu


def used_bus_ids() -> list[str]:
    """Return the PCI addresses, as sysfs spells them, of the GPUs that have been `checked`."""
    return [describe(gpu).bus_id.lower() for gpu in _used.copy()]


def may_exist() -> bool:
    """Tell, without loading the driver, whether this process may have a GPU."""
    return any(map(os.path.exists, _DRIVER_NODES)) or _core.is_cuda_in_process()


def name_of(gpu: int) -> str:
    return f"cuda:{gpu - 1}" if gpu else "host"


def parse(device: object) -> int:
    """Convert a device such as "cpu" or "cuda:1" to a `gpu`."""
    found = re.fullmatch(r"cpu(:0)?|(cuda)(?::([0-9]{1,4}))?", str(device))
    if found is None:
        raise RegistrationError(f"cannot allocate on device '{device}': only on 'cpu' and 'cuda'")
    if found[2] is None:
        return 0
    torch = sys.modules.get("torch")
    current = torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0
    return checked(int(found[3] or current) + 1)


class DeviceArray:
    """An array in memory that comes straight from the driver.

    Unlike memory from torch's allocator, it can always be exported to a peer.
    """

    def __init__(self, shape: tuple[int, ...], dtype: Any, gpu: int) -> None:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes >= 2**63:
            raise RegistrationError(f"cannot allocate {nbytes} bytes")
        address = _core.allocate_on_gpu(gpu, nbytes) if nbytes else 0
        if address:
            weakref.finalize(self, _free, os.getpid(), gpu, address).atexit = False
        self.shape, self.dtype = shape, dtype
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": shape,
            "typestr": dtype.str,
            "data": (address, False),
            "strides": None,
        }


def empty(shape: tuple[int, ...], dtype: Any, gpu: int) -> Any:
    import numpy

    torch = sys.modules.get("torch")
    if torch is None or not isinstance(dtype, torch.dtype):
        return DeviceArray(shape, numpy.dtype(dtype), gpu)
    if not torch.cuda.is_available():
        raise RegistrationError(
            "this torch has no CUDA; install one that has, or give a numpy dtype"
        )
    if not (nbytes := math.prod(shape) * dtype.itemsize):
        return torch.empty(shape, dtype=dtype, device=name_of(gpu))
    memory = DeviceArray((nbytes,), numpy.dtype(numpy.uint8), gpu)
    return torch.as_tensor(memory, device=name_of(gpu)).view(dtype).view(shape)


def _free(pid: int, gpu: int, address: int) -> None:
    if pid != os.getpid():
        return
    if role.is_own:  # The driver may wait for the device's kernels, which the agent must not.
        with contextlib.suppress(OutOfResources):
            start_thread("mesh-cuda-free", _core.free_on_gpu, gpu, address)
            return
    _core.free_on_gpu(gpu, address)
