"""Checks a local tensor against a remote one, and describes the copy for the engine."""

import array
import contextlib
from typing import Any, NamedTuple

from ctrlplane._schema.arguments import as_integer
from meshrdma import _core
from meshrdma._base.settings import check_integer_array
from meshrdma._core import READ, RemoteRegion
from meshrdma._errors import AccessDenied, OutOfBounds
from meshrdma._memory.describe import describe, describer_of
from meshrdma._memory.strided import Strided, is_expanded
from meshrdma._tensors.layout import Layout

# A view describes one copy between a local and a remote tensor. csrc/python/views.c lists its
# fields.
View = tuple[Any, ...]


class Blocks(NamedTuple):
    """The indexes along one axis that a transfer moves. `local[i]` pairs with `remote[i]`."""

    axis: int
    local: Any
    remote: Any
    local_size: int  # the least size that the local tensor's axis must have
    remote_size: int


def view_of(
    op: int, handle: RemoteRegion, layout: Layout, tensor: Any, blocks: Blocks | None = None
) -> View:
    local = describer_of(type(tensor), describe)(tensor)
    shape, strides = local.shape, local.strides
    if local.dtype != layout.dtype:
        raise ValueError(
            f"{_named(handle)} has dtype {layout.dtype}, but the local tensor has {local.dtype}; "
            "nothing is converted or reinterpreted"
        )
    if blocks is not None:
        _check_blocks(handle, layout.shape, shape, blocks)
    elif shape != layout.shape:
        raise _mismatch(handle, layout.shape, shape)
    if op == READ:
        if not local.writable or 0 in strides:
            check_destination(local)
    elif 0 in layout.strides:
        _refuse_broadcast(_named(handle), layout.shape, layout.strides)
    return (
        handle, layout.origin, local.origin, local.gpu, local.hold,
        layout.shape, local.itemsize, layout.strides, strides,
    )  # fmt: skip


def check_destination(local: Strided) -> None:
    """Raise unless a read can land in the tensor."""
    if not local.writable:
        raise AccessDenied("the local tensor is read-only memory, so a read cannot land in it")
    _refuse_broadcast("the local tensor", local.shape, local.strides)


def choose_blocks(local_blocks: Any, remote_blocks: Any, dim: int, ranks: set[int]) -> Blocks:
    """Check the arguments of a block transfer. `ranks` has each remote tensor's `ndim`."""
    dim, rank = as_integer("dim", dim), min(ranks)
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
    """Return a copy of the block indexes, and the least size of an axis that has them all.

    Copying ensures that the indexes that are used are the ones that were checked.
    """
    indexes = _plain_list(blocks) or check_integer_array(name, blocks)
    lowest, highest = _core.extremes(indexes)
    if lowest < 0:
        # Block tables are padded with -1, which must not come to mean the last block.
        raise OutOfBounds(f"{name} holds {lowest}, but blocks count from 0; nothing was moved")
    return indexes, highest + 1


def _plain_list(blocks: Any) -> Any:
    """Convert a list of ints, as schedulers use, several times faster than numpy does."""
    if type(blocks) is list and blocks and type(blocks[0]) is int:
        # `check_integer_array` raises a clearer error.
        with contextlib.suppress(TypeError, OverflowError):
            return array.array("q", blocks)
    return None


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


def _refuse_broadcast(what: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
    if is_expanded(shape, strides):
        raise ValueError(f"{what} is expanded: its elements share memory, so it cannot be written")


def _beyond(name: str, needed: int, what: str, size: int) -> OutOfBounds:
    return OutOfBounds(
        f"{name} holds {needed - 1}, but {what} has {size} blocks; nothing was moved"
    )


def _mismatch(
    handle: RemoteRegion, there: tuple[int, ...], here: tuple[int, ...], hint: str = ""
) -> ValueError:
    return ValueError(f"{_named(handle)} has shape {there}, but the local tensor has {here}{hint}")


def _named(handle: RemoteRegion) -> str:
    return f"{handle.name!r} of peer {handle.peer!r}"
