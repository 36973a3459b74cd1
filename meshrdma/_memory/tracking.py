"""Notices when a registered tensor is given other memory.

A torch tensor gets another address from `param.data = ...`. GPU memory can also be remapped under
its address, as by vLLM's sleep mode, and a NIC keeps the old memory until the registration ends.
The same goes for pinned host pages that `mmap` or `mremap` has replaced.

Such a change cannot be intercepted. The engine checks a region each time that this agent uses it,
and a link checks it when a peer looks it up. But a peer that already has a handle reads without
asking, so all regions are also checked before this agent sends an active message, and on a timer.
Those two checks are spaced so that each costs a fixed share of the time.
"""

import time
from collections.abc import Callable

from meshrdma._base.event_loop import EventLoop
from meshrdma._core import LocalRegion, audit_page_locks

_SHORTEST_PERIOD = 0.1
_TIMER_SHARE = 0.002
_AM_SHARE = 0.05
# Up to this many seconds of checks may run in a burst, so that occasional active messages are all
# preceded by one.
_AM_BURST = 0.01


class Tracker:
    """Checks the tensors that can move, and calls `on_moved` with the names of those that moved.

    Any thread may use it. `on_moved` runs on the event loop's thread. If `may_pin`, the agent
    has a NIC, so any region may come to have pinned pages.
    """

    def __init__(
        self, event_loop: EventLoop, on_moved: Callable[[list[str]], None], may_pin: bool
    ) -> None:
        self.may_pin = may_pin
        self._event_loop, self._on_moved = event_loop, on_moved
        self._tensors: set[LocalRegion] = set()
        self._is_ticking = False
        self._budget_restored_at = self._cost = 0.0

    def add(self, handle: LocalRegion) -> None:
        self._tensors.add(handle)
        self._budget_restored_at = self._cost = 0.0
        if not self._is_ticking:
            self._event_loop.post(self._start_ticking)

    def discard(self, handle: LocalRegion) -> None:
        self._tensors.discard(handle)

    def check(self) -> None:
        """Check every tensor now, unless the checks have used up their share of the time.

        Any thread may call this. If it ends a registration, peers learn of that before they receive
        any active message that is sent afterwards.
        """
        if not self._tensors or self._budget_restored_at - time.monotonic() > _AM_BURST / _AM_SHARE:
            return
        began = time.thread_time()
        moved = [handle.name for handle in self._tensors.copy() if handle._has_moved]
        self._cost = time.thread_time() - began
        self._budget_restored_at = (
            max(self._budget_restored_at, time.monotonic()) + self._cost / _AM_SHARE
        )
        if moved:
            self._event_loop.run_soon(lambda: self._on_moved(moved))

    def _start_ticking(self) -> None:
        if not self._is_ticking:
            self._is_ticking = True
            period = max(self._cost / _TIMER_SHARE, _SHORTEST_PERIOD)
            self._event_loop.loop.call_later(period, self._tick)

    def _tick(self) -> None:
        try:
            for handle in self._tensors.copy():
                if not (self.may_pin or handle._can_move) or handle._is_withdrawn:
                    self.discard(handle)
            if self.may_pin:
                audit_page_locks()
            self.check()
        finally:  # A check that runs out of memory must not be the last.
            # An `add` that saw the flag set has already made the table non-empty.
            self._is_ticking = False
            if self._tensors:
                self._start_ticking()
