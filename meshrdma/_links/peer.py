"""Represents one run of another agent, and the handles on its regions."""

import weakref
from collections.abc import Callable

from meshrdma import _core
from meshrdma._errors import MeshError
from meshrdma._links.context import Context
from meshrdma._memory.registry import ACCESS_BITS
from meshrdma._wireup.protocol import RegionKey


class Peer:
    """One run of another agent, which outlives any one link. `core` is the C peer.

    Only the event loop thread may call its methods.
    """

    def __init__(self, context: Context, alias: str, run_id: str) -> None:
        self.alias = alias
        self.run_id = run_id
        self.core = context.engine.new_peer(alias)
        self.handles = weakref.WeakValueDictionary[int, _core.RemoteRegion]()
        self.busy_at = 0.0  # when either end last said that transfers were under way
        self.needs_staging = False  # Its links must carry memory that a NIC cannot reach.
        # This keeps alive the handles that the program drops.
        self._cached: dict[int, _core.RemoteRegion] = {}
        self._weak_references: list[weakref.ref[_core.RemoteRegion]] = []
        # These are the regions that we ask the peer to keep, or None if we have never asked.
        self.retentions: list[str] | None = None
        self._transfer_stats = context.transfer_stats
        self._all_names = context.remote_handles
        self._names = self._all_names[alias] = {}

    def adopt(self, link: _core.Link, key: RegionKey) -> _core.RemoteRegion:
        """Return the one handle on a region, and give it an rkey for `link` if it lacks one."""
        region = key.description
        if (handle := self.handles.get(key.region)) is None:
            handle = self.handles[key.region] = self.core.adopt(
                key.region,
                region.name,
                key.address,
                region.nbytes,
                ACCESS_BITS[region.access],
                region.memory != "host",
                region,
            )
        if not handle._is_current:
            link.unpack_rkey(handle, key.packed_rkey)
        self._names[region.name] = self._cached[key.region] = handle
        return handle

    def forget(self, region: int) -> None:
        handle = self.handles.pop(region, None)
        self._cached.pop(region, None)
        if handle is not None and self._names.get(handle.name) is handle:
            del self._names[handle.name]
        self.core.forget(region)

    def drop_cache(self, on_dropped: Callable[[object], None]) -> None:
        """Keep only the handles that the program holds.

        `on_dropped` is called as each of those is freed, on whichever thread frees it.
        """
        if self._cached:
            self._cached.clear()
            self._names.clear()
            self._weak_references = [
                weakref.ref(handle, on_dropped) for handle in self.handles.values()
            ]

    def end(self, error: MeshError) -> None:
        """Make its handles raise `error` from now on. Its link must be closed already."""
        self.core.end(error)
        self._transfer_stats.close(self.core)
        for table in (self._weak_references, self.handles, self._cached):
            table.clear()
        self._all_names.pop(self.alias, None)
