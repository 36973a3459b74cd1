"""Tells `on_peer` callbacks which agents join the scope and which are lost."""

from collections.abc import Callable

from ctrlplane._schema.models import WatchBatch
from meshrdma._futures.callbacks import Callbacks

PeerCallback = Callable[[str, str], object]
RunOf = Callable[[str], str | None]


class PeerEvents:
    """The subscribers and what they have been told. Only the event loop thread may use it.

    `contact_run` gives the run of a peer that counts as present because of a link by contact.
    """

    def __init__(self, callbacks: Callbacks, linked_run: RunOf, contact_run: RunOf) -> None:
        self._callbacks = callbacks
        self._linked_run, self._contact_run = linked_run, contact_run
        self._subscribers: list[PeerCallback] = []
        self._listed: dict[str, str] = {}  # the run that the control plane has for each alias
        self._announced: dict[str, str] = {}  # the run that the subscribers know for each alias

    def subscribe(self, callback: PeerCallback) -> None:
        self._subscribers.append(callback)
        for alias in self._announced:
            self._callbacks.schedule(callback, alias, "joined")

    def observe(self, batch: WatchBatch) -> None:
        if batch.snapshot:
            self._listed.clear()
        for view in batch.views:
            if view.record is None:
                self._listed.pop(view.alias, None)
            else:
                self._listed[view.alias] = view.record.run
        for alias in [
            *(view.alias for view in batch.views),
            *(self._announced if batch.snapshot else ()),
        ]:
            self.check(alias)

    def check(self, alias: str) -> None:
        before, now = (
            self._announced.get(alias),
            self._contact_run(alias) or self._listed.get(alias),
        )
        # A peer with a live link is not lost just because the control plane has forgotten it.
        if before == now or (now is None and before == self._linked_run(alias)):
            return
        if self._announced.pop(alias, None):
            self._notify(alias, "lost")
        if now is not None:
            self._announced[alias] = now
            self._notify(alias, "joined")

    def _notify(self, alias: str, event: str) -> None:
        for callback in self._subscribers:
            self._callbacks.schedule(callback, alias, event)
