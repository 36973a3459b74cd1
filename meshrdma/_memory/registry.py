"""Tracks this agent's registered regions, from their publication to the release of their bytes.

A region has a name, or it is anonymous. Peers can read an anonymous region only if they are told
its id; large messages use those. A named region is listed in the control plane, unless it is
registered as unlisted.

A registration ends in three steps. First it leaves the tables, so that lookups no longer find it.
Then it is revoked, which means that every peer is asked to stop using it. Finally it is retired:
the engine waits for the transfers that still use it, and its memory is released.
"""

import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from ctrlplane._schema.limits import MAX_REGIONS
from ctrlplane._schema.models import Access, Region
from meshrdma import _core
from meshrdma._base.event_loop import EventLoop, poll
from meshrdma._control.presence import Presence
from meshrdma._cuda import devices
from meshrdma._errors import MeshError, PeerUnavailable, RegionNotFound, RegistrationError
from meshrdma._memory.span import Span, span_of
from meshrdma._memory.test_pattern import PATTERN_KEY, pattern_of
from meshrdma._memory.tracking import Tracker

ACCESS_BITS: dict[str, int] = {"rw": _core.READ | _core.WRITE, "r": _core.READ, "none": 0}

_log = logging.getLogger("meshrdma")

# A frozen peer might still touch these bytes after their agent is gone, so they are never freed.
_leaked_spans: list[Span] = []


@dataclass(slots=True, eq=False)
class Registration:
    """One registered region. Its `description` is what peers and the control plane are told."""

    id: int
    handle: _core.LocalRegion
    description: Region
    span: Span


