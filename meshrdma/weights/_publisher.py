"""The versions that one agent publishes under one name."""

import contextlib
import itertools
import logging
import os
import threading
import time
from collections.abc import ItemsView, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

from msgspec import structs

import meshrdma
from meshrdma._api.agent import PeerAgent
from meshrdma._base.threads import keep_running, start_thread
from meshrdma._core import Transfer
from meshrdma._errors import ControlPlaneError, MeshError
from meshrdma.weights import _bands, _manifest, _modules, _safetensors, _state, _tree
from meshrdma.weights._background import Worker
from meshrdma.weights._directory import Directory, Part, Publisher
from meshrdma.weights._group import Group
from meshrdma.weights._packing import Packer
from meshrdma.weights._slabs import Slab
from meshrdma.weights._state import LocalShard
from meshrdma.weights._store import Store

REUSE_SECONDS = 0.25  # Readers get this long to let go of a slab. A frozen one never does.
_SEALING_SECONDS = 5.0
_RETRY_SECONDS = 0.2
_POLL_SECONDS = 10.0
_RESTARTS_KEPT = 64

_log = logging.getLogger("meshrdma")


@dataclass(eq=False)
class _Published:
    part: Part
    store: Store
    slabs: list[Slab]
    origins_in_place: set[int]
    group: Group | None


