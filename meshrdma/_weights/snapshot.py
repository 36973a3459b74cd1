"""A retained version, whose tensors are indexed as wholes and read across their shards."""

import contextlib
import functools
import math
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Self, final

from msgspec import structs

from meshrdma import _core
from meshrdma._base.settings import deadline_of
from meshrdma._core import Transfer
from meshrdma._cuda.streams import await_events, mask_of
from meshrdma._futures.completions import cancel_all
from meshrdma._futures.coroutines import run_as_transfer
from meshrdma._memory import dtypes
from meshrdma._memory.describe import allocate, describe
from meshrdma._memory.strided import Strided
from meshrdma._runtime.runtime import Runtime
from meshrdma._tensors.layout import expand_index
from meshrdma._tensors.views import check_destination
from meshrdma._weights import moves
from meshrdma._weights.fetch import HOLDER_LOST, Fetch
from meshrdma._weights.moves import Ranges
from meshrdma._weights.source_set import SourceSet


@final
class Snapshot(Mapping[str, "ShardedTensor"]):
    """One version of some weights, as a mapping of names to `ShardedTensor` objects.

    It retains the version, so that its publishers keep it, until `close` or the end of a `with`
    block. Any thread may use it.

    Example:
        >>> with weights.open(agent, "policy") as snapshot:
        ...     list(snapshot)
        ['w']
    """

    def __init__(self, runtime: Runtime, source_set: SourceSet) -> None:
        self._runtime, self._source_set = runtime, source_set
        self._reads: set[object] = set()  # Reads in flight keep the version retained after `close`.
        self._is_closed = False
        self._release = weakref.finalize(self, source_set.close)

    @property
    def version(self) -> int:
        """The number of the version.

        Example:
            >>> weights.open(agent, "policy").version
            1
        """
        return self._source_set.version

    def close(self) -> None:
        """Stop retaining the version, as soon as the reads that are under way have ended.

        Example:
            >>> weights.open(agent, "policy").close()
        """
        self._is_closed = True
        if not self._reads:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __getitem__(self, key: str) -> "ShardedTensor":
        shape = self._source_set.catalogue[key][0].shape
        return ShardedTensor(self, key, tuple(map(range, shape)), tuple(range(len(shape))))

    def __iter__(self) -> Iterator[str]:
        return iter(self._source_set.catalogue)

    def __len__(self) -> int:
        return len(self._source_set.catalogue)

    def __repr__(self) -> str:
        return (
            f"<Snapshot of {self._source_set.name!r}, version {self.version}, {len(self)} tensors>"
        )

    def _read(
        self,
        key: str,
        ranges: Ranges,
        into: Strided,
        result: object,
        stream: Any,
        deadline: float | None,
    ) -> Transfer:
        runtime, fetch = self._runtime, Fetch(self._source_set)
        events = _core.record_events(stream, mask_of([into.gpu])) if stream or into.gpu else None

        def release() -> None:
            into.release()
            self._reads.discard(fetch)
            if self._is_closed:
                self.close()

        async def complete() -> object:
            try:
                while True:
                    for batch in fetch.batches:
                        with contextlib.suppress(*HOLDER_LOST):  # `collect` handles this error.
                            await batch.transfer
                    fetch.collect()
                    if not fetch.has_unassigned:
                        return result
                    # A retry runs on another thread, so it must wait for the caller's stream here.
                    await await_events(events)
                    unassigned = await runtime.event_loop.offload(fetch.find_holders)
                    await runtime.event_loop.offload_uninterrupted(
                        functools.partial(fetch.begin, unassigned)
                    )
            finally:
                try:
                    await cancel_all([batch.transfer for batch in fetch.batches])
                finally:
                    release()

        runtime.check()
        self._reads.add(fetch)
        try:
            if self._is_closed:
                raise ValueError("the snapshot is closed; read within its `with` block")
            fetch.begin(list(moves.cut(self._source_set.catalogue[key], ranges, into)), stream)
        except BaseException:
            release()
            raise
        what = f"the read of {key!r}"
        return run_as_transfer(
            runtime.engine, runtime.event_loop, complete, what, deadline=deadline, uses_memory=True
        )


@final
class ShardedTensor:
    """A tensor of a `Snapshot`, or a view of one. It holds no data.

    It is indexed as a whole, like a `RemoteTensor`, however many ranks published its shards.

    Example:
        >>> weights.open(agent, "policy")["w"][:, 0]
        <ShardedTensor 'w', float64 (2,)>
    """

    def __init__(
        self, snapshot: Snapshot, key: str, ranges: Ranges, axes: tuple[int | None, ...]
    ) -> None:
        self._snapshot, self._key = snapshot, key
        self._first_shard = snapshot._source_set.catalogue[key][0]
        self._ranges = ranges
        # For each axis of this view, this has the axis of the whole tensor, or None for a new one.
        self._axes = axes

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
        return dtypes.from_name(self._first_shard.dtype, self._first_shard.library)

    @property
    def nbytes(self) -> int:
        """The bytes in its elements.

        Example:
            >>> weights.open(agent, "policy")["w"].nbytes
            32
        """
        return math.prod(self.shape) * self._first_shard.itemsize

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
        return ShardedTensor(self._snapshot, self._key, tuple(ranges), tuple(axes))

    def __repr__(self) -> str:
        return f"<ShardedTensor {self._key!r}, {self._first_shard.dtype} {self.shape}>"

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
        deadline = deadline_of(timeout)
        if out is None:
            out = allocate(self.shape, self.dtype)
        local, dtype = describe(out), self._first_shard.dtype
        if (local.dtype, local.shape) != (dtype, self.shape):
            raise ValueError(
                f"{self._key!r} is {dtype} {self.shape}, but the local tensor is "
                f"{local.dtype} {local.shape}; nothing is converted or reinterpreted"
            )
        check_destination(local)
        by_axis = dict(zip(self._axes, local.strides, strict=True))
        strides = tuple(by_axis.get(axis, 0) for axis in range(len(self._ranges)))
        into = structs.replace(local, shape=tuple(map(len, self._ranges)), strides=strides)
        return self._snapshot._read(self._key, self._ranges, into, out, stream, deadline)
