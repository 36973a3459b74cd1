"""Hides the earlier runs of peers, which a restore of the control plane's store brings back.

Such a run looks like a restart of the peer, and that would break the link to its live run.
"""

from msgspec.structs import replace

from ctrlplane._schema.models import PeerView, WatchBatch


class LatestRuns:
    """Only the mesh-watcher thread may use it."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[str, int]] = {}  # the run and the serial of each alias

    def hide_earlier(self, batch: WatchBatch) -> WatchBatch:
        return replace(batch, views=[self._checked(view) for view in batch.views])

    def _checked(self, view: PeerView) -> PeerView:
        if view.record is None:
            self._latest.pop(view.alias, None)
            return view
        run, serial = self._latest.get(view.alias, ("", 0))
        if view.record.run != run and 0 < view.serial < serial:
            return replace(view, record=None)
        self._latest[view.alias] = view.record.run, view.serial
        return view
