"""A torch tensor that has no data until it is used. Only a caller of `lazy` imports this module."""

from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch.utils._pytree import tree_map_only

from meshrdma._memory import dtypes

_aten = torch.ops.aten


class LazyTensor(torch.Tensor):
    """Slicing it moves nothing, `parameter.copy_(it)` reads just its bytes, and anything else
    reads it into a new tensor first."""

    _view: Any  # a ShardedTensor
    _record: Callable[[Any], object] | None  # If there is one, it is called in place of a read.

    @staticmethod
    def __new__(cls, view: Any, record: Callable[[Any], object] | None) -> "LazyTensor":
        dtype = dtypes.from_name(dtypes.name_of(view.dtype), "torch")
        self = torch.Tensor._make_wrapper_subclass(cls, view.shape, dtype=dtype)
        self._view, self._record = view, record
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<LazyTensor {self._view!r}>"

    # torch refuses these for a subclass, without asking it.

    def numpy(self, *, force: bool = False) -> Any:
        return self._read().numpy()

    def tolist(self) -> Any:
        return self._read().tolist()

    def _read(self) -> torch.Tensor:
        if self._record is not None:
            self._record(self._view)
            # numpy's zeros take no memory until they are written.
            zeros = torch.from_numpy(numpy.zeros(self.nbytes, numpy.uint8))
            return zeros.view(self.dtype).view(self.shape)
        out = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        tensor: torch.Tensor = self._view.read(out).wait()
        return tensor

    def _along(self, dim: int, index: int | slice) -> "LazyTensor":
        return self._at(*[slice(None)] * (dim % self.ndim), index)

    def _at(self, *index: int | slice | None) -> "LazyTensor":
        return LazyTensor(self._view[index], self._record)

    def _split(self, sizes: int | list[int], dim: int = 0) -> list["LazyTensor"]:
        meta = torch.empty(self.shape[dim], device="meta").split(sizes)  # type: ignore[no-untyped-call]
        starts = ((it.storage_offset(), len(it)) for it in meta)
        return [self._along(dim, slice(start, start + size)) for start, size in starts]

    def _slice(
        self, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
    ) -> "LazyTensor":
        return self._along(dim, slice(start, end, step))

    def _copy_to(self, target: torch.Tensor) -> torch.Tensor:
        if self._record is not None:
            self._record(self._view)
            return target
        is_plain = type(target) in (torch.Tensor, torch.nn.Parameter)
        if is_plain and target.is_meta:
            return target
        if is_plain and (target.shape, target.dtype) == (self.shape, self.dtype):
            self._view.read(target).wait()
            return target
        return target.copy_(self._read())

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op is _aten.copy_.default and not isinstance(args[0], cls):
            return args[1]._copy_to(args[0])
        if (view := _VIEWS.get(op)) is not None:
            return view(*args, **kwargs)
        if op._schema.is_mutable and isinstance(args[0], cls):
            raise TypeError("a lazy tensor cannot be changed; change a clone of it")
        args, kwargs = tree_map_only(cls, cls._read, (args, kwargs))
        return op(*args, **kwargs)


_VIEWS: dict[Any, Any] = {
    _aten.alias.default: LazyTensor._at,
    _aten.detach.default: LazyTensor._at,
    _aten.unbind.int: lambda it, dim=0: [it._along(dim, at) for at in range(it.shape[dim])],
    _aten.unsqueeze.default: lambda it, dim: it._at(*[slice(None)] * (dim % (it.ndim + 1)), None),
    _aten.select.int: LazyTensor._along,
    _aten.slice.Tensor: LazyTensor._slice,
    _aten.narrow.default: lambda it, dim, start, size: it._slice(dim, start, start + size or None),
    _aten.split.Tensor: LazyTensor._split,
    _aten.split_with_sizes.default: LazyTensor._split,
}
