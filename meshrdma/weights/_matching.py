"""Pairs a caller's tensors with a version's, and lists all that does not fit."""

import collections
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
from msgspec import Struct

from meshrdma._memory.strided import Strided, dense_strides, is_expanded
from meshrdma.weights import _boxes, _modules, _state
from meshrdma.weights._catalogue import Shard, Version
from meshrdma.weights._manifest import BUFFER_PREFIX, Shape, integers
from meshrdma.weights._state import LocalShard

# numpy gives up on two interleaved views after this much work, and they count as overlapping.
_MOST_WORK = 10_000


class Target(Struct, gc=False):
    """One of a caller's tensors, and what it is to be filled from."""

    name: str
    local: LocalShard
    key: str | None  # None if nothing was published for it
    # This is set if the tensor is in host memory, and is to be a byte-for-byte copy of one shard.
    plain: Shard | None = None
    twin: "Target | None" = None  # This is an earlier target that is the same memory.

    @property
    def box(self) -> _boxes.Ranges:
        return _boxes.box(self.local.start, self.local.memory.shape)


def match(
    version: Version, tensors: Mapping[str, Any], problems: list[str], *, cast: bool, meta: bool
) -> list[Target]:
    """Return a target for each tensor, with a hold on its memory."""
    published, targets = version.catalogue.shards, []
    try:
        for name, tensor in tensors.items():
            local = _state.local_of(name, tensor, allow_meta=meta)
            targets.append(Target(name, local, name if name in published else None))
    except BaseException:
        _state.release(it.local for it in targets)
        raise
    if unnamed := [it for it in targets if it.key is None]:
        found = _modules.match_names((it.name for it in unnamed), published)
        for target in unnamed:
            target.key = found.get(target.name)
    _follow_ties(version, targets, problems)

    for target in targets:
        if target.key is None:
            continue
        shards, local, memory = published[target.key], target.local, target.local.memory
        kind = shards[0].kind
        if kind.shape != local.shape or not (cast or kind.dtype == memory.dtype):
            if target.name.startswith(BUFFER_PREFIX) and kind.shape == local.shape:
                continue  # Such a buffer keeps the dtype that its module gave it.
            hint = "; pass cast=True to convert it" if kind.shape == local.shape else ""
            problems.append(
                f"{shown(target.name)} is {kind.dtype} {kind.shape} there "
                f"and {memory.dtype} {local.shape} here{hint}"
            )
        elif not memory.writable or (
            0 in memory.strides and is_expanded(memory.shape, memory.strides)
        ):
            problems.append(f"{shown(target.name)} is read-only or expanded here")
        elif (
            kind.size == memory.shape == kind.shape
            and kind.dtype == memory.dtype
            and not memory.gpu
            and memory.strides == _dense_strides(kind.size, kind.itemsize)
            and 0 not in kind.size
        ):
            target.plain = shards[0]
    return targets


def shown(name: str) -> str:
    if name.startswith(BUFFER_PREFIX):
        return f"the non-persistent buffer {name.removeprefix(BUFFER_PREFIX)!r}"
    return repr(name)


_dense_strides = functools.lru_cache(maxsize=1024)(dense_strides)


def _follow_ties(version: Version, targets: list[Target], problems: list[str]) -> None:
    """Give all the names of one tensor the same key, and refuse any other overlap."""
    tied = collections.defaultdict(list)
    for target in _near_others(targets):
        tied[target.local.identity].append(target)
    for group in tied.values():
        named = [it for it in group if it.key is not None]
        if len({it.key for it in named}) > 1:
            contents = [version.contents_of(it.key) for it in named if it.key]
            if any(it != contents[0] for it in contents):
                names = " and ".join(shown(it.name) for it in named)
                problems.append(f"{names} are tied here, but were published with different values")
        for target in group:
            target.key = target.key or (named[0].key if named else None)
            target.twin = None if target is group[0] else group[0]
    distinct = sorted((group[0] for group in tied.values()), key=lambda it: it.local.memory.extent)
    distinct = [it for it in distinct if not getattr(it.local.tensor, "is_meta", False)]
    problems += [
        f"{shown(name)} overlaps another tensor here" for name in dict.fromkeys(_clashes(distinct))
    ]


def _near_others(targets: list[Target]) -> list[Target]:
    """Return the few targets whose extents meet another's. Only they need the slower tests."""
    memories = [it.local.memory for it in targets]
    pairs = (_extent(it.shape, it.strides, it.itemsize) for it in memories)
    extents = numpy.fromiter(itertools.chain.from_iterable(pairs), numpy.int64).reshape(-1, 2)
    lows, highs = (extents + integers([it.origin for it in memories])[:, None]).T
    order = numpy.flatnonzero(highs > lows)
    order = order[lows[order].argsort()]
    meets = lows[order][1:] < numpy.maximum.accumulate(highs[order])[:-1]
    return [targets[index] for index in numpy.union1d(order[1:][meets], order[:-1][meets])]


@functools.lru_cache(maxsize=1024)
def _extent(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    return Strided(0, shape, strides, itemsize).extent


def _clashes(targets: list[Target]) -> Iterator[str]:
    """Extents may meet where bytes do not, as in a fused tensor's columns. The list is sorted."""
    for index, one in enumerate(targets):
        memory = one.local.memory
        for other in itertools.islice(targets, index + 1, None):
            if other.local.memory.extent[0] >= memory.extent[1]:
                break
            # numpy compares addresses and reads nothing, so this works for device memory too.
            if numpy.may_share_memory(memory.as_array(), other.local.memory.as_array(), _MOST_WORK):  # type: ignore[arg-type]
                yield from (one.name, other.name)