class Publications:
    """Any thread may call it. The versions are announced in the order of the calls."""

    def __init__(self, agent: PeerAgent, name: str, directory: Directory) -> None:
        self._agent, self._name, self._directory = agent, name, directory
        self._worker = Worker(agent)
        self._calling = threading.RLock()  # A caller holds it to publish or unpublish.
        self._is_calling = False
        self._announcing = threading.RLock()  # It guards the group, and orders the announcements.
        self._listed: list[_Published] = []
        self._ending_in_place: dict[Store, int] = {}  # Each has its version's number.
        self._last: Transfer | None = None
        self._order = 0
        self._number: int | None = None  # that of the last version
        self._restarts: tuple[tuple[int, int], ...] = ()
        self._group: Group | None = None
        self._watched: Group | None = None

    def find(self, prefix: str) -> Store | None:
        return next((it.store for it in self._listed if it.store.prefix == prefix), None)

    def publish(
        self,
        draft: Part,
        state: Any,
        metadata: dict[str, Any],
        keep: int,
        dtype: Any,
        copy: bool,
        bands: _bands.Bands,
    ) -> Transfer:
        with self._call():
            if self._listed and draft.number <= (newest := self._listed[-1].part.number):
                raise ValueError(
                    f"this agent has published version {newest} of {self._name!r}, so the next "
                    f"must be above that and not {draft.number}; to go back, unpublish first"
                )
            group = self._group_for(draft)
            pairs, tree = _pairs_of(state)
            is_all = isinstance(pairs, Sized) or not copy
            batches = _describe([pairs] if is_all else ([pair] for pair in pairs), draft)
            with contextlib.closing(batches):
                first: list[tuple[str, LocalShard]] = next(batches, [])
                if tree is None and not any(key[:1] != _manifest.BUFFER_PREFIX for key, _ in first):
                    raise ValueError("the state is empty")
                # Evicting comes first, so that there are never more than `keep` copies.
                spares = self._evict(self._listed[: max(len(self._listed) - keep + 1, 0)])
                packer = Packer(dtype, spares, copy=copy)
                for batch in itertools.chain([first], batches):
                    self._end_changed(batch)
                    packer.add(_bands.cut(batch, bands), is_all=is_all)
                # Tensors that are served in place are hashed and held before the call returns.
                packed = None if copy else self._serve(packer, tree, metadata)

            def finish(_: threading.Event) -> None:
                store = packed or self._serve(packer, tree, metadata)
                order = self._next_order(draft)
                if self._number is None or draft.number <= self._number:
                    earlier = [it for it in self._restarts if it[0] < draft.number]
                    self._restarts = (*earlier[-_RESTARTS_KEPT:], (draft.number, order))
                self._number = draft.number
                part = structs.replace(
                    draft,
                    digest=_manifest.digest_of(store.manifests),
                    prefix=store.prefix,
                    order=order,
                    restarts=self._restarts,
                    is_in_place=store.is_in_place,
                    attempt=group.attempt if group else 0,
                )
                entry = _Published(part, store, packer.slabs, packer.origins_in_place, group)
                self._listed = [*self._listed, entry]
                self._announce()
                if group is not None:
                    self._seal(group)

            self._last = self._worker.submit(finish, can_cancel=False)
            return self._last

    def unpublish(self, number: int | None, timeout: float) -> None:
        with self._call():
            is_rollback = number is None or all(it.part.number <= number for it in self._listed)
            self._withdraw([it for it in self._listed if number in (None, it.part.number)])
            if is_rollback and self._group is not None:
                self._begin_attempt(self._group)
            for store, its_number in self._ending_in_place.copy().items():
                if number in (None, its_number) and (ending := store.end(timeout)):
                    ending.wait()
                    self._ending_in_place.pop(store, None)

    @contextlib.contextmanager
    def _call(self) -> Iterator[None]:
        with self._calling:
            if self._is_calling:
                raise MeshError(
                    "this thread is in the middle of publishing, so a signal handler, finalizer or "
                    "generator on it cannot publish or unpublish that name"
                )
            try:
                self._is_calling = True
                if self._last is not None:
                    self._last.exception()  # Its own caller gets its error.
                yield
            finally:
                self._is_calling = False

    def _serve(self, packer: Packer, tree: Any, metadata: dict[str, Any]) -> Store:
        store, layout, hashes = packer.finish()
        store.manifests = [_manifest.Manifest(layout, hashes, tree, metadata)]
        store.serve(self._agent)
        return store

    def _evict(self, entries: list[_Published]) -> list[Slab]:
        """Withdraw the versions, and return their slabs. Those that readers retain stay busy."""
        slabs = [slab for entry in entries for slab in entry.slabs]
        if endings := self._withdraw(entries):
            meshrdma.wait(endings, REUSE_SECONDS if slabs else 0)
        entries.clear()
        return slabs

    def _end_changed(self, shards: list[tuple[str, LocalShard]]) -> None:
        """Tensors that are published again have changed, so they cannot serve an old version."""
        if in_place := [it for it in self._listed if it.origins_in_place]:
            origins = {local.memory.origin for _, local in shards}
            self._withdraw([it for it in in_place if it.origins_in_place & origins])

    def _withdraw(self, entries: list[_Published]) -> list[Transfer]:
        if not entries:
            return []
        self._listed = [it for it in self._listed if it not in entries]
        self._announce()
        endings = []
        for entry in entries:
            if (ending := entry.store.end()) is not None:
                endings.append(ending)
                if entry.store.is_in_place:
                    self._remember_until(ending, entry.store, entry.part.number)
        return endings

    def _remember_until(self, ending: Transfer, store: Store, number: int) -> None:
        """A later `unpublish` must still be able to get these tensors back from their readers."""

        def forget(_: Transfer) -> None:
            if ending.exception() is None:
                self._ending_in_place.pop(store, None)

        self._ending_in_place[store] = number
        ending.add_done_callback(forget)

    def _next_order(self, part: Part) -> int:
        """Return a number above that of everything that is listed, or else the time."""
        orders = [self._order]
        if part.rank == 0:
            try:
                publishers, _ = self._directory.publishers()
                orders += [it.order for each in publishers.values() for it in each.parts]
                if not self._listed:
                    orders += [offer.order for offer in self._directory.offers().values()]
            except ControlPlaneError as error:
                _log.warning("ordering a version of %r by the clock alone: %s", self._name, error)
        self._order = max(max(orders) + 1, time.time_ns() // 1000)
        return self._order

    def _announce(self) -> None:
        with self._announcing:
            parts = [
                structs.replace(it.part, group=it.group.id_for_parts) if it.group else it.part
                for it in self._listed
            ]
            member = self._group.member if self._group else None
            self._directory.set_publisher(Publisher(parts, member) if parts or member else None)

    def _group_for(self, part: Part) -> Group | None:
        member = self._group.member if self._group else None
        if member is None or (member.rank, member.world_size) != (part.rank, part.world_size):
            self._group = Group(part.rank, part.world_size) if part.world_size > 1 else None
        return self._group

    def _begin_attempt(self, group: Group) -> None:
        group.attempt += 1
        try:
            publishers, _ = self._directory.publishers()
        except ControlPlaneError as error:
            _log.warning("staying with the same ranks for %r: %s", self._name, error)
            return
        if group.is_broken(publishers):
            self._group = None
            self._announce()

    def _seal(self, group: Group) -> None:
        """If every rank is there, wait until readers can see that. Otherwise go on watching."""
        if not group.is_settled:
            deadline = time.monotonic() + min(_SEALING_SECONDS, self._agent.timeout)
            self._follow(group, deadline)
        if not group.is_settled and self._watched is not group:
            self._watched = group
            self._agent.retry_on_shortage(
                lambda: start_thread("mesh-ranks", keep_running, self._follow, group)
            )

    def _follow(self, group: Group, deadline: float | None = None) -> None:
        tag = None
        while self._group is group and (deadline is None or time.monotonic() < deadline):
            try:
                wait = _POLL_SECONDS if deadline is None else max(deadline - time.monotonic(), 0)
                publishers, tag = self._directory.publishers(tag, wait)
                with self._announcing:
                    before = group.member
                    is_imminent = group.advance(publishers)
                    if group.member != before:
                        self._announce()
            except ControlPlaneError as error:
                _log.debug("waiting for the other ranks of %r: %s", self._name, error)
                time.sleep(_RETRY_SECONDS)
                continue
            except MeshError:
                return  # The agent has shut down.
            if group.is_settled if deadline is None else not is_imminent:
                return


def _pairs_of(state: Any) -> tuple[Iterable[Any], Any]:
    """Return the state's `(flat key, tensor)` pairs, and its tree."""
    buffers = _modules.transient_buffers(state) if _modules.is_module(state) else {}
    if isinstance(state, str | os.PathLike):
        state = _safetensors.read(state)
    if isinstance(state := _modules.state_dict_of(state), Mapping):
        tensors, tree = _tree.flatten(state) if state else ({}, None)
        return {**tensors, **buffers}.items() if buffers else tensors.items(), tree
    if not isinstance(state, Iterable):
        raise TypeError(f"{_FORMS}, not a {type(state).__name__}")
    return state, None


_FORMS = "state must be a mapping, a module, (name, tensor) pairs or the path of safetensors"


def _describe(batches: Iterable[Iterable[Any]], part: Part) -> Any:
    """Yield each batch described. Its holds end before the next is made, which may free it."""
    keys = set()
    for batch in batches:
        shards: list[tuple[str, LocalShard]] = []
        may_repeat = not isinstance(batch, ItemsView)
        try:
            for pair in batch:
                if not isinstance(pair, tuple | list) or len(pair) != 2:
                    raise TypeError(f"{_FORMS}, but it holds a {type(pair).__name__}")
                if not isinstance(key := pair[0], str):
                    raise TypeError(f"the keys of a state must be str, not {type(key).__name__}")
                if key in keys:
                    raise ValueError(f"the state has the key {key!r} twice")
                if may_repeat:
                    keys.add(key)
                shards.append((key, local := _state.local_of(key, pair[1])))
                if part.world_size == 1 and local.memory.shape != local.shape:
                    raise ValueError(
                        f"{key!r} is sharded, so every rank must give rank= and world_size="
                    )
            yield shards
        finally:
            _state.release(local for _, local in shards)
