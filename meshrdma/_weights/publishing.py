"""Publishing a version, offering one that was pulled, and withdrawing either."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from msgspec.structs import replace

from ctrlplane._models import Holding
from meshrdma._core import Transfer
from meshrdma._promises import promise
from meshrdma._runtime import Runtime
from meshrdma._shelf import Shelf
from meshrdma._streams import wait_for
from meshrdma._weights import manifest
from meshrdma._weights.local import Local, Locals, let_go_of, locals_of, mark_of
from meshrdma._weights.manifest import Catalogue, Manifest
from meshrdma._weights.packing import Parcel


def publish(
    runtime: Runtime, draft: Holding, state: Any, *, keep: int, dtype: Any, copy: bool
) -> Transfer:
    """`draft` lacks its manifest and digest."""
    shelf, is_mapping = runtime.shelf, isinstance(state, Mapping)
    locals: Locals = _checked(locals_of(state.items() if is_mapping else _pairs(state)), draft)
    if isinstance(state, Sized) or not copy:
        locals = list(locals)
    mark = mark_of(locals) if isinstance(locals, list) else None
    with shelf.queueing():
        if draft.version <= (newest := shelf.newest.get(draft.name, -1)):
            raise ValueError(
                f"this agent has published version {newest} of {draft.name!r}, so the next must be "
                f"above that and not {draft.version}; to go back, unpublish first"
            )
        earlier = shelf.last_publish

        def work() -> None:
            if earlier is not None:
                earlier.exception()  # for the order; its own caller gets its error
            try:
                wait_for(mark)
                _publish(runtime, draft, locals, keep, dtype, copy)
            except BaseException:
                if shelf.newest.get(draft.name) == draft.version:
                    shelf.newest[draft.name] = newest
                raise
            finally:
                let_go_of(locals if isinstance(locals, list) else ())

        async def in_background() -> None:
            if isinstance(locals, list):
                await runtime.reactor.offload_whole(work)

        shelf.newest[draft.name] = draft.version
        if not isinstance(locals, list):
            work()  # a generator may make collective calls, which belong on its caller's thread
        shelf.last_publish = promise(
            runtime.engine,
            runtime.reactor,
            in_background,
            "the publish",
            on_cancel=lambda: False,
            uses_memory=True,
        )
        return shelf.last_publish


def offer(
    runtime: Runtime, draft: Holding, catalogue: Catalogue, locals: list[tuple[str, Local]]
) -> None:
    parcel = Parcel(runtime.registry)
    with runtime.shelf.changing(), runtime.shelf.filling(parcel):
        parcel.add_in_place(locals, with_digests=False)
        published = list(itertools.chain.from_iterable(catalogue.values()))
        loan = parcel.lend(manifest.encode(Manifest(parcel.shards, published)))
        whole = sum(shard.size == shard.shape for shard in parcel.shards) == len(catalogue)
        runtime.shelf.add(replace(draft, manifest=loan.id, is_whole=whole), parcel)


def unpublish(runtime: Runtime, name: str, version: int | None, patience: float) -> None:
    shelf = runtime.shelf
    with shelf.queueing():
        if shelf.last_publish is not None:
            shelf.last_publish.exception()
        with shelf.changing():
            candidates = {*shelf.listed(name), *shelf.in_place(lambda it: it.holding.name == name)}
            chosen = [it for it in candidates if version in (None, it.holding.version)]
            shelf.withdraw(chosen, patience)
            versions = [
                it.holding.version for it in shelf.listed(name) if it.holding.rank is not None
            ]
        shelf.newest[name] = max(versions, default=-1)
        if not versions:
            del shelf.newest[name]


def _publish(
    runtime: Runtime, draft: Holding, locals: Locals, keep: int, dtype: Any, copy: bool
) -> None:
    shelf, parcel = runtime.shelf, Parcel(runtime.registry)
    with shelf.changing(), shelf.filling(parcel):
        if isinstance(locals, list):
            _end_stale(shelf, draft.name, locals)
        else:
            locals = _ending_stale(shelf, draft.name, locals)
        published = [it for it in shelf.listed(draft.name) if it.holding.rank is not None]
        # Before the copy, so that there are never more than `keep` and their memory can be reused.
        spare_slabs = shelf.withdraw(published[: max(len(published) - keep + 1, 0)])
        if copy:
            parcel.add_copies(locals, dtype, spare_slabs)
        else:
            parcel.add_in_place(list(locals), with_digests=True)
        loan = parcel.lend(manifest.encode(Manifest(parcel.shards)))
        digest = manifest.digest_of_rank(parcel.shards)
        shelf.add(replace(draft, manifest=loan.id, digest=digest), parcel)


def _end_stale(shelf: Shelf, name: str, locals: list[tuple[str, Local]]) -> None:
    """The same tensors under a new number have changed, so the old number is a lie."""
    stale = shelf.in_place(
        lambda it: it.holding.name == name and it.parcel.footprint.touches(locals)
    )
    shelf.withdraw(stale, 0)


def _ending_stale(shelf: Shelf, name: str, stream: Locals) -> Iterator[tuple[str, Local]]:
    for pair in stream:
        _end_stale(shelf, name, [pair])
        yield pair
        let_go_of([pair])  # before its producer, which may free it, makes the next


def _pairs(state: Any) -> Iterator[tuple[str, Any]]:
    hint = "state must be a mapping of names to tensors, a module, or (name, tensor) pairs"
    if isinstance(state, str) or not isinstance(state, Iterable):
        raise TypeError(f"{hint}, not a {type(state).__name__}")

    def check(pair: Any) -> tuple[str, Any]:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"{hint}, but it holds a {type(pair).__name__}")
        return pair[0], pair[1]

    return map(check, state)


def _checked(locals: Locals, draft: Holding) -> Iterator[tuple[str, Local]]:
    keys = set()
    for key, local in locals:
        if key in keys:
            raise ValueError(f"the state has the key {key!r} twice")
        if draft.world_size == 1 and local.memory.shape != local.shape:
            raise ValueError(f"{key!r} is sharded, so every rank must give rank= and world_size=")
        keys.add(key)
        yield key, local
