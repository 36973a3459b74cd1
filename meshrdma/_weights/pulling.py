"""Pulls one version into a caller's tensors, or into new ones."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ctrlplane._schema.models import ServedVersion
from meshrdma._cuda.streams import wait_for
from meshrdma._errors import ChecksumMismatch
from meshrdma._memory import dtypes
from meshrdma._memory.describe import allocate
from meshrdma._memory.strided import Strided, dense
from meshrdma._runtime.runtime import Runtime
from meshrdma._weights import moves, publishing
from meshrdma._weights.fetch import Fetch
from meshrdma._weights.manifest import Catalogue, Shard, contents_of, ties_of
from meshrdma._weights.moves import Move
from meshrdma._weights.overlap import overlapping
from meshrdma._weights.source_set import SourceSet
from meshrdma._weights.state import Local, locals_of, record_events_of
from meshrdma._weights.version_store import Entry, VersionStore

Progress = bool | Callable[[int, int], object]

_PROBLEMS_LISTED = 40


@dataclass(frozen=True)
class Pulled:
    """What `pull` returns."""

    version: int
    state: Mapping[str, Any] = field(repr=False)
    sources: dict[str, int]  # the bytes that came from each holder


def pull(
    runtime: Runtime,
    holders: SourceSet,
    into: Mapping[str, Any] | None,
    locals: list[tuple[str, Local]],
    *,
    verify: bool,
    offer: bool,
    progress: Progress,
) -> Pulled:
    if into is None:
        into = _allocate(holders.catalogue)
        locals += locals_of(into.items())
    _check(holders, locals)
    if verify or offer:
        _check_ties(holders.catalogue, locals)
    wait_for(record_events_of(locals))
    versions = runtime.extension(VersionStore)
    own = next((it for it in versions.offers(holders.name) if _is_offer_of(it, holders)), None)
    needed = locals if own is None else _not_in_place(own, holders.catalogue, locals, verify=verify)
    if offer and own is not None and not needed and len(own.buffers.shards) == len(locals):
        return Pulled(holders.version, into, {})
    _end_what_uses(runtime, holders, needed)
    try:
        sources = _fetch(holders, needed, verify=verify, progress=progress)
    finally:
        # Its pins go first: a replica whose offer it has pinned may be waiting in the same way.
        holders.close()
        if own is not None:
            with versions.changing():
                versions.withdraw(versions.offers(holders.name), runtime.settings.timeout)
    if offer:
        draft = ServedVersion(holders.name, holders.version, 0, holders.digest, None)
        publishing.offer(runtime, draft, holders.catalogue, locals)
    return Pulled(holders.version, into, sources)


def _fetch(
    holders: SourceSet, locals: list[tuple[str, Local]], *, verify: bool, progress: Progress
) -> dict[str, int]:
    wanted, copies = _plan(holders.catalogue, locals)
    partial: list[Move] = []
    if verify:
        partial = [move for move in wanted if move.ranges is not None]
        wanted = [move for move in wanted if move.ranges is None]
    total = sum(move.nbytes for move in wanted) + sum(_bytes_of(move.shard) for move in partial)
    with _reporting(progress, f"{holders.name} v{holders.version}", total) as on_bytes:
        fetch = Fetch(holders, on_bytes)
        fetch.begin(wanted)
        fetch.finish()
        wrong = [move for move in wanted if verify and move.into.digest() != move.shard.digest]
        wrong += [move for move in partial if not _fetch_and_verify_whole(fetch, move)]
    if wrong:
        keys = ", ".join(
            map(repr, list(dict.fromkeys(it.shard.key for it in wrong))[:_PROBLEMS_LISTED])
        )
        raise ChecksumMismatch(
            f"in version {holders.version} of {holders.name!r}, "
            f"what arrived is not what was published "
            f"for {keys}; a holder may have changed tensors that it serves in place"
        )
    for target, source in copies:
        target.copy_from(source)
    return dict(fetch.bytes_by_holder)


def _allocate(catalogue: Catalogue) -> dict[str, Any]:
    state: dict[str, Any] = {}
    ties = ties_of(catalogue)
    for key, (first, *_) in catalogue.items():
        if (tie := ties.get(key)) in state:
            state[key] = state[tie]
        else:
            state[key] = allocate(first.shape, dtypes.from_name(first.dtype, first.library))
    return state


def _check(holders: SourceSet, locals: list[tuple[str, Local]]) -> None:
    problems = []
    for key, local in locals:
        memory = local.memory
        if (shards := holders.catalogue.get(key)) is None:
            problems.append(f"{key!r} is not in it")
        elif (first := shards[0]).shape != local.shape or first.dtype != local.dtype:
            problems.append(
                f"{key!r} is {first.dtype} {first.shape} there and {local.dtype} {local.shape} here"
            )
        elif not local.is_writable or (0 in memory.strides and _is_expanded(memory)):
            problems.append(f"{key!r} is read-only or expanded here")
    problems += [f"{key!r} overlaps another tensor here" for key in overlapping(locals)]
    if problems:
        if len(problems) > _PROBLEMS_LISTED:
            problems[_PROBLEMS_LISTED:] = [f"and {len(problems) - _PROBLEMS_LISTED} more"]
        heading = (
            f"version {holders.version} of {holders.name!r} does not fit `into`; nothing was moved:"
        )
        raise ValueError("\n  ".join([heading, *problems]))


def _is_expanded(memory: Strided) -> bool:
    axes = zip(memory.shape, memory.strides, strict=True)
    return bool(memory.nbytes) and any(size > 1 and not stride for size, stride in axes)


def _plan(
    catalogue: Catalogue, locals: list[tuple[str, Local]]
) -> tuple[list[Move], list[tuple[Strided, Strided]]]:
    """The moves, and then the copies for weights that are tied there but not here."""
    wanted: list[Move] = []
    copies = []
    by_origin: dict[int, Local] = {}  # spares most tensors the making of an identity
    targets: dict[object, Local] = {}
    fetched: dict[str, Local] = {}
    ties = ties_of(catalogue)
    for key, local in locals:
        memory, shards = local.memory, catalogue[key]
        if 0 in memory.shape:
            continue
        if (first := by_origin.setdefault(memory.origin, local)) is not local:
            targets.setdefault(first.identity, first)
            if targets.setdefault(local.identity, local) is not local:
                continue
        twin = fetched.setdefault(ties.get(key, key), local)
        if twin is not local and (twin.start, twin.memory.shape) == (local.start, memory.shape):
            copies.append((memory, twin.memory))
        elif shards[0].size == memory.shape and shards[0].start == local.start:
            wanted.append(moves.whole(shards[0], memory))
        else:
            wanted += moves.cut(shards, moves.box(local.start, memory.shape), memory)
    return wanted, copies


def _check_ties(catalogue: Catalogue, locals: list[tuple[str, Local]]) -> None:
    keys = collections.defaultdict(list)
    for key, local in locals:
        if local.memory.nbytes:
            keys[local.identity].append(key)
    for tied in keys.values():
        if len(tied) > 1 and len({contents_of(catalogue[key]) for key in tied}) > 1:
            names = " and ".join(map(repr, tied))
            raise ValueError(f"{names} are tied here, but were published with different values")


def _is_offer_of(entry: Entry, holders: SourceSet) -> bool:
    served = entry.served
    return served.rank is None and (served.version, served.digest) == (
        holders.version,
        holders.digest,
    )


def _not_in_place(
    own: Entry, catalogue: Catalogue, locals: list[tuple[str, Local]], *, verify: bool
) -> list[tuple[str, Local]]:
    """Those that must move, though this agent has an offer of the same version."""

    def is_in_place(key: str, local: Local) -> bool:
        if not own.buffers.footprint.has(key, local):
            return False
        parts = moves.cut(catalogue[key], moves.box(local.start, local.memory.shape), local.memory)
        return not verify or all(
            it.ranges is None and it.into.digest() == it.shard.digest for it in parts
        )

    rest = [pair for pair in locals if not is_in_place(*pair)]
    return locals if own.buffers.footprint.touches(rest) else rest


def _end_what_uses(runtime: Runtime, holders: SourceSet, locals: list[tuple[str, Local]]) -> None:
    """Nothing may be served from memory that is about to change, nor an old offer be kept."""
    versions = runtime.extension(VersionStore)
    if not versions.in_place(lambda _: True) and not versions.offers(holders.name):
        return
    read = {it.holder.served for it in holders.sources if it.holder.alias == runtime.alias}
    with versions.changing():
        for entry in versions.in_place(lambda it: it.served in read):
            footprint = entry.buffers.footprint
            if footprint.touches(pair for pair in locals if not footprint.has(*pair)):
                raise ValueError(
                    f"`into` would overwrite version {holders.version} of {holders.name!r} in the "
                    "memory that this agent serves it from; nothing was moved"
                )
        offers = [it for it in versions.offers(holders.name) if not _is_offer_of(it, holders)]
        overwritten = versions.in_place(
            lambda it: it.served not in read and it.buffers.footprint.touches(locals)
        )
        versions.withdraw(list({*offers, *overwritten}), runtime.settings.timeout)


def _bytes_of(shard: Shard) -> int:
    return dense(0, shard.size, shard.itemsize, None).nbytes


def _fetch_and_verify_whole(fetch: Fetch, move: Move) -> bool:
    """A digest is of a whole shard, so all of it comes, and the part that is wanted is kept."""
    import numpy

    shard, scratch = move.shard, numpy.empty(_bytes_of(move.shard), numpy.uint8)
    whole = dense(scratch.ctypes.data, shard.size, shard.itemsize, scratch)
    fetch.begin([moves.whole(shard, whole)])
    fetch.finish()
    ranges = moves.within(shard, move.indexes())
    assert ranges is not None
    move.into.copy_from(whole.part(ranges))
    return whole.digest() == shard.digest


@contextlib.contextmanager
def _reporting(progress: Progress, title: str, total: int) -> Iterator[Callable[[int], object]]:
    if callable(progress):
        done = 0

        def report(nbytes: int) -> None:
            nonlocal done
            done += nbytes
            progress(done, total)

        yield report
    elif progress:
        from rich import console
        from rich import progress as bars

        columns = (bars.TextColumn("{task.description}", markup=False), bars.BarColumn())
        figures = (bars.DownloadColumn(), bars.TransferSpeedColumn(), bars.TimeRemainingColumn())
        with bars.Progress(*columns, *figures, console=console.Console(stderr=True)) as bar:
            task = bar.add_task(title, total=total)
            yield lambda nbytes: bar.advance(task, nbytes)
    else:
        yield lambda _: None
