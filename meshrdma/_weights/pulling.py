"""Pulls one version into a caller's tensors, or into new ones."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ctrlplane._schema.models import ServedVersion
from meshrdma import _core
from meshrdma._cuda.streams import wait_for_events
from meshrdma._errors import ChecksumMismatch
from meshrdma._memory import dtypes
from meshrdma._memory.describe import allocate
from meshrdma._memory.strided import Strided, dense, is_expanded
from meshrdma._runtime.runtime import Runtime
from meshrdma._weights import moves, publishing
from meshrdma._weights.fetch import Fetch
from meshrdma._weights.manifest import Catalogue, contents_of, ties_of
from meshrdma._weights.moves import Move
from meshrdma._weights.overlap import overlapping
from meshrdma._weights.source_set import SourceSet
from meshrdma._weights.state import LocalShard, local_shards_of, record_events_of
from meshrdma._weights.version_store import Entry, VersionStore

Progress = bool | Callable[[int, int], object]

_PROBLEMS_LISTED = 40


@dataclass(frozen=True)
class Pulled:
    """The result of `pull`.

    Attributes:
        version: The number of the version that was fetched.
        state: The tensors by name. They are those of `into`, if that was given.
        sources: How many bytes came from each agent, by alias.

    Example:
        >>> pulled = weights.pull(agent, "policy")
        >>> pulled.version, list(pulled.state), pulled.sources
        (1, ['w'], {'prefill': 32})
    """

    version: int
    state: Mapping[str, Any] = field(repr=False)
    sources: dict[str, int]  # the bytes that came from each holder


def pull(
    runtime: Runtime,
    source_set: SourceSet,
    into: Mapping[str, Any] | None,
    local_shards: list[tuple[str, LocalShard]],
    *,
    verify: bool,
    offer: bool,
    progress: Progress,
) -> Pulled:
    if into is None:
        into = _allocate(source_set.catalogue)
        local_shards += local_shards_of(into.items())
    _check(source_set, local_shards)
    if verify or offer:
        _check_ties(source_set.catalogue, local_shards)
    wait_for_events(record_events_of(local_shards))
    versions = runtime.extension(VersionStore)
    own_offer = next(
        (it for it in versions.offers(source_set.name) if _is_offer_of(it, source_set)), None
    )
    needed = local_shards
    if own_offer is not None:
        needed = _not_in_place(own_offer, source_set.catalogue, local_shards, verify=verify)
        if offer and not needed and len(own_offer.buffers.shards) == len(local_shards):
            return Pulled(source_set.version, into, {})
    _withdraw_before_overwriting(runtime, source_set, needed)
    try:
        sources = _fetch(source_set, needed, verify=verify, progress=progress)
    finally:
        # Release the retentions first. An agent whose offer this one retains may be waiting to
        # withdraw it, in the same way as this one is about to.
        source_set.close()
        if own_offer is not None:
            with versions.changing():
                versions.withdraw(versions.offers(source_set.name), runtime.settings.timeout)
    if offer:
        draft = ServedVersion(source_set.name, source_set.version, 0, source_set.digest, None)
        publishing.offer(runtime, draft, source_set.catalogue, local_shards)
    return Pulled(source_set.version, into, sources)


def _fetch(
    source_set: SourceSet,
    local_shards: list[tuple[str, LocalShard]],
    *,
    verify: bool,
    progress: Progress,
) -> dict[str, int]:
    wanted, copies = _moves_and_copies(source_set.catalogue, local_shards)
    partial: list[Move] = []
    if verify:
        partial = [move for move in wanted if move.ranges is not None]
        wanted = [move for move in wanted if move.ranges is None]
    total = sum(move.nbytes for move in wanted) + sum(move.shard.nbytes for move in partial)
    with _reporting(progress, f"{source_set.name} v{source_set.version}", total) as on_bytes:
        fetch = Fetch(source_set, on_bytes)
        fetch.begin(wanted)
        fetch.finish()
        wrong = [move for move in wanted if verify and move.into.digest() != move.shard.digest]
        wrong += [move for move in partial if not _fetch_and_verify_whole(fetch, move)]
    if wrong:
        keys = ", ".join(
            map(repr, list(dict.fromkeys(it.shard.key for it in wrong))[:_PROBLEMS_LISTED])
        )
        raise ChecksumMismatch(
            f"in version {source_set.version} of {source_set.name!r}, "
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


def _check(source_set: SourceSet, local_shards: list[tuple[str, LocalShard]]) -> None:
    problems = []
    for key, local in local_shards:
        memory = local.memory
        if (shards := source_set.catalogue.get(key)) is None:
            problems.append(f"{key!r} is not in it")
        elif (first := shards[0]).shape != local.shape or first.dtype != memory.dtype:
            problems.append(
                f"{key!r} is {first.dtype} {first.shape} there "
                f"and {memory.dtype} {local.shape} here"
            )
        elif not memory.writable or (
            0 in memory.strides and is_expanded(memory.shape, memory.strides)
        ):
            problems.append(f"{key!r} is read-only or expanded here")
    problems += [f"{key!r} overlaps another tensor here" for key in overlapping(local_shards)]
    if problems:
        if len(problems) > _PROBLEMS_LISTED:
            problems[_PROBLEMS_LISTED:] = [f"and {len(problems) - _PROBLEMS_LISTED} more"]
        what = f"version {source_set.version} of {source_set.name!r}"
        heading = f"{what} does not fit `into`; nothing was moved:"
        raise ValueError("\n  ".join([heading, *problems]))


def _moves_and_copies(
    catalogue: Catalogue, local_shards: list[tuple[str, LocalShard]]
) -> tuple[list[Move], list[tuple[Strided, Strided]]]:
    """Return the moves, and the `(target, source)` copies to make after them.

    A copy fills a tensor that is tied to another in the published version, but not here.
    """
    wanted: list[Move] = []
    copies = []
    # Few tensors share an origin, and only those need an identity.
    by_origin: dict[int, LocalShard] = {}
    targets: dict[object, LocalShard] = {}
    fetched: dict[str, LocalShard] = {}
    ties = ties_of(catalogue)
    for key, local in local_shards:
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


def _check_ties(catalogue: Catalogue, local_shards: list[tuple[str, LocalShard]]) -> None:
    keys = collections.defaultdict(list)
    for key, local in local_shards:
        if local.memory.nbytes:
            keys[local.identity].append(key)
    for tied in keys.values():
        if len(tied) > 1 and len({contents_of(catalogue[key]) for key in tied}) > 1:
            names = " and ".join(map(repr, tied))
            raise ValueError(f"{names} are tied here, but were published with different values")


def _is_offer_of(entry: Entry, source_set: SourceSet) -> bool:
    served = entry.served
    is_offer = served.rank is None
    return is_offer and served.version == source_set.version and served.digest == source_set.digest


def _not_in_place(
    own_offer: Entry,
    catalogue: Catalogue,
    local_shards: list[tuple[str, LocalShard]],
    *,
    verify: bool,
) -> list[tuple[str, LocalShard]]:
    """Return the tensors that must be fetched although this agent offers the same version."""

    def is_in_place(key: str, local: LocalShard) -> bool:
        if not own_offer.buffers.footprint.has(key, local):
            return False
        parts = moves.cut(catalogue[key], moves.box(local.start, local.memory.shape), local.memory)
        return not verify or all(
            it.ranges is None and it.into.digest() == it.shard.digest for it in parts
        )

    rest = [pair for pair in local_shards if not is_in_place(*pair)]
    return local_shards if own_offer.buffers.footprint.touches(rest) else rest


def _withdraw_before_overwriting(
    runtime: Runtime, source_set: SourceSet, local_shards: list[tuple[str, LocalShard]]
) -> None:
    """Withdraw this agent's offers of other versions, and all that it serves from these tensors."""
    versions = runtime.extension(VersionStore)
    if not versions.in_place(lambda _: True) and not versions.offers(source_set.name):
        return
    read = {it.holder.served for it in source_set.sources if it.holder.alias == runtime.alias}
    with versions.changing():
        for entry in versions.in_place(lambda it: it.served in read):
            footprint = entry.buffers.footprint
            if footprint.touches(pair for pair in local_shards if not footprint.has(*pair)):
                raise ValueError(
                    f"`into` would overwrite version {source_set.version} of {source_set.name!r} "
                    "in the memory that this agent serves it from; nothing was moved"
                )
        offers = [it for it in versions.offers(source_set.name) if not _is_offer_of(it, source_set)]
        overwritten = versions.in_place(
            lambda it: it.served not in read and it.buffers.footprint.touches(local_shards)
        )
        versions.withdraw(list({*offers, *overwritten}), runtime.settings.timeout)


def _fetch_and_verify_whole(fetch: Fetch, move: Move) -> bool:
    """Fetch a whole shard, since its digest covers all of it, and keep the part that is wanted.

    Return whether the digest matches.
    """
    import numpy

    shard, scratch = move.shard, numpy.empty(move.shard.nbytes, numpy.uint8)
    whole = dense(scratch.ctypes.data, shard.size, shard.itemsize, hold=_core.hold(scratch))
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
