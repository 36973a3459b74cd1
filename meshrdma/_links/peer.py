"""One run of a peer, and the handles on its regions. They outlive any one link."""

import weakref
from collections.abc import Callable

from meshrdma import _core
from meshrdma._errors import MeshError
from meshrdma._links.context import Context
from meshrdma._memory.registry import ACCESS_BITS
from meshrdma._wireup.protocol import Grant


class Peer:
    """For the event loop's thread."""

    def __init__(self, context: Context, alias: str, run_id: str) -> None:
        self.alias = alias
        self.run_id = run_id
        self.core = context.engine.new_peer(alias)
        self.handles = weakref.WeakValueDictionary[int, _core.RemoteRegion]()
        self.busy_at = 0.0  # when either end last said that transfers were under way
        self._cached: dict[int, _core.RemoteRegion] = {}  # keeps handles that the program drops
        self._watches: list[weakref.ref[_core.RemoteRegion]] = []
        self.retentions: list[int] | None = (
            None  # regions that we ask it to keep; None if we never have
        )
        self._transfer_stats = context.transfer_stats
        self._all_names = context.remote_handles
        self._names = self._all_names[alias] = {}

    def adopt(self, link: _core.Link, grant: Grant) -> _core.RemoteRegion:
        region = grant.description
        if (handle := self.handles.get(grant.region)) is None:
            handle = self.handles[grant.region] = self.core.adopt(
                grant.region,
                region.name,
                grant.address,
                region.nbytes,
                ACCESS_BITS[region.access],
                region.memory != "host",
                region,
            )
        if not handle._is_current:
            link.unpack_rkey(handle, grant.access)
        self._names[region.name] = self._cached[grant.region] = handle
        return handle

    def forget(self, region: int) -> None:
        handle = self.handles.pop(region, None)
        self._cached.pop(region, None)
        if handle is not None and self._names.get(handle.name) is handle:
            del self._names[handle.name]
        self.core.forget(region)

    def drop_cache(self, on_dropped: Callable[[object], None]) -> None:
        """Keep only the program's handles. Any thread calls `on_dropped` as each of those goes."""
        if self._cached:
            self._cached.clear()
            self._names.clear()
            self._watches = [weakref.ref(handle, on_dropped) for handle in self.handles.values()]

    def end(self, error: MeshError) -> None:
        """Its handles raise `error` from now on. Its link must be closed."""
        self.core.end(error)
        self._transfer_stats.close(self.core)
        for table in (self._watches, self.handles, self._cached):
            table.clear()
        self._all_names.pop(self.alias, None)
