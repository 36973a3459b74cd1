"""Publishes a version, offers one that was pulled, and withdraws either kind."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from msgspec.structs import replace

from ctrlplane._schema.models import ServedVersion
from meshrdma._core import Transfer
from meshrdma._cuda.streams import wait_for_events
from meshrdma._futures.coroutines import run_as_transfer
from meshrdma._runtime.runtime import Runtime
from meshrdma._weights import manifest
from meshrdma._weights.manifest import Catalogue, Manifest
from meshrdma._weights.packing import VersionBuffers
from meshrdma._weights.state import (
    LocalShard,
    LocalShards,
    local_shards_of,
    record_events_of,
    release_holds,
)
from meshrdma._weights.version_store import VersionStore


def publish(
    runtime: Runtime, draft: ServedVersion, state: Any, *, keep: int, dtype: Any, copy: bool
) -> Transfer:
    """Publish `state`. `draft` describes the version, but lacks its manifest and digest."""
    versions, is_mapping = runtime.extension(VersionStore), isinstance(state, Mapping)
    local_shards: LocalShards = _checked(
        local_shards_of(state.items() if is_mapping else _pairs(state)), draft
    )
    if isinstance(state, Sized) or not copy:
        local_shards = list(local_shards)
    events = record_events_of(local_shards) if isinstance(local_shards, list) else None
    with versions.queueing():
        if draft.version <= (newest := versions.newest.get(draft.name, -1)):
            raise ValueError(
                f"this agent has published version {newest} of {draft.name!r}, so the next must be "
                f"above that and not {draft.version}; to go back, unpublish first"
            )
        earlier = versions.last_publish

        def work() -> None:
            if earlier is not None:
                # This only keeps the order. The earlier publish's caller gets its error.
                earlier.exception()
            try:
                wait_for_events(events)
                _publish(runtime, draft, local_shards, keep, dtype, copy)
            except BaseException:
                if versions.newest.get(draft.name) == draft.version:
                    versions.newest[draft.name] = newest
                raise
            finally:
                release_holds(local_shards if isinstance(local_shards, list) else ())

        async def in_background() -> None:
            if isinstance(local_shards, list):
                await runtime.event_loop.offload_uninterrupted(work)

        versions.newest[draft.name] = draft.version
        if not isinstance(local_shards, list):
            work()  # A generator may make collective calls, which belong on its caller's thread.
        versions.last_publish = run_as_transfer(
            runtime.engine,
            runtime.event_loop,
            in_background,
            "the publish",
            on_cancel=lambda: False,
            uses_memory=True,
        )
        return versions.last_publish


def offer(
    runtime: Runtime,
    draft: ServedVersion,
    catalogue: Catalogue,
    local_shards: list[tuple[str, LocalShard]],
) -> None:
    versions, buffers = runtime.extension(VersionStore), VersionBuffers(runtime.registry)
    with versions.changing(), versions.filling(buffers):
        buffers.add_in_place(local_shards, with_digests=False)
        published = list(itertools.chain.from_iterable(catalogue.values()))
        region = buffers.register(manifest.encode(Manifest(buffers.shards, published)))
        whole = sum(shard.size == shard.shape for shard in buffers.shards) == len(catalogue)
        versions.add(replace(draft, manifest=region.id, is_whole=whole), buffers)


def unpublish(runtime: Runtime, name: str, version: int | None, timeout: float) -> None:
    versions = runtime.extension(VersionStore)
    with versions.queueing():
        if versions.last_publish is not None:
            versions.last_publish.exception()
        with versions.changing():
            candidates = {
                *versions.listed(name),
                *versions.in_place(lambda it: it.served.name == name),
            }
            chosen = [it for it in candidates if version in (None, it.served.version)]
            versions.withdraw(chosen, timeout)
            left = [it.served.version for it in versions.listed(name) if it.served.rank is not None]
        versions.newest[name] = max(left, default=-1)
        if not left:
            del versions.newest[name]


def _publish(
    runtime: Runtime,
    draft: ServedVersion,
    local_shards: LocalShards,
    keep: int,
    dtype: Any,
    copy: bool,
) -> None:
    versions, buffers = runtime.extension(VersionStore), VersionBuffers(runtime.registry)
    with versions.changing(), versions.filling(buffers):
        if isinstance(local_shards, list):
            _end_stale(versions, draft.name, local_shards)
        else:
            local_shards = _end_stale_as_generated(versions, draft.name, local_shards)
        published = [it for it in versions.listed(draft.name) if it.served.rank is not None]
        # Evict before copying, so that there are never more than `keep` versions and so that their
        # memory can be reused.
        spare_slabs = versions.withdraw(published[: max(len(published) - keep + 1, 0)])
        if copy:
            buffers.add_copies(local_shards, dtype, spare_slabs)
        else:
            buffers.add_in_place(list(local_shards), with_digests=True)
        region = buffers.register(manifest.encode(Manifest(buffers.shards)))
        digest = manifest.digest_of_rank(buffers.shards)
        versions.add(replace(draft, manifest=region.id, digest=digest), buffers)


def _end_stale(
    versions: VersionStore, name: str, local_shards: list[tuple[str, LocalShard]]
) -> None:
    """Withdraw the versions that are served in place from these tensors.

    Tensors that are published under a new number have changed, so they no longer hold the old
    version.
    """
    stale = versions.in_place(
        lambda it: it.served.name == name and it.buffers.footprint.touches(local_shards)
    )
    versions.withdraw(stale, 0)


def _end_stale_as_generated(
    versions: VersionStore, name: str, generated: LocalShards
) -> Iterator[tuple[str, LocalShard]]:
    for pair in generated:
        _end_stale(versions, name, [pair])
        yield pair
        release_holds([pair])  # The generator may free this tensor when it makes the next.


def _pairs(state: Any) -> Iterator[tuple[str, Any]]:
    hint = "state must be a mapping of names to tensors, a module, or (name, tensor) pairs"
    if isinstance(state, str) or not isinstance(state, Iterable):
        raise TypeError(f"{hint}, not a {type(state).__name__}")

    def check(pair: Any) -> tuple[str, Any]:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"{hint}, but it holds a {type(pair).__name__}")
        return pair[0], pair[1]

    return map(check, state)


def _checked(local_shards: LocalShards, draft: ServedVersion) -> Iterator[tuple[str, LocalShard]]:
    keys = set()
    for key, local in local_shards:
        if key in keys:
            raise ValueError(f"the state has the key {key!r} twice")
        if draft.world_size == 1 and local.memory.shape != local.shape:
            raise ValueError(f"{key!r} is sharded, so every rank must give rank= and world_size=")
        keys.add(key)
        yield key, local
