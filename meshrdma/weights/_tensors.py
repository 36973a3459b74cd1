"""What a snapshot and a fetched version have in common: tensors by key, which are read in parts."""

import collections
import math
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from typing import Any, Self, final

from msgspec import structs

from ctrlplane._schema.arguments import check_integer
from meshrdma._core import Transfer
from meshrdma._memory import dtypes
from meshrdma._memory.describe import allocate, describe
from meshrdma._memory.strided import Strided
from meshrdma._tensors.layout import expand_index
from meshrdma._tensors.views import check_destination
from meshrdma.weights import _modules
from meshrdma.weights._boxes import Ranges
from meshrdma.weights._catalogue import Version
from meshrdma.weights._manifest import BUFFER_PREFIX, digest_of


class Tensors(Mapping[str, "ShardedTensor"]):
    def __init__(self, version: Version) -> None:
        self._version = version

    @property
    def version(self) -> int:
        """The number of the version.

        Example:
            >>> weights.open(agent, "policy").version
            1
        """
        return self._version.number

    @property
    def metadata(self) -> dict[str, Any]:
        """What the publishers gave as `metadata`.

        Example:
            >>> weights.open(agent, "policy").metadata
            {}
        """
        return self._version.metadata

    def digest(self, key: str | None = None) -> str:
        """Return a hash of the version's tensors, or of one of them, without reading any.

        It is equal for tensors that were published with equal values, in equal shards.

        Example:
            >>> weights.open(agent, "policy").digest() == weights.open(other, "policy").digest()
            True
        """
        version = self._version
        if key is None:
            return digest_of([(it.layout, it.hashes) for it in version.manifests])
        shards = version.catalogue.shards[self[key].key]
        return digest_of([(it.kind, version.hashes[it.ids].tobytes()) for it in shards])

    def lazy(
        self, *, record: "Callable[[ShardedTensor], object] | None" = None
    ) -> Iterator[tuple[str, Any]]:
        """Yield `(name, tensor)` pairs of torch tensors that hold no data, for an engine's loader.

        Slicing such a tensor moves nothing, and `parameter.copy_(tensor)` reads just those bytes.
        Any other operation first reads it into a new tensor. The names have no wrappers' prefixes.

        With `record`, nothing is read. It is called with each part that would be, a `copy_` leaves
        its target as it was, and other operations see zeros. `fetch` takes those parts as `like`.

        Example:
            >>> import torch
            >>> row = torch.zeros(2, dtype=torch.float64)
            >>> for name, tensor in weights.open(agent, "policy").lazy():
            ...     print(name, row.copy_(tensor[1]).tolist())
            w [0.0, 1.0]
        """
        from meshrdma.weights._lazy import LazyTensor

        return ((name, LazyTensor(view, record)) for name, view in self._named())

    def prefetch(self, max_bytes: int = 256 * 2**20) -> "Prefetch":
        """Iterate over `(name, tensor)` pairs of new tensors, reading ahead within a budget.

        It works with `for` and with `async for`. The tensor that was yielded last and those that
        are being read take at most `max_bytes`, except that a larger tensor is read alone.

        Example:
            >>> [(name, it.shape) for name, it in weights.open(agent, "policy").prefetch()]
            [('w', (2, 2))]
        """
        return Prefetch(self._named(), check_integer("max_bytes", max_bytes, 1))

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __getitem__(self, key: str) -> "ShardedTensor":
        if isinstance(key, str) and key.startswith(BUFFER_PREFIX):
            raise KeyError(key)
        shape = self._version.catalogue.shards[key][0].kind.shape
        return ShardedTensor(self, key, tuple(map(range, shape)), tuple(range(len(shape))))

    def __iter__(self) -> Iterator[str]:
        return iter(self._version.catalogue.keys)

    def __len__(self) -> int:
        return len(self._version.catalogue.keys)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self._version}, {len(self)} tensors>"

    def _named(self) -> Iterator[tuple[str, "ShardedTensor"]]:
        return zip(_modules.unwrapped(list(self)), self.values(), strict=True)

    def _read(
        self,
        key: str,
        ranges: Ranges,
        into: Strided,
        result: Any,
        stream: Any,
        timeout: float | None,
    ) -> Transfer:
        """Copy part of a tensor to `into`, whose hold it takes over."""
        raise NotImplementedError


class Prefetch:
    """Each iteration reads the tensors once. Leaving it early cancels the reads that are ahead."""

    def __init__(self, tensors: Iterator[tuple[str, "ShardedTensor"]], max_bytes: int) -> None:
        self._tensors, self._max_bytes = list(tensors), max_bytes

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return ((name, read.wait()) for name, read in self._reads())

    async def __aiter__(self) -> AsyncIterator[tuple[str, Any]]:
        for name, read in self._reads():
            yield name, await read

    def _reads(self) -> Iterator[tuple[str, Transfer]]:
        ahead = collections.deque[tuple[str, Transfer, int]]()
        used = 0
        try:
            for name, tensor in (*self._tensors, ("", None)):
                while ahead and (tensor is None or used + tensor.nbytes > self._max_bytes):
                    yield ahead[0][:2]
                    used -= ahead.popleft()[2]
                if tensor is not None:
                    ahead.append((name, tensor.read(), tensor.nbytes))
                    used += tensor.nbytes
        finally:
            for _, read, _ in ahead:
                read.cancel()


