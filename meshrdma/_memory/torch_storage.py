"""Finds a torch tensor's bytes, and keeps them in place while they are in use.

A reference to the storage keeps the bytes alive, but `resize_` and `share_memory_` would still free
them. To refuse `resize_`, a hold clears the storage's own `resizable` flag, as torch does for a
tensor that numpy uses. To refuse `share_memory_`, this module wraps the two methods that make the
move.
"""

import functools
import operator
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from meshrdma import _core
from meshrdma._cuda import devices
from meshrdma._errors import RegistrationError
from meshrdma._memory import dtypes
from meshrdma._memory.strided import Strided

_STORAGE_BYTES_SEARCHED = 64  # A c10::StorageImpl is larger than this.


def _find_resizable_flag() -> int:
    """Return the offset of the `resizable` flag in a c10::StorageImpl.

    torch's Python API can clear the flag but cannot set it again, so holds write it directly. This
    function finds the flag by watching which byte torch clears.
    """
    tensor = torch.empty(1, dtype=torch.uint8, device="cpu")
    storage = tensor.untyped_storage()
    memory = _core.view_memory(storage._cdata, _STORAGE_BYTES_SEARCHED)
    before = bytes(memory)
    tensor.numpy()
    changed = [at for at, old in enumerate(before) if (old, memory[at]) == (1, 0)]
    if len(changed) == 1 and not storage.resizable():
        memory[changed[0]] = 1
        if storage.resizable():
            return changed[0]
    raise RegistrationError(
        f"meshrdma cannot keep the storages of torch {torch.__version__} from being resized; "
        "upgrade meshrdma, or pass tensor.numpy()"
    )


_RESIZABLE = _find_resizable_flag()


def _refusing_when_held(share: Callable[..., Any], *, by_descriptor: bool) -> Callable[..., Any]:
    @functools.wraps(share)
    def share_unless_held(storage: Any, *arguments: Any, **options: Any) -> Any:
        is_held = _core.is_held(storage._cdata + _RESIZABLE)
        if is_held and not (storage.is_shared() and _has_descriptor(storage) == by_descriptor):
            raise RegistrationError(
                "this tensor is registered or in a transfer, so it cannot move to shared memory; "
                "call share_memory_() before registering it, or give the other process a clone"
            )
        return share(storage, *arguments, **options)

    return share_unless_held


def _has_descriptor(storage: Any) -> bool:
    try:
        storage._get_shared_fd()
    except RuntimeError:
        return False  # The storage is shared through a named file instead.
    return True


for _name in ("_share_fd_cpu_", "_share_filename_cpu_"):
    _share = getattr(torch.UntypedStorage, _name)
    setattr(torch.UntypedStorage, _name, _refusing_when_held(_share, by_descriptor="fd" in _name))
os.register_at_fork(after_in_child=_core.forget_holds)


def hold_storage(storage: Any) -> _core.Hold:
    return _core.hold_storage(storage, storage._cdata + _RESIZABLE)


def gpu_of(tensor: torch.Tensor) -> int:
    if tensor.is_cpu:
        return 0
    if tensor.is_cuda and not torch.version.hip:
        return devices.checked(tensor.device.index + 1)
    raise RegistrationError(
        f"the tensor is on device '{tensor.device}'{' of ROCm' if tensor.is_cuda else ''}; only "
        "host and CUDA memory can be registered, so copy it to the CPU first"
    )


def check_type(tensor: torch.Tensor) -> None:
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise RegistrationError(
            f"a {type(tensor).__name__} defines __torch_dispatch__, so its values need not be the "
            "bytes at its data_ptr(); pass the plain tensors inside it, such as the local tensor "
            "of a DTensor"
        )


def _check_plain(tensor: torch.Tensor) -> None:
    gpu_of(tensor)
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise RegistrationError(
            "a sparse, nested or quantized tensor is more than one strided array; "
            "register the plain tensors inside it"
        )
    if tensor.is_conj() or tensor.is_neg():
        raise RegistrationError(
            "the tensor is a lazily conjugated or negated view, so its bytes are not its values; "
            "call resolve_conj() and resolve_neg() first"
        )


def describe(tensor: Any) -> Strided:
    """Describe a tensor that has passed `check_type`. This is a hot path."""
    try:
        # The hold comes first, so that the address cannot change after it has been read.
        storage = tensor.untyped_storage()
        hold = _core.hold_storage(storage, storage._cdata + _RESIZABLE)
        origin, size, steps = tensor.data_ptr(), tensor.shape, tensor.stride()
    except RuntimeError as error:
        _check_plain(tensor)  # This raises a clearer error if it can.
        raise _no_memory(tensor) from error
    try:
        shape, strides, itemsize, dtype, spanned = _convert(tensor.dtype, size, steps)
        gpu = 0 if tensor.is_cpu else gpu_of(tensor)
        # The full check is slow, so it is made only where it can fail. Of the dtypes, only the
        # complex ones can be conjugated, and the quantized ones begin with "q".
        if not origin or dtype[0] in "cq" or tensor.is_neg():
            _check_plain(tensor)
        offset = tensor.storage_offset() * itemsize
        if spanned and (origin <= offset or offset + spanned > storage.nbytes()):
            raise _no_memory(tensor)
    except RegistrationError:
        hold.release()
        raise
    return Strided(origin, shape, strides, itemsize, gpu, hold, dtype, True, "torch")


@functools.lru_cache(maxsize=1024)
def _convert(
    dtype: Any, shape: tuple[int, ...], steps: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...], int, str, int]:
    """Return the shape, the strides in bytes, the itemsize, the dtype's name and the bytes spanned.

    `steps` are torch's strides, which count elements.
    """
    strides, itemsize, name, excess = _convert_steps(dtype, steps)
    spanned = 0 if 0 in shape else sum(map(operator.mul, shape, steps)) - excess
    return tuple(shape), strides, itemsize, name, spanned * itemsize


@functools.lru_cache(maxsize=1024)
def _convert_steps(dtype: Any, steps: tuple[int, ...]) -> tuple[tuple[int, ...], int, str, int]:
    """Do the part of `_convert` that tensors share if they differ only in length."""
    itemsize = dtype.itemsize
    # An axis of size 1 may have any step, as after `[::sys.maxsize]`, but the engine takes 64 bits.
    strides = tuple([step * itemsize & sys.maxsize for step in steps])
    return strides, itemsize, dtypes.name_of(dtype), sum(steps) - 1


def _no_memory(tensor: torch.Tensor) -> RegistrationError:
    return RegistrationError(
        f"the {type(tensor).__name__} has no memory of its own behind it; "
        "pass a plain tensor, and not one whose storage was freed"
    )
