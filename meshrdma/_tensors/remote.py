"""`RemoteTensor` and `RemoteTensors`, the objects that `agent.remote` returns."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self, final

from ctrlplane._schema.arguments import check_integer
from ctrlplane._schema.limits import MAX_DIMENSIONS
from meshrdma._base.settings import deadline_of
from meshrdma._core import READ, WRITE, Engine, RemoteRegion, Transfer
from meshrdma._cuda.streams import AndCurrent
from meshrdma._errors import OutOfBounds
from meshrdma._memory import dtypes
from meshrdma._memory.describe import allocate
from meshrdma._messaging.active_messages import notification
from meshrdma._tensors import reshaping
from meshrdma._tensors.layout import Layout, layout_of
from meshrdma._tensors.views import Blocks, View, choose_blocks, view_of

_MOST_BYTES = 2**56


class _Remote(ABC):
    """The views, reads and writes that one remote tensor and a list of them have in common."""

    __slots__ = ("_engine",)
    _engine: Engine

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        raise TypeError("a remote tensor holds no data; use .read().wait()")

    def view(self, *shape: Any) -> Self:
        """Return the same elements in another shape, or the same bytes as another dtype.

        It works as torch's `view` does. Give the sizes, of which one may be -1, or a tuple of
        them, or a dtype. It raises `ValueError` if the strides do not allow the view. For
        `RemoteTensors`, it applies to each tensor.

        Example:
            >>> agent.remote("prefill", "kv").view(-1, 2)[3].read().wait().tolist()
            [6, 7]
            >>> agent.remote("prefill", ["kv", "kv"]).view(np.uint8).shape
            (3, 16)
        """
        return self._with_layouts(lambda layout: reshaping.view(layout, shape))

    def permute(self, *dims: Any) -> Self:
        """Return a view whose axis `i` is this tensor's axis `dims[i]`.

        `dims` may also be one tuple. For `RemoteTensors`, it applies to each tensor.

        Example:
            >>> agent.remote("prefill", "kv").permute(1, 0)[1].read().wait().tolist()
            [1, 5, 9]
            >>> agent.remote("prefill", ["kv", "kv"]).permute(1, 0).shape
            (4, 3)
        """
        return self._with_layouts(lambda layout: reshaping.permute(layout, dims))

    def read(
        self,
        out: Any = None,
        *,
        notify: bytes | None = None,
        stream: Any = None,
        timeout: float | None = None,
        lease: str | None = None,
    ) -> Transfer:
        """Copy the tensor into `out`, or into a new contiguous tensor, which is the transfer's
        result.

        `out` must have the same shape and dtype, and may be strided. For `RemoteTensors`, `out`
        and the result are lists, with a tensor for each remote one.

        Example:
            >>> agent.remote("prefill", "kv")[:, 0].read(np.empty(3, np.int32)).wait().tolist()
            [0, 4, 8]
            >>> [it.tolist() for it in agent.remote("prefill", ["kv"])[0].read().wait()]
            [[0, 1, 2, 3]]
        """
        if out is None:
            out, stream = self._allocate(), None if stream is None else AndCurrent(stream)
        return self._submit(READ, out, None, notify, stream, timeout, lease)

    def write(
        self,
        src: Any,
        *,
        notify: bytes | None = None,
        stream: Any = None,
        timeout: float | None = None,
        lease: str | None = None,
    ) -> Transfer:
        """Copy `src`, which must have the same shape and dtype, into the peer's tensor.

        For `RemoteTensors`, `src` is a list, with a tensor for each remote one.

        Example:
            >>> agent.remote("prefill", "kv")[0].write(np.ones(4, np.int32)).wait()
            >>> cache[0].tolist()
            [1, 1, 1, 1]
            >>> agent.remote("prefill", ["kv"])[0].write([np.ones(4, np.int32)]).wait()
        """
        return self._submit(WRITE, src, None, notify, stream, timeout, lease)

    def read_blocks(
        self,
        outs: Any,
        *,
        remote_blocks: Any,
        local_blocks: Any,
        dim: int,
        notify: bytes | None = None,
        stream: Any = None,
        timeout: float | None = None,
        lease: str | None = None,
    ) -> Transfer:
        """Read chosen blocks of a paged cache. A block is one index along `dim`.

        The peer's block `remote_blocks[i]` is copied to block `local_blocks[i]` of `outs`. The two
        tensors may differ in size only along `dim`. For `RemoteTensors`, `outs` is a list, and the
        same blocks of every tensor are read.

        Example:
            >>> kv, out = agent.remote("prefill", "kv"), np.zeros((2, 4), np.int32)
            >>> kv.read_blocks(out, remote_blocks=[2], local_blocks=[1], dim=0).wait().tolist()
            [[0, 0, 0, 0], [8, 9, 10, 11]]
            >>> layers, outs = agent.remote("prefill", ["kv"]), [np.zeros((1, 4), np.int32)]
            >>> _ = layers.read_blocks(outs, remote_blocks=[2], local_blocks=[0], dim=0).wait()
            >>> outs[0].tolist()
            [[8, 9, 10, 11]]
        """
        blocks = choose_blocks(local_blocks, remote_blocks, dim, self._ranks())
        return self._submit(READ, outs, blocks, notify, stream, timeout, lease)

    def write_blocks(
        self,
        srcs: Any,
        *,
        remote_blocks: Any,
        local_blocks: Any,
        dim: int,
        notify: bytes | None = None,
        stream: Any = None,
        timeout: float | None = None,
        lease: str | None = None,
    ) -> Transfer:
        """Copy block `local_blocks[i]` of `srcs` to the peer's block `remote_blocks[i]`, along
        `dim`.

        For `RemoteTensors`, `srcs` is a list, and the same blocks of every tensor are written.

        Example:
            >>> kv, ones = agent.remote("prefill", "kv"), np.ones((1, 4), np.int32)
            >>> kv.write_blocks(ones, remote_blocks=[2], local_blocks=[0], dim=0).wait()
            >>> cache[2].tolist()
            [1, 1, 1, 1]
            >>> layers, srcs = agent.remote("prefill", ["kv"]), [np.ones((1, 4), np.int32)]
            >>> layers.write_blocks(srcs, remote_blocks=[2], local_blocks=[0], dim=0).wait()
        """
        blocks = choose_blocks(local_blocks, remote_blocks, dim, self._ranks())
        return self._submit(WRITE, srcs, blocks, notify, stream, timeout, lease)

    def _submit(
        self,
        op: int,
        local: Any,
        blocks: Blocks | None,
        notify: bytes | None,
        stream: Any,
        timeout: float | None,
        lease: str | None,
    ) -> Transfer:
        views = self._views(op, local, blocks)
        deadline = None if timeout is None else deadline_of(timeout)
        am = None if notify is None else notification(notify)
        chosen = None if blocks is None else blocks[:3]
        result = local if op == READ else None
        return self._engine.submit_views(op, views, chosen, result, am, stream, deadline, lease)

    @abstractmethod
    def _with_layouts(self, change: Callable[[Layout], Layout]) -> Self: ...

    @abstractmethod
    def _allocate(self) -> Any: ...

    @abstractmethod
    def _ranks(self) -> set[int]: ...

    @abstractmethod
    def _views(self, op: int, local: Any, blocks: Blocks | None) -> list[View]: ...


@final
class RemoteTensor(_Remote):
    """A peer's tensor, or a view of one. It holds no data, and indexing it moves none.

    Integers, slices, None and `...` index it as in numpy. It refers to one registration, and raises
    `StaleRegion` once that has ended. The local tensor of a read or write need not be registered.
    `notify` is sent to the peer once the bytes have moved. `stream`, `timeout` and `lease` are as
    for `PeerAgent`.

    Example:
        >>> agent.remote("prefill", "kv")[1:, ::2]
        <RemoteTensor 'kv' of 'prefill', int32 (2, 2)>
    """

    __slots__ = ("_handle", "_layout")

    def __init__(self, engine: Engine, handle: RemoteRegion, layout: Layout) -> None:
        self._engine = engine
        self._handle = handle
        self._layout = layout

    @property
    def peer(self) -> str:
        """The alias of the agent that owns the tensor.

        Example:
            >>> agent.remote("prefill", "kv").peer
            'prefill'
        """
        return self._handle.peer

    @property
    def name(self) -> str:
        """The name under which the tensor was registered.

        Example:
            >>> agent.remote("prefill", "kv").name
            'kv'
        """
        return self._handle.name

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each dimension.

        Example:
            >>> agent.remote("prefill", "kv")[:2].shape
            (2, 4)
        """
        return self._layout.shape

    @property
    def ndim(self) -> int:
        """The number of dimensions.

        Example:
            >>> agent.remote("prefill", "kv")[0].ndim
            1
        """
        return len(self._layout.shape)

    @property
    def dtype(self) -> Any:
        """A torch dtype if the peer registered a torch tensor, and otherwise a numpy dtype.

        Example:
            >>> agent.remote("prefill", "kv").dtype
            dtype('int32')
        """
        return dtypes.from_name(self._layout.dtype, self._layout.library)

    @property
    def nbytes(self) -> int:
        """The bytes in its elements, not counting any gaps between them.

        Example:
            >>> agent.remote("prefill", "kv")[:, 0].nbytes
            12
        """
        return math.prod(self._layout.shape) * self._layout.itemsize

    def view_bytes(
        self, shape: Sequence[int], strides: Sequence[int], offset: int = 0
    ) -> "RemoteTensor":
        """Return a `uint8` view of the tensor's region, whatever the tensor's own dtype and shape.

        `strides` are in bytes, and `offset` counts from the region's lowest byte. A read or write
        of a view that reaches beyond the region raises `OutOfBounds`. So does this method, for a
        region that has gaps between its elements.

        Example:
            >>> agent.remote("prefill", "kv").view_bytes([3], [16], 4).read().wait().tolist()
            [1, 5, 9]
        """
        if not len(shape) == len(strides) <= MAX_DIMENSIONS:
            raise ValueError(f"shape and strides must have one length, of at most {MAX_DIMENSIONS}")
        if layout_of(self._handle._description).has_gaps():
            raise OutOfBounds(f"{self.name!r} of peer {self.peer!r} has gaps between its elements")
        sizes = tuple(check_integer("each size", it, 0, _MOST_BYTES) for it in shape)
        steps = tuple(check_integer("each stride", it, -_MOST_BYTES, _MOST_BYTES) for it in strides)
        layout = Layout(
            check_integer("offset", offset, 0, _MOST_BYTES), sizes, steps, 1, "uint8", None
        )
        return RemoteTensor(self._engine, self._handle, layout)

    def __getitem__(self, key: Any) -> "RemoteTensor":
        return RemoteTensor(self._engine, self._handle, self._layout.index(key))

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a tensor without dimensions has no len()")
        return self.shape[0]

    def __iter__(self) -> Iterator["RemoteTensor"]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<RemoteTensor {self.name!r} of {self.peer!r}, {self._layout.dtype} {self.shape}>"

    def _with_layouts(self, change: Callable[[Layout], Layout]) -> "RemoteTensor":
        return RemoteTensor(self._engine, self._handle, change(self._layout))

    def _allocate(self) -> Any:
        is_on_gpu = self._handle._description.memory != "host"
        return allocate(self.shape, self.dtype, prefers_gpu=is_on_gpu)

    def _ranks(self) -> set[int]:
        return {self.ndim}

    def _views(self, op: int, local: Any, blocks: Blocks | None) -> list[View]:
        if blocks is not None and isinstance(local, list | tuple) and len(local) == 1:
            (local,) = local
        return [view_of(op, self._handle, self._layout, local, blocks)]


