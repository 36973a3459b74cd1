"""Tracks this agent's registered regions, from their publication to the release of their bytes.

A region has a name, or it is anonymous. Peers can read an anonymous region only if they are told
its id; large messages use those. A named region is listed in the control plane, unless it is
registered as unlisted.

A registration ends in three steps. First it is withdrawn, so that lookups no longer find it. Then
it is revoked, which means that every peer that has it is asked to stop using it. Finally it is
retired: the engine waits for the transfers that still use it, and its memory is released.
"""

import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Set
from typing import Any, NoReturn

from msgspec import Struct

from ctrlplane._schema.limits import MAX_REGIONS
from ctrlplane._schema.models import Access, Region
from ctrlplane._schema.spelling import did_you_mean
from meshrdma import _core
from meshrdma._base.event_loop import EventLoop, poll
from meshrdma._base.threads import check_may_wait
from meshrdma._control.presence import Presence
from meshrdma._cuda import devices
from meshrdma._errors import MeshError, PeerUnavailable, RegionNotFound, RegistrationError
from meshrdma._memory.listing import Listing
from meshrdma._memory.span import Span, span_of
from meshrdma._memory.test_pattern import PATTERN_KEY, pattern_of
from meshrdma._memory.tracking import Tracker

ACCESS_BITS: dict[str, int] = {"rw": _core.READ | _core.WRITE, "r": _core.READ, "none": 0}

_log = logging.getLogger("meshrdma")

_NAMES_SHOWN = 8
_NAMES_SEARCHED = 256

# A frozen peer might still touch these bytes after their agent is gone, so they are never freed.
_leaked_spans: list[Span] = []


class Registration(Struct, eq=False, gc=False):
    """One registered region. Its `description` is what peers and the control plane are told."""

    id: int
    handle: _core.LocalRegion
    description: Region
    span: Span
    is_listed: bool
    is_shared: bool = False  # A peer has asked for it, and so may have its rkey.


