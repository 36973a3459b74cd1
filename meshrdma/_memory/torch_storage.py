"""Finds a torch tensor's bytes, and keeps them in place while they are in use.

A reference to the storage keeps them alive, but `resize_` and `share_memory_` would still free
them. The first is refused through the storage's own `resizable` flag, as torch does for a tensor
that numpy uses. The second is refused by wrapping the two methods that make the move.
"""

import functools
import operator
import os
from collections.abc import Callable
from typing import Any

import torch

from meshrdma import _core
from meshrdma._cuda import devices
from meshrdma._errors import RegistrationError
from meshrdma._memory import dtypes

_STORAGE_BYTES_SEARCHED = 64  # fewer than a c10::StorageImpl has


def _find_resizable_flag() -> int:
    """Python can clear the flag but not set it again, so this watches where torch clears it."""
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
        return False  # it is shared by the name of a file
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


def describe(tensor: Any) -> tuple[int, Any, Any, int, int, str, bool, _core.Hold, int]:
    """For a tensor that has passed `check_type`. A hot path."""
    try:
        storage = tensor.untyped_storage()
        hold = _core.hold_storage(
            storage, storage._cdata + _RESIZABLE
        )  # before its address is read
        origin, shape, strides = tensor.data_ptr(), tensor.shape, tensor.stride()
    except RuntimeError as error:
        _check_plain(tensor)  # for its clearer message
        raise _no_memory(tensor) from error
    try:
        dtype, unit, reach = _facts(tensor.dtype, shape, strides)
        gpu = 0 if tensor.is_cpu else gpu_of(tensor)
        if not origin or dtype[0] in "cq" or tensor.is_neg():
            _check_plain(tensor)  # only a complex tensor is ever conjugated
        offset = tensor.storage_offset() * unit
        if reach and (origin <= offset or offset + reach * unit > storage.nbytes()):
            raise _no_memory(tensor)
    except RegistrationError:
        hold.release()
        raise
    return origin, shape, strides, unit, unit, dtype, True, hold, gpu


@functools.lru_cache(maxsize=1024)
def _facts(dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[str, int, int]:
    """The dtype's name and size, and how many elements of its storage a tensor spans."""
    reach = 0 if 0 in shape else 1 + sum(map(operator.mul, shape, strides)) - sum(strides)
    return dtypes.name_of(dtype), dtype.itemsize, reach


def _no_memory(tensor: torch.Tensor) -> RegistrationError:
    return RegistrationError(
        f"the {type(tensor).__name__} has no memory of its own behind it; "
        "pass a plain tensor, and not one whose storage was freed"
    )
