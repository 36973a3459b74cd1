"""Finishes a leaving agent's outgoing transfers, and reports those that were lost."""

import logging
import time
from collections.abc import Callable

from meshrdma._core import Engine
from meshrdma._errors import DeliveryError
from meshrdma._links.manager import LinkManager

_log = logging.getLogger("meshrdma")

_FIRST_POLL = 0.0002
_LAST_POLL = 0.02


def flush(
    engine: Engine, link_manager: LinkManager, timeout: float, is_aborted: Callable[[], bool]
) -> None:
    """Wait for pending writes and active messages, until nothing has moved for `timeout` seconds.

    It holds no lock, so a signal handler may interrupt it with any call.
    """
    delay, moved_at, known = _FIRST_POLL, time.monotonic(), -1
    while not is_aborted():
        pending, succeeded = engine.deliveries()
        now = time.monotonic()
        moved_at = now if succeeded != known else max(moved_at, link_manager.busy_at())
        if not pending or now - moved_at > timeout:
            return
        time.sleep(delay)
        delay, known = min(2 * delay, _LAST_POLL), succeeded


def report_losses(engine: Engine, alias: str) -> DeliveryError | None:
    """Return an error for the failed deliveries that the program never saw.

    If the program has seen a failure with a peer, that peer's other losses are only logged. The
    engine must have stopped.
    """
    lost, summaries = {}, []
    for peer, count, reason, is_known in engine.losses():
        summary = f"{count} to {f'peer {peer!r}' if peer else 'other peers'} ({reason})"
        if count and is_known:
            _log.warning("besides the failures that were seen, agent %r lost %s", alias, summary)
        elif count:
            lost[peer] = count
            summaries.append(summary)
    if not lost:
        return None
    error = DeliveryError(
        f"agent {alias!r} could not deliver its writes, sends or notifications: "
        + "; ".join(summaries)
    )
    error.undelivered = lost
    return error