class Registry:
    """The table of an agent's registrations.

    Any thread may read and change it, without a lock: csrc/python/region_names.h moves a name in
    one step. Only ending a region that a peer or a transfer uses needs the event loop.

    `revoke(ids, are_named, expires)` must at once ask every peer to stop using those regions, and
    return an awaitable for the peers' answers.
    """

    def __init__(
        self,
        engine: _core.Engine,
        handles: dict[str, _core.LocalRegion],
        presence: Presence,
        event_loop: EventLoop,
        revoke: Callable[[list[int], bool, float | None], Awaitable[None]],
        timeout: float,
        may_pin: bool,
    ) -> None:
        self._engine = engine
        self._handles = handles  # These are the current names. Only the engine changes them.
        self._event_loop = event_loop
        self._revoke_at_peers = revoke
        self._timeout = 2 * timeout  # By then, the transfers of a silent peer have failed.
        self._by_id: dict[int, Registration] = {}  # every registration that holds memory
        self._ending: set[_core.LocalRegion] = set()  # those of them that are withdrawn
        self._moved: set[str] = set()  # names whose tensors were given other memory
        self._test_pattern: Registration | None = None
        self._closed = False
        self.listing = Listing(presence, event_loop, self._listed_as)
        self.tracker = Tracker(event_loop, self.end_moved, may_pin)

    def find(self, key: str | int) -> Registration | None:
        """Return the current registration that has this name or id."""
        if key != PATTERN_KEY and isinstance(key, str):
            while (handle := self._handles.get(key)) is not None:
                # It is missing only if another thread has replaced and released it just now.
                if (entry := self._by_id.get(handle._id)) is not None:
                    return entry
            return None
        entry = self._test_pattern if isinstance(key, str) else self._by_id.get(key)
        return None if entry is None or entry.handle._is_withdrawn else entry

    def share(self, key: str | int) -> Registration | None:
        """Find a registration for a peer, which may have it only if it is still current later.

        A thread that ends it reads `is_shared` after withdrawing it. So either that thread revokes
        the region, or the caller sees that it is withdrawn.
        """
        if (entry := self.find(key)) is not None:
            entry.is_shared = True
        return entry

    def names(self) -> list[str]:
        return list(self.descriptions())

    def entries(self) -> list[Registration]:
        """Return every registration that holds memory."""
        return list(self._by_id.copy().values())

    def totals(self) -> tuple[int, int]:
        """Return the number of named regions, and their total size in bytes."""
        return len(self._handles), self._engine.named_bytes()

    def descriptions(self) -> dict[str, Region]:
        return {name: it for name in self._handles.copy() if (it := self._listed_as(name))}

    def handle(self, name: str) -> _core.LocalRegion:
        if (handle := self._handles.get(name)) is None:
            raise self.not_found(name, "this agent")
        return handle

    def not_found(self, name: str, owner: str, suggests: bool = True) -> RegionNotFound:
        """Make the error for a name, in a time that does not grow with the number of regions.

        It names only listed regions, since it may go to a peer.
        """
        if name in self._moved:
            return RegionNotFound(f"{owner} has ended {name!r}: its tensor was given other memory")
        missing = f"{owner} has no region named {name!r}"
        if not suggests:
            return RegionNotFound(missing)
        if hint := did_you_mean(name, self._handles, is_shown=self._listed_as):
            return RegionNotFound(missing + hint)
        first = list(itertools.islice(self._handles, _NAMES_SEARCHED))
        shown = [repr(it) for it in first if self._listed_as(it)]
        if len(shown) > _NAMES_SHOWN or len(first) == _NAMES_SEARCHED:
            shown[_NAMES_SHOWN:] = ["..."]
        return RegionNotFound(f"{missing}; it has registered {', '.join(shown) or 'nothing'}")

    # The next three methods may block, so only a thread that may wait can call them.

    def register(
        self, spans: Mapping[str, Span], access: Access, listed: bool = True
    ) -> dict[str, _core.LocalRegion]:
        """Register all the spans or none, and end any registrations that had those names.

        The registry takes ownership of the spans.
        """
        handles: dict[str, _core.LocalRegion] = {}
        try:
            check_may_wait()
            for name, span in spans.items():
                handles[name] = self._add(name, span, access, listed).handle
            limit = MAX_REGIONS - len(self._moved - spans.keys()) if self._moved else MAX_REGIONS
            replaced = self._engine.name_regions(handles, self._ending, limit)
            if replaced is None:
                raise RegistrationError(f"an agent can register at most {MAX_REGIONS} regions")
            for name, handle in handles.items():
                self._note_named(handle, spans[name], listed or bool(replaced))
            if self._closed:
                self._refuse(handles.values())
            if replaced:
                self._end_now(self._entries_of(replaced))
        except BaseException as error:
            self._finish_or_undo(spans)
            self._end_later(spans.keys(), error)
            raise
        return handles

    def unregister(self, name: str, entry: Registration | None) -> None:
        """End `entry`, which had the name when the program asked, and wait for its release.

        This also waits for earlier registrations of the name that have yet to be released.
        """
        ending = self._ending_under({name}) if self._ending else []
        if entry is None and not ending and name not in self._moved:
            raise self.not_found(name, "this agent")
        try:
            if entry is not None:
                self._withdraw(entry)
                ending.append(entry)
            self._moved.discard(name)
            self._end_now(ending)
        except BaseException as error:
            self._end_later({name}, error)
            raise

    def deregister_anonymous(self, entry: Registration) -> None:
        """End an anonymous region, and wait until its memory has been released."""
        if not self._closed:
            self._withdraw(entry)
            self._end_now([entry])

    def register_anonymous(self, span: Span) -> Registration:
        """Register a span as an anonymous, read-only region. Any thread may call this."""
        entry = self._add("", span, "r", False)
        if self._closed:
            self._refuse([entry.handle])
        return entry

    # Only the event loop's thread may call the next five methods.

    def register_test_pattern(self, run: str) -> None:
        """Register the test pattern of the given run, unless that has been done."""
        if self._test_pattern is None:
            self._test_pattern = self.register_anonymous(span_of(pattern_of(run)))

    def hide_anonymous(self, entry: Registration) -> None:
        """Hide an anonymous region from lookups."""
        self._withdraw(entry)

    def end(
        self, entries: list[Registration], expires: float | None = None
    ) -> Coroutine[Any, Any, None]:
        """Revoke regions that lookups no longer find, and return a coroutine that retires them.

        The peers are told before this returns. `expires` is the time at which the peers stop
        reading the regions even if they are not told.
        """
        answers = self._start_revoking(entries, expires)

        async def finish() -> None:
            await answers
            for entry in entries:
                await self._retire(entry)

        return finish()

    def end_named(self, names: Set[str]) -> Coroutine[Any, Any, None]:
        """As `end`, for whichever of these names are registered or have yet to be released."""
        for entry in filter(None, map(self.find, names)):
            self._withdraw(entry)
        self._moved.difference_update(names)
        return self.end(self._ending_under(names))

    def end_moved(self, names: Iterable[str]) -> None:
        """If the tensor of any of these regions has moved, end every region whose tensor has."""
        if not any(it._has_moved for it in filter(None, map(self._handles.get, names))):
            return
        candidates = self._entries_of(it for it in self._handles.copy().values() if it._has_moved)
        # Another thread may have ended a registration, or given a tensor its old memory back.
        if not (moved := [entry for entry in candidates if self._withdraw(entry)]):
            return
        self._moved.update({entry.description.name for entry in moved} - self._handles.keys())
        self._event_loop.spawn(self.end(moved))
        _log.warning(
            "%d registrations have ended, %r among them, since their tensors were given other "
            "memory, as by `param.data = ...`, `module.to()`, `mmap` or vLLM's sleep mode; "
            "register them again",
            *(len(moved), moved[0].description.name),
        )

    def close(self, *, peers_are_quiesced: bool) -> None:
        """End every registration. All links must be closed, and the event loop stopped."""
        self._closed = True
        for entry in self.entries():
            self._withdraw(entry)
            if not (peers_are_quiesced and self._wait_to_release(entry)):
                _leaked_spans.append(entry.span)

    def _listed_as(self, name: str) -> Region | None:
        entry = self.find(name)
        return entry.description if entry is not None and entry.is_listed else None

    def _entries_of(self, handles: Iterable[_core.LocalRegion]) -> list[Registration]:
        """Return the registrations of those handles that still hold memory."""
        return [entry for it in handles if (entry := self._by_id.get(it._id)) is not None]

    def _ending_under(self, names: Set[str]) -> list[Registration]:
        return self._entries_of(it for it in self._ending.copy() if it.name in names)

    def _note_named(self, handle: _core.LocalRegion, span: Span, changes_listing: bool) -> None:
        self._moved.discard(handle.name)
        if changes_listing:
            self.listing.note(handle.name)
        if span.tensor is not None or self.tracker.may_pin or (span.gpu and handle._can_move):
            self.tracker.add(handle)

    # A signal handler can raise at any point of `register` or `unregister`. The next two methods
    # therefore go by the tables, and not by how far the call had come.

    def _finish_or_undo(self, spans: Mapping[str, Span]) -> None:
        """Keep the spans that have got their names, and release the others."""
        entries = {it.span: it for it in self.entries() if spans.get(it.handle.name) is it.span}
        for name, span in spans.items():
            if (entry := entries.get(span)) is None:
                span.release()
            elif self._handles.get(name) is entry.handle:
                self._note_named(entry.handle, span, True)
            elif not entry.handle._is_withdrawn:
                self._withdraw(entry)
                self._release_if_unused(entry)

    def _end_later(self, names: Set[str], error: BaseException) -> None:
        """End what is withdrawn under these names. For a stuck peer, the program asks again."""
        for name in names:
            self.listing.note(name)
        if (ending := self._ending_under(names)) and not isinstance(error, PeerUnavailable):
            self._event_loop.post(lambda: self._event_loop.spawn(self.end(ending)))

    def _add(self, name: str, span: Span, access: Access, is_listed: bool) -> Registration:
        if access == "rw" and not span.writable:
            raise RegistrationError(f'{name!r} is read-only memory; pass access="r"')
        description = _description_of(name, span, access)
        handle = self._engine.add_region(
            name,
            span.address,
            span.nbytes,
            ACCESS_BITS[access],
            span.writable,
            span.arena_offset,
            span.gpu,
            description,
            span.tensor,
        )
        entry = Registration(handle._id, handle, description, span, is_listed)
        self._by_id[entry.id] = entry
        return entry

    def _refuse(self, handles: Iterable[_core.LocalRegion]) -> NoReturn:
        """End registrations that `close` may have run too early to see."""
        for entry in self._entries_of(handles):
            self._withdraw(entry)
            self._release_if_unused(entry)
        raise MeshError("the agent has been shut down")

    def _withdraw(self, entry: Registration) -> bool:
        """Start to end a registration, and return whether it still had its name."""
        had_name = self._engine.withdraw(entry.handle, self._ending)
        if had_name and entry.is_listed:
            self.listing.note(entry.description.name)
        return had_name

    def _end_now(self, entries: list[Registration]) -> None:
        """Release regions that lookups do not find, after revoking those that are in use."""
        for entry in entries:
            if not self._release_if_unused(entry):
                self._revoke_and_release(entries)
                return

    def _release_if_unused(self, entry: Registration) -> bool:
        """No queue needs a purge, since a transfer checks and acquires a region under the GIL."""
        return not entry.is_shared and self._try_to_release(entry, 0)

    def _revoke_and_release(self, entries: list[Registration]) -> None:
        async def revoke() -> None:
            await self._start_revoking(entries)

        self._event_loop.call(revoke())
        for entry in entries:
            if not self._wait_to_release(entry):
                raise _still_in_use(entry)

    def _start_revoking(
        self, entries: list[Registration], expires: float | None = None
    ) -> Awaitable[None]:
        are_named = bool(entries and entries[0].description.name)
        return self._revoke_at_peers([entry.id for entry in entries], are_named, expires)

    async def _retire(self, entry: Registration) -> None:
        deadline = time.monotonic() + self._timeout

        def has_retired() -> bool:
            nonlocal deadline
            if self._engine.is_pinning(entry.handle):
                deadline = time.monotonic() + self._timeout
            if not (is_released := self._try_to_release(entry, 0)) and time.monotonic() > deadline:
                raise _still_in_use(entry)
            return is_released

        await poll(has_retired)

    def _wait_to_release(self, entry: Registration) -> bool:
        """The time that this agent spends on pinning does not count against a peer."""
        while True:
            was_pinning = self._engine.is_pinning(entry.handle)
            if self._try_to_release(entry, self._timeout):
                return True
            if not was_pinning and not self._engine.is_pinning(entry.handle):
                return False

    def _try_to_release(self, entry: Registration, timeout: float) -> bool:
        """Retire a region and release its memory, unless it is still in use after `timeout`."""
        if not self._engine.retire(entry.handle, timeout):
            return False
        self.tracker.discard(entry.handle)
        entry.span.release()
        # This is an operator and not a call, so no signal handler runs between the two lines.
        self._ending -= {entry.handle}
        self._by_id.pop(entry.id, None)
        return True


def _description_of(name: str, span: Span, access: Access) -> Region:
    memory = devices.name_of(span.gpu)
    if (elements := span.elements) is None:
        return Region(name, span.nbytes, access, memory)
    shape, strides = list(elements.shape), list(elements.strides)
    return Region(
        name, span.nbytes, access, memory, elements.dtype, shape, strides, elements.library
    )


def _still_in_use(entry: Registration) -> PeerUnavailable:
    return PeerUnavailable(
        f"a transfer with a slow peer still uses {entry.description.name!r}; its "
        "memory stays held, so do not free it, and unregister it again later"
    )
