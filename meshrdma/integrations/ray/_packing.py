"""Packs an object's tensors into groups, each of which travels as one tensor, and unpacks them.

A region costs a registration, a lookup and a revocation, which is more than copying a small tensor
does. So the small tensors of one dtype and device form one group, and each large one is its own.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

SMALL_BYTES = 32 * 2**10
_SHORTEST_PIECE_BYTES = 2**10


def group(tensors: Sequence[torch.Tensor]) -> list[list[int]]:
    """Return the indexes of the tensors in each group."""
    groups: dict[object, list[int]] = {}
    for index, tensor in enumerate(tensors):
        key = (tensor.dtype, tensor.device) if is_small(tensor) else index
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def pack(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return the tensor that travels for one group."""
    if len(tensors) > 1:
        # The CPU's autocast makes `cat` refuse float16 and float8.
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return torch.cat([it.flatten() for it in tensors])
    # The registration outlasts `tensor.data = ...` only if it has a tensor object of its own.
    tensor = tensors[0].detach()
    if not _is_plain(tensor):
        return tensor  # Registering it raises the error that names the remedy.
    tensor = tensor.resolve_conj().resolve_neg()
    return tensor if _piece_bytes(tensor) >= _SHORTEST_PIECE_BYTES else tensor.contiguous()


def unpack(packed: torch.Tensor, shapes: Sequence[tuple[int, ...]]) -> list[torch.Tensor]:
    """Return the tensors of a group of several.

    They are copies, since pickling or saving a view would write the whole group each time.
    """
    sizes = [math.prod(shape) for shape in shapes]
    parts: Any = torch.split_with_sizes_copy(packed, sizes)  # type: ignore[func-returns-value]
    return [
        it if len(shape) == 1 else it.view(shape) for it, shape in zip(parts, shapes, strict=True)
    ]


def unpack_into(packed: torch.Tensor, targets: Sequence[torch.Tensor]) -> None:
    parts = packed.split_with_sizes([it.numel() for it in targets])
    with torch.no_grad():
        for target, part in zip(targets, parts, strict=True):
            target.copy_(part.view(target.shape))


def gpus_of(tensors: Iterable[torch.Tensor]) -> set[torch.device]:
    return {it.device for it in tensors if it.is_cuda}


def is_small(tensor: torch.Tensor) -> bool:
    return _is_plain(tensor) and tensor.nbytes <= SMALL_BYTES


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _piece_bytes(tensor: torch.Tensor) -> int:
    """Return how many bytes at a time are contiguous, in row-major order."""
    elements = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if size > 1 and stride != elements:
            break
        elements *= size
    return elements * tensor.element_size()