@final
class ShardedTensor:
    """A tensor of a `Snapshot` or a `Fetched`, or a view of one. It holds no data.

    It is indexed as a whole, like a `RemoteTensor`, however many ranks published its shards.

    Example:
        >>> weights.open(agent, "policy")["w"][:, 0]
        <ShardedTensor 'w', float64 (2,)>
    """

    def __init__(
        self, tensors: Tensors, key: str, ranges: Ranges, axes: tuple[int | None, ...]
    ) -> None:
        self._tensors, self._key = tensors, key
        self._kind = tensors._version.catalogue.shards[key][0].kind
        self._ranges = ranges
        # For each axis of this view, this has the axis of the whole tensor, or None for a new one.
        self._axes = axes

    @property
    def key(self) -> str:
        """The name under which the whole tensor was published.

        Example:
            >>> weights.open(agent, "policy")["w"][0].key
            'w'
        """
        return self._key

    @property
    def ranges(self) -> tuple[range, ...]:
        """The indexes that it covers along each dimension of the whole tensor.

        Example:
            >>> weights.open(agent, "policy")["w"][1].ranges
            (range(1, 2), range(0, 2))
        """
        return self._ranges

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each dimension.

        Example:
            >>> weights.open(agent, "policy")["w"].shape
            (2, 2)
        """
        return tuple(1 if axis is None else len(self._ranges[axis]) for axis in self._axes)

    @property
    def ndim(self) -> int:
        """The number of dimensions.

        Example:
            >>> weights.open(agent, "policy")["w"].ndim
            2
        """
        return len(self._axes)

    @property
    def dtype(self) -> Any:
        """A torch dtype if a torch tensor was published, and otherwise a numpy dtype.

        Example:
            >>> weights.open(agent, "policy")["w"].dtype
            dtype('float64')
        """
        return dtypes.from_name(self._kind.dtype, self._kind.library)

    @property
    def nbytes(self) -> int:
        """The bytes in its elements.

        Example:
            >>> weights.open(agent, "policy")["w"].nbytes
            32
        """
        return math.prod(self.shape) * self._kind.itemsize

    def __getitem__(self, key: Any) -> "ShardedTensor":
        ranges, axes = list(self._ranges), []
        for own, chosen in expand_index(key, self.shape):
            axis = None if own is None else self._axes[own]
            kept = chosen if isinstance(chosen, range) else range(chosen, chosen + 1)
            if axis is not None:
                first = ranges[axis][kept[0]] if kept else 0
                step = ranges[axis].step * kept.step if len(kept) > 1 else 1
                ranges[axis] = range(first, first + step * len(kept), step)
            elif not kept:
                raise IndexError("an axis that None has added cannot be made empty")
            if kept is chosen:
                axes.append(axis)
        return ShardedTensor(self._tensors, self._key, tuple(ranges), tuple(axes))

    def __repr__(self) -> str:
        return f"<ShardedTensor {self._key!r}, {self._kind.dtype} {self.shape}>"

    def read(
        self, out: Any = None, *, stream: Any = None, timeout: float | None = None
    ) -> Transfer:
        """Copy the tensor into `out`, or into a new contiguous tensor, which is the transfer's
        result.

        Example:
            >>> with weights.open(agent, "policy") as snapshot:
            ...     snapshot["w"][1].read().wait().tolist()
            [0.0, 1.0]
        """
        if out is None:
            out = allocate(self.shape, self.dtype)
        local, dtype = describe(out), self._kind.dtype
        if (local.dtype, local.shape) != (dtype, self.shape):
            raise ValueError(
                f"{self._key!r} is {dtype} {self.shape}, but the local tensor is "
                f"{local.dtype} {local.shape}; nothing is converted or reinterpreted"
            )
        check_destination(local)
        by_axis = dict(zip(self._axes, local.strides, strict=True))
        strides = tuple(by_axis.get(axis, 0) for axis in range(len(self._ranges)))
        into = structs.replace(local, shape=tuple(map(len, self._ranges)), strides=strides)
        return self._tensors._read(self._key, self._ranges, into, out, stream, timeout)


def share_in(parts: Iterable[object]) -> Callable[[Version], list[tuple[str, Ranges]]]:
    """Note some parts of any version. The result finds the same parts in another."""
    noted = []
    for part in parts:
        if not isinstance(part, ShardedTensor):
            raise TypeError(f"a list must hold ShardedTensor objects, not a {type(part).__name__}")
        noted.append((part.key, part.ranges, part._kind.shape))

    def wants_of(version: Version) -> list[tuple[str, Ranges]]:
        for key, _, shape in noted:
            if not (shards := version.catalogue.shards.get(key)) or shards[0].kind.shape != shape:
                raise ValueError(f"{version} has no tensor {key!r} of shape {shape}")
        return [(key, ranges) for key, ranges, _ in noted]

    return wants_of
