"""Tells a call that has timed out why it had no link, and which aliases are near an absent one.

Most waits for an absent peer end well, so the control plane is asked for its aliases only shortly
before a deadline. The error never waits for the answer. Only the event loop thread may call these.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from ctrlplane._schema.errors import ControlPlaneError
from ctrlplane._schema.spelling import did_you_mean
from meshrdma._futures.coroutines import EXPLANATION_LEAD
from meshrdma._links.context import Context
from meshrdma._links.reconciler import Reconciler

_log = logging.getLogger("meshrdma")

_FRESH_SECONDS = 10.0  # A program that polls with short timeouts asks no more often than this.


def explain(reconciler: Reconciler | None) -> str:
    """Return why there is no link, in a clause that begins with "; ", or "" if that is unknown."""
    if reconciler is None or reconciler.link:
        return ""
    if reconciler.record:
        return f"; {reconciler.error}" if reconciler.error else ""
    context = reconciler.context
    if not context.presence.has_control_plane:
        return nearest_aliases(reconciler)
    if context.presence.trouble:
        return ""
    scope, hint = context.settings.scope, nearest_aliases(reconciler)
    is_absent = hint or reconciler.refreshes_ended  # Otherwise its record may be on the way.
    return f"; no agent in scope {scope!r} has that alias{hint}" if is_absent else ""


def nearest_aliases(reconciler: Reconciler) -> str:
    """Return the suggestion that is known now, and fetch a new one if that is old."""
    context, alias, now = reconciler.context, reconciler.alias, time.monotonic()
    if not context.presence.has_control_plane:
        return did_you_mean(alias, reconciler.contact_aliases)
    suggestions = context.suggestions
    asked_at, suggestion = suggestions.get(alias, (None, ""))
    if asked_at is None or now - asked_at > _FRESH_SECONDS:
        for old in [it for it, (at, _) in suggestions.items() if now - at > 2 * _FRESH_SECONDS]:
            del suggestions[old]
        suggestions[alias] = now, suggestion
        context.event_loop.spawn(_fetch(context, alias))
    return suggestion


@contextlib.contextmanager
def calling_ahead(deadline: float | None, prepare: Callable[[], object]) -> Iterator[None]:
    """Call `prepare` shortly before the deadline, if the block has not ended by then."""
    with contextlib.ExitStack() as undo:
        if deadline is not None:
            timer = asyncio.get_running_loop().call_at(deadline - EXPLANATION_LEAD, prepare)
            undo.callback(timer.cancel)
        yield


async def _fetch(context: Context, alias: str) -> None:
    def suggest() -> str:
        others = dict.fromkeys(context.presence.client.list_agents())
        others.pop(context.identity.alias, None)
        hint = "" if alias in others else did_you_mean(alias, others, scan_all=True)
        if hint and context.presence.client.events(alias, limit=1):
            return "; one had it earlier, and `ctrlplane events` says how it went"
        return hint

    try:
        suggestion = await context.event_loop.offload(suggest)
    except ControlPlaneError as error:
        _log.debug("cannot list the aliases that are near %r: %s", alias, error)
    else:
        context.suggestions[alias] = time.monotonic(), suggestion
