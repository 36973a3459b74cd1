"""Hashes of a few thousand values of a tensor, which are cheap at any size."""

import hashlib

import torch

# The values lie in few runs, because each run of a mapped checkpoint is a read from its disk.
_RUNS = 8
_RUN_LENGTH = 512
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_readable(tensor: torch.Tensor) -> bool:
    """A lazy, fake or opaque tensor has no memory of its own that holds its values."""
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return is_plain and not tensor.is_meta and tensor.layout == torch.strided


def of_parameter(tensor: torch.Tensor) -> bytes:
    return _digest(tensor, _sample(tensor))


def of_loaded(tensor: torch.Tensor, dtype: torch.dtype, earlier: bytes) -> bytes:
    """Hash a checkpoint's tensor as a model of `dtype` rounds it.

    A sparse update has NaN wherever a value stays. It is hashed whole, on top of `earlier`.
    """
    values = _sample(tensor)
    if not tensor.is_floating_point() or tensor.itemsize == 1:
        return _digest(tensor, values)
    if not values.isnan().any():
        return _digest(tensor, values.to(dtype))
    is_given = ~tensor.isnan()
    patch = _digest(tensor, is_given.nonzero()) + _digest(tensor, tensor[is_given].to(dtype))
    return hashlib.sha256(earlier + patch).digest()


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    size = tensor.numel()
    if size <= _RUNS * _RUN_LENGTH:
        return tensor.detach().cpu()
    starts = torch.arange(_RUNS, device=tensor.device) * (size - _RUN_LENGTH) // (_RUNS - 1)
    indexes = starts[:, None] + torch.arange(_RUN_LENGTH, device=tensor.device)
    # `take` has no kernels for the narrowest floating-point types.
    return tensor.detach().view(_INTEGERS[tensor.itemsize]).take(indexes).cpu().view(tensor.dtype)


def _digest(tensor: torch.Tensor, values: torch.Tensor) -> bytes:
    data = values.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    return hashlib.sha256(str(tuple(tensor.shape)).encode() + data).digest()