@final
class RemoteTensors(_Remote):
    """Several tensors of one peer, such as the layers of a KV cache, that move in one transfer.

    Indexing slices each of them, and iterating yields each as a `RemoteTensor`. The methods are
    those of a `RemoteTensor`, with a list of local tensors in place of one.

    Example:
        >>> [layer.shape for layer in agent.remote("prefill", ["kv", "kv"])[0]]
        [(4,), (4,)]
    """

    __slots__ = ("_handles", "_layout_indexes", "_layouts")

    def __init__(
        self, engine: Engine, handles: list[RemoteRegion], layouts: list[Layout], indexes: list[int]
    ) -> None:
        self._engine = engine
        self._handles = handles
        # Only distinct layouts are listed, so that layers that are alike are sliced once.
        self._layouts = layouts
        self._layout_indexes = indexes  # one for each handle

    @staticmethod
    def of(tensors: Iterable[RemoteTensor]) -> "RemoteTensors":
        """Join any views of one peer's tensors, so that they move in one transfer.

        Example:
            >>> kv = agent.remote("prefill", "kv")
            >>> [it.tolist() for it in meshrdma.RemoteTensors.of([kv[0, :2], kv[2]]).read().wait()]
            [[0, 1], [8, 9, 10, 11]]
        """
        given = list(tensors)
        if not all(isinstance(it, RemoteTensor) for it in given):
            raise TypeError("only RemoteTensor objects can be joined")
        if len({(it._engine, it._handle.peer) for it in given}) != 1:
            raise ValueError("there must be at least one tensor, and all must be of one peer")
        handles, layouts = [it._handle for it in given], [it._layout for it in given]
        return RemoteTensors(given[0]._engine, handles, layouts, list(range(len(given))))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of each tensor. It raises `ValueError` if they differ.

        Example:
            >>> agent.remote("prefill", ["kv", "kv"]).shape
            (3, 4)
        """
        shape: tuple[int, ...] = _common("shape", {layout.shape for layout in self._layouts})
        return shape

    @property
    def dtype(self) -> Any:
        """The dtype of each tensor. It raises `ValueError` if they differ.

        Example:
            >>> agent.remote("prefill", ["kv", "kv"]).dtype
            dtype('int32')
        """
        return _common("dtype", {tensor.dtype for tensor in self})

    @property
    def nbytes(self) -> int:
        """The bytes in the elements of all the tensors together.

        Example:
            >>> agent.remote("prefill", ["kv", "kv"]).nbytes
            96
        """
        return sum(tensor.nbytes for tensor in self)

    def __getitem__(self, key: Any) -> "RemoteTensors":
        layouts = [layout.index(key) for layout in self._layouts]
        return RemoteTensors(self._engine, self._handles, layouts, self._layout_indexes)

    def __len__(self) -> int:
        return len(self._handles)

    def __iter__(self) -> Iterator[RemoteTensor]:
        for handle, index in zip(self._handles, self._layout_indexes, strict=True):
            yield RemoteTensor(self._engine, handle, self._layouts[index])

    def __repr__(self) -> str:
        return f"<RemoteTensors, {len(self)} of {self._handles[0].peer!r}>"

    def _with_layouts(self, change: Callable[[Layout], Layout]) -> "RemoteTensors":
        layouts = [change(layout) for layout in self._layouts]
        return RemoteTensors(self._engine, self._handles, layouts, self._layout_indexes)

    def _allocate(self) -> Any:
        return [tensor._allocate() for tensor in self]

    def _ranks(self) -> set[int]:
        return {len(layout.shape) for layout in self._layouts}

    def _views(self, op: int, local: Any, blocks: Blocks | None) -> list[View]:
        if isinstance(local, Mapping) or not isinstance(local, Iterable):
            raise TypeError(f"expected a list of tensors, not a {type(local).__name__}")
        tensors, layouts = list(local), self._layouts
        if len(tensors) != len(self):
            raise ValueError(f"there are {len(self)} remote tensors, but {len(tensors)} local ones")
        return [
            view_of(op, handle, layouts[index], tensor, blocks)
            for handle, index, tensor in zip(
                self._handles, self._layout_indexes, tensors, strict=True
            )
        ]


def remote_view(
    engine: Engine, found: Mapping[str, RemoteRegion], name: str | list[str]
) -> RemoteTensor | RemoteTensors:
    if isinstance(name, str):
        return RemoteTensor(engine, found[name], layout_of(found[name]._description))
    handles = [found[each] for each in name]
    distinct: dict[Layout, int] = {}
    indexes = [distinct.setdefault(layout_of(each._description), len(distinct)) for each in handles]
    return RemoteTensors(engine, handles, list(distinct), indexes)


def _common(what: str, values: set[Any]) -> Any:
    if len(values) > 1:
        raise ValueError(f"the tensors differ in {what}; iterate over them to see each one's")
    return values.pop()