class Registry:
    """The table of an agent's registrations.

    Any thread may read it. It changes on the event loop's thread, so it needs no lock.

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
    ) -> None:
        self._engine = engine
        self._handles = handles  # The engine resolves names through this dictionary.
        self._presence = presence
        self._event_loop = event_loop
        self._revoke_at_peers = revoke
        self._timeout = 2 * timeout  # By then, the transfers of a silent peer have failed.
        self._by_name: dict[str, Registration] = {}
        self._by_id: dict[int, Registration] = {}
        self._ending: set[Registration] = set()
        self._moved: set[str] = set()  # names whose tensors were given other memory
        self._unlisted: set[str] = set()
        self._named_bytes = 0
        self._test_pattern: Registration | None = None
        self._closed = False
        self.tracker = Tracker(event_loop, self.end_moved)

    def find(self, key: str | int) -> Registration | None:
        if key == PATTERN_KEY and self._test_pattern is not None:
            key = self._test_pattern.id
        return self._by_name.get(key) if isinstance(key, str) else self._by_id.get(key)

    def names(self) -> list[str]:
        return [name for name in self._by_name.copy() if name not in self._unlisted]

    def entries(self) -> list[tuple[Registration, bool]]:
        """Return every registration that holds memory, and whether it is ending."""
        return [(entry, entry in self._ending) for entry in {*self._by_id.values(), *self._ending}]

    def totals(self) -> tuple[int, int]:
        """Return the number of named regions, and their total size in bytes."""
        return len(self._by_name), self._named_bytes

    def descriptions(self) -> dict[str, Region]:
        entries = self._by_name.copy().items()
        return {name: it.description for name, it in entries if name not in self._unlisted}

    def handle(self, name: str) -> _core.LocalRegion:
        if (handle := self._handles.get(name)) is None:
            raise self.not_found(name, "this agent", self.names())
        return handle

    def not_found(self, name: str, owner: str, known: list[str]) -> RegionNotFound:
        if name in self._moved:
            return RegionNotFound(f"{owner} has ended {name!r}: its tensor was given other memory")
        listing = ", ".join(map(repr, known[:8])) + (", ..." if len(known) > 8 else "")
        return RegionNotFound(
            f"{owner} has no region named {name!r}; it has registered {listing or 'nothing'}"
        )

    # The next three methods block, so only a thread that may wait can call them.

    def register(
        self, spans: Mapping[str, Span], access: Access, *, listed: bool = True
    ) -> dict[str, _core.LocalRegion]:
        """Register all the spans or none, and end any registrations that had those names.

        The registry takes ownership of the spans.
        """
        handles: dict[str, _core.LocalRegion] = {}

        async def swap() -> tuple[list[Registration], int]:
            self._check(spans, access)
            replaced = [self._withdraw(name) for name in spans if name in self._by_name]
            added = {name: self._add(name, span, access) for name, span in spans.items()}
            handles.update((name, entry.handle) for name, entry in added.items())
            if listed:
                self._unlisted -= added.keys()
                version = self._publish({name: it.description for name, it in added.items()})
            else:
                version = self._publish({it.description.name: None for it in replaced})
                self._unlisted |= added.keys()
            await self._start_revoking(replaced)
            return replaced, version

        try:
            replaced, version = self._event_loop.call(swap())
        except MeshError:
            for span in [] if handles else spans.values():
                span.release()
            raise
        self._retire(replaced)
        self._presence.await_published(version, len(handles))
        return handles

    def unregister(self, name: str, only: Registration | None = None) -> None:
        """End the registration with that name.

        If `only` is given, a later registration that has since taken the name is left alone.
        """

        async def remove() -> tuple[list[Registration], int]:
            if only is not None and self._by_name.get(name, only) is not only:
                await self._start_revoking(ending := [only] if only in self._ending else [])
                return ending, 0
            if name in self._by_name:
                self._remove_name(name)
            # This includes those that an earlier call could not end, or another thread is ending.
            ending = [entry for entry in self._ending.copy() if entry.description.name == name]
            if not ending and name not in self._moved:
                raise self.not_found(name, "this agent", self.names())
            self._moved.discard(name)
            version = self._publish({name: None})
            await self._start_revoking(ending)
            return ending, version

        ending, version = self._event_loop.call(remove())
        self._retire(ending)
        self._presence.await_published(version, 1)

    def deregister_anonymous(self, *entries: Registration) -> None:
        """End anonymous regions, and wait until their memory has been released."""

        async def revoke() -> list[Registration]:
            await self._start_revoking(ending := self.hide_anonymous(entries))
            return ending

        if not self._closed:
            self._retire(self._event_loop.call(revoke()))

    def register_anonymous(self, span: Span) -> Registration:
        """Register a span as an anonymous, read-only region. Any thread may call this."""
        entry = self._add("", span, "r")
        if self._closed:  # `close` may have run too early to see this entry.
            self._by_id.pop(entry.id, None)
            self._engine.retire(entry.handle, 0)
            raise MeshError("the agent has been shut down")
        return entry

    # Only the event loop's thread may call the next five methods.

    def register_test_pattern(self, run: str) -> None:
        """Register the test pattern of the given run, unless that has been done."""
        if self._test_pattern is None:
            self._test_pattern = self.register_anonymous(span_of(pattern_of(run)))

    def hide_anonymous(self, entries: Sequence[Registration]) -> list[Registration]:
        """Hide anonymous regions from lookups, and return those that have yet to end."""
        self._ending.update([entry for entry in entries if self._by_id.pop(entry.id, None)])
        return [entry for entry in entries if entry in self._ending]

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
            deadline = time.monotonic() + self._timeout
            for entry in entries:
                await poll(lambda it=entry: self._has_retired(it, deadline))  # type: ignore[misc]

        return finish()

    def end_named(self, names: Set[str]) -> Coroutine[Any, Any, None]:
        """As `end`, for whichever of these names are registered or have yet to be released."""
        for name in (present := names & self._by_name.keys()):
            self._remove_name(name)
        self._publish(dict.fromkeys(present | (names & self._moved)))
        self._moved -= names
        return self.end([it for it in self._ending if it.description.name in names])

    def end_moved(self, names: Iterable[str]) -> None:
        """If the tensor of any of these regions has moved, end every region whose tensor has."""
        if not any(self._handles[name]._has_moved for name in names if name in self._handles):
            return
        moved = [name for name, handle in self._handles.items() if handle._has_moved]
        if not moved:  # Another thread has given the tensor its old memory back.
            return
        ending = self.end([self._remove_name(name) for name in moved])
        self._moved.update(moved)
        self._publish(dict.fromkeys(moved))
        self._event_loop.spawn(ending)
        _log.warning(
            "%d registrations have ended, %r among them, since their tensors were given other "
            "memory, as by `param.data = ...` or `module.to()`; register them again",
            *(len(moved), moved[0]),
        )

    def close(self, *, peers_are_quiesced: bool) -> None:
        """End every registration. All links must be closed, and the event loop stopped."""
        self._closed, self._named_bytes = True, 0
        self._ending.update(self._by_id.copy().values())
        for table in (self._by_name, self._by_id, self._handles):
            table.clear()
        for entry in self._ending.copy():
            if peers_are_quiesced and self._engine.retire(entry.handle, self._timeout):
                self._release(entry)
            else:
                _leaked_spans.append(entry.span)

    def _publish(self, changes: Mapping[str, Region | None]) -> int:
        """Tell the control plane of the listed regions among these. 0 means that there are none."""
        listed = {name: it for name, it in changes.items() if name not in self._unlisted}
        self._unlisted -= changes.keys()
        return self._presence.publish_regions(listed) if listed else 0

    def _check(self, spans: Mapping[str, Span], access: Access) -> None:
        new = sum(name not in self._by_name and name not in self._moved for name in spans)
        if len(self._by_name) + len(self._moved) + new > MAX_REGIONS:
            raise RegistrationError(f"an agent can register at most {MAX_REGIONS} regions")
        for name, span in spans.items():
            if access == "rw" and not span.writable:
                raise RegistrationError(f'{name!r} is read-only memory; pass access="r"')

    def _add(self, name: str, span: Span, access: Access) -> Registration:
        description = _description_of(name, span, access)
        handle, region_id = self._engine.add_region(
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
        entry = Registration(region_id, handle, description, span)
        self._by_id[region_id] = entry
        if name:
            self._by_name[name], self._handles[name] = entry, handle
            self._named_bytes += span.nbytes
            self._moved.discard(name)
            if span.tensor is not None:
                self.tracker.add(handle, span.tensor)
        return entry

    def _withdraw(self, name: str) -> Registration:
        """Start to end a named region.

        The name stays in the tables for the caller to replace or delete, so that a name that is
        registered again is never missing in between.
        """
        entry = self._by_name[name]
        del self._by_id[entry.id]
        self._named_bytes -= entry.description.nbytes
        self._ending.add(entry)
        self.tracker.discard(entry.handle)
        return entry

    def _remove_name(self, name: str) -> Registration:
        entry = self._withdraw(name)
        del self._by_name[name], self._handles[name]
        return entry

    def _start_revoking(
        self, entries: list[Registration], expires: float | None = None
    ) -> Awaitable[None]:
        if not entries:
            (nothing := self._event_loop.loop.create_future()).set_result(None)
            return nothing
        for entry in entries:
            self._engine.withdraw(entry.handle)
        return self._revoke_at_peers(
            [entry.id for entry in entries], bool(entries[0].description.name), expires
        )

    def _retire(self, entries: list[Registration]) -> None:
        for entry in entries:
            if not self._engine.retire(entry.handle, self._timeout):
                raise _still_in_use(entry)
            self._release(entry)

    def _has_retired(self, entry: Registration, deadline: float) -> bool:
        if self._engine.retire(entry.handle, 0):
            self._release(entry)
        elif time.monotonic() > deadline:
            raise _still_in_use(entry)
        return entry not in self._ending

    def _release(self, entry: Registration) -> None:
        self._ending.discard(entry)
        entry.span.release()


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
