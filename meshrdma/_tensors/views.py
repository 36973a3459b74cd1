"""Checks a local tensor against a remote one, and describes the copy as the engine takes it."""

import array
import contextlib
import operator
from typing import Any, NamedTuple

from meshrdma import _core
from meshrdma._core import READ, RemoteRegion
from meshrdma._errors import AccessDenied, OutOfBounds
from meshrdma._memory.describe import describe
from meshrdma._tensors.layout import Layout

View = tuple[Any, ...]  # the fields are listed in csrc/python/views.c


class Blocks(NamedTuple):
    """Chosen indexes along one axis, paired in order."""

    axis: int
    local: Any
    remote: Any
    local_size: int  # the least that the axis must have
    remote_size: int


def view_of(
    op: int, handle: RemoteRegion, layout: Layout, tensor: Any, blocks: Blocks | None = None
) -> View:
    origin, shape, strides, unit, itemsize, dtype, writable, keeper, gpu = describe(tensor)
    if dtype != layout.dtype:
        raise ValueError(
            f"{_named(handle)} has dtype {layout.dtype}, but the local tensor has {dtype}; "
            "nothing is converted or reinterpreted"
        )
    if blocks is not None:
        _check_blocks(handle, layout.shape, shape, blocks)
    elif shape != layout.shape:
        raise _mismatch(handle, layout.shape, shape)
    if op == READ and not writable:
        raise AccessDenied("the local tensor is read-only memory, so a read cannot land in it")
    if op == READ and 0 in strides:
        refuse_broadcast("the local tensor", shape, strides)
    elif op != READ and 0 in layout.strides:
        refuse_broadcast(_named(handle), layout.shape, layout.strides)
    return (
        handle, layout.origin, origin, gpu, keeper,
        layout.shape, itemsize, layout.strides, strides, unit,
    )  # fmt: skip


def choose_blocks(local_blocks: Any, remote_blocks: Any, dim: int, ranks: set[int]) -> Blocks:
    """`ranks` are those of the remote tensors."""
    if isinstance(dim, bool):
        raise TypeError("dim must be an integer, not bool")
    dim, rank = operator.index(dim), min(ranks)
    if not -rank <= dim < rank:
        raise ValueError(f"dim {dim} is not an axis of a tensor with {rank} dimensions")
    if dim < 0 and len(ranks) > 1:
        raise ValueError("the tensors differ in their number of dimensions, so dim must be >= 0")
    local, local_size = _indexes("local_blocks", local_blocks)
    remote, remote_size = _indexes("remote_blocks", remote_blocks)
    if len(local) != len(remote):
        raise ValueError(
            f"local_blocks has {len(local)} blocks and remote_blocks has {len(remote)}; "
            "they are paired in order"
        )
    return Blocks(dim % rank, local, remote, local_size, remote_size)


def _indexes(name: str, blocks: Any) -> tuple[Any, int]:
    """A copy, so that what is checked is what is used, and the size of axis that it needs."""
    indexes = _plain_list(blocks) or _any_integers(name, blocks)
    lowest, highest = _core.extremes(indexes)
    if lowest < 0:
        # Block tables are padded with -1, which must not come to mean the last block.
        raise OutOfBounds(f"{name} holds {lowest}, but blocks count from 0; nothing was moved")
    return indexes, highest + 1


def _plain_list(blocks: Any) -> Any:
    """What schedulers hold, converted several times faster than numpy does it."""
    if type(blocks) is list and blocks and type(blocks[0]) is int:
        with contextlib.suppress(TypeError, OverflowError):  # the general way explains it
            return array.array("q", blocks)
    return None


def _any_integers(name: str, blocks: Any) -> Any:
    import numpy

    given = numpy.asarray(blocks)
    if given.size and given.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold 64-bit or smaller integers, not {given.dtype}")
    if given.ndim != 1:
        raise ValueError(f"{name} must have one dimension, but has shape {given.shape}")
    return numpy.array(given, numpy.int64)


def _check_blocks(
    handle: RemoteRegion, there: tuple[int, ...], here: tuple[int, ...], blocks: Blocks
) -> None:
    axis, _, _, local_size, remote_size = blocks
    if here != there and (
        len(here) != len(there) or here != (*there[:axis], here[axis], *there[axis + 1 :])
    ):
        raise _mismatch(handle, there, here, f"; only dim {axis} may differ")
    if remote_size > there[axis]:
        raise _beyond("remote_blocks", remote_size, _named(handle), there[axis])
    if local_size > here[axis]:
        raise _beyond("local_blocks", local_size, "the local tensor", here[axis])


def refuse_broadcast(what: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
    repeats = any(n > 1 and not stride for n, stride in zip(shape, strides, strict=True))
    if repeats and 0 not in shape:
        raise ValueError(f"{what} is expanded: its elements share memory, so it cannot be written")


def _beyond(name: str, needed: int, what: str, size: int) -> OutOfBounds:
    return OutOfBounds(
        f"{name} holds {needed - 1}, but {what} has {size} blocks; nothing was moved"
    )


def _mismatch(
    handle: RemoteRegion, there: tuple[int, ...], here: tuple[int, ...], hint: str = ""
) -> ValueError:
    return ValueError(
        f"{_named(handle)} has shape {there}, but the local tensor has {tuple(here)}{hint}"
    )


def _named(handle: RemoteRegion) -> str:
    return f"{handle.name!r} of peer {handle.peer!r}"
