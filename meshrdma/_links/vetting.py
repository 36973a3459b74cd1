"""Keeps a run that has lost its alias from passing for it.

A pair key proves that the dialler had its alias once. Only the control plane knows who has it now.
While the control plane says nothing, or lists nobody, the key is enough. Only the event loop thread
may use this module.
"""

import asyncio
import contextlib
from collections.abc import Callable, Mapping

from meshrdma._errors import PeerUnavailable
from meshrdma._links import wait_for_link
from meshrdma._links.context import Context
from meshrdma._links.reconciler import Reconciler
from meshrdma._wireup.auth import Handshake

# A dialler declares its connection, which brings its record here without a request. If its own
# watch does not show that yet, the declaration may be held back for longer than a request takes.
_WATCH_WAIT = 0.1
_EARLY_WATCH_WAIT = 0.002
_ANSWER_WAIT = 1.0
_ANSWER_WAIT_IN_OUTAGE = 0.1
_FOLLOW_DELAY = 0.5  # Most such links get a declared connection, or end, within this time.

_Doubt = tuple[str, int | None] | None  # an alias, and the id of its link


async def check_dialler(reconciler: Reconciler, handshake: Handshake) -> None:
    """Raise if the control plane lists another run under the dialler's alias."""

    def is_confirmed() -> bool:
        record = reconciler.record
        return reconciler.is_watched and record is not None and record.run == run

    context, observations, run = reconciler.context, reconciler.observations, handshake.run
    patience = _WATCH_WAIT if handshake.request.is_in_watch else _EARLY_WATCH_WAIT
    if is_confirmed() or await _until(reconciler, is_confirmed, patience):
        return
    refreshed = context.event_loop.spawn(wait_for_link.refresh(reconciler))
    refreshed.add_done_callback(lambda _: reconciler.wake_waiters())
    patience = _ANSWER_WAIT_IN_OUTAGE if context.presence.trouble else _ANSWER_WAIT
    try:
        await _until(reconciler, lambda: is_confirmed() or refreshed.done(), patience)
    finally:
        refreshed.cancel()
    if reconciler.observations > observations and reconciler.lists_other_run(run):
        raise PeerUnavailable(f"the control plane lists another run as {reconciler.alias!r}")


async def _until(reconciler: Reconciler, condition: Callable[[], bool], timeout: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            while not condition():
                await reconciler.changed.wait()
    return condition()


class Follower:
    """Has the watch cover each link and record that it does not vouch for, so a takeover ends them.

    These have outlived their declared connection, or were accepted while nobody could be asked.
    """

    def __init__(self, context: Context, reconcilers: Mapping[str, Reconciler]) -> None:
        self._context, self._reconcilers = context, reconcilers
        self._followed: set[_Doubt] = {None}  # what the watch was last opened for
        self._is_due = False

    def check(self, reconciler: Reconciler) -> None:
        if not self._is_due and _doubt(reconciler) not in self._followed:
            self._is_due = True
            self._context.event_loop.loop.call_later(_FOLLOW_DELAY, self._follow)

    def _follow(self) -> None:
        self._is_due = False
        doubts = {alias: _doubt(each) for alias, each in self._reconcilers.items()}
        if not self._followed.issuperset(doubts.values()):
            self._followed = {None, *doubts.values()}
            self._context.presence.follow([alias for alias, doubt in doubts.items() if doubt])


def _doubt(reconciler: Reconciler) -> _Doubt:
    link = reconciler.link
    if reconciler.contact is not None or not (link or reconciler.record):
        return None
    if reconciler.is_watched and not (link and reconciler.lists_other_run(link.peer.run_id)):
        return None
    return reconciler.alias, link.core.id if link else None
