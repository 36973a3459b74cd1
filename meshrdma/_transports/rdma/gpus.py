"""Follows which GPUs this process uses, and tells links which NICs are nearest to them."""

from collections.abc import Callable

from meshrdma._base import settings
from meshrdma._core import Link
from meshrdma._cuda import devices as cuda_devices
from meshrdma._transports.base import TransportContext
from meshrdma._transports.rdma import affinity, devices


class Gpus:
    """One agent's view of the GPUs. It is used on the event loop's thread."""

    def __init__(
        self, context: TransportContext, nics: list[str], usable: Callable[[], list[str]]
    ) -> None:
        self._context, self._nics, self._usable = context, tuple(nics), usable
        self._uses_gpudirect = settings.uses_gpudirect()
        self._reviewed: list[list[str]] = []
        if len(nics) > 1:
            cuda_devices.first_use_watchers.add(self._on_first_use)

    def nearest_nics(self) -> list[list[str]]:
        """Return the groups of NICs that are nearest to the GPUs in use."""
        gpus = cuda_devices.used_bus_ids() if self._uses_gpudirect else []
        return affinity.nearest_nics(self._layout(), gpus, self._usable()) if gpus else []

    def describe_to(
        self, link: Link, rails: list[tuple[str, str]], peers_nearest: list[list[str]]
    ) -> None:
        """Tell a new link how near its rails are to the GPUs of both ends."""
        here, there = zip(*rails, strict=True)
        closeness = affinity.closeness_by_rail(self._layout(), here)
        near_peer = affinity.rails_near(peers_nearest, there)
        devices.load_verbs().describe_gpus(link, self._uses_gpudirect, near_peer, closeness)

    def close(self) -> None:
        cuda_devices.first_use_watchers.discard(self._on_first_use)

    def _layout(self) -> affinity.Layout:
        return affinity.read_layout(affinity.SYSFS, self._nics)

    def _on_first_use(self) -> None:
        """Any thread may call this."""
        self._context.event_loop.post(self._review)

    def _review(self) -> None:
        """Have the links try for a rail from the NICs of a GPU that is new."""
        if (nearest := self.nearest_nics()) != self._reviewed:
            self._reviewed = nearest
            self._context.on_nics_changed()
