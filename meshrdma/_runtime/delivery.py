"""The last duty of an agent that leaves: to finish what it was given, or to say what it lost."""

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
    engine: Engine, link_manager: LinkManager, timeout: float, is_called_off: Callable[[], bool]
) -> None:
    """Wait for the writes and letters under way, until nothing has moved for `timeout` seconds.

    It holds no lock, so a signal handler may interrupt it with any call.
    """
    delay, moved_at, known = _FIRST_POLL, time.monotonic(), -1
    while not is_called_off():
        pending, succeeded = engine.deliveries()
        now = time.monotonic()
        moved_at = now if succeeded != known else max(moved_at, link_manager.busy_at())
        if not pending or now - moved_at > timeout:
            return
        time.sleep(delay)
        delay, known = min(2 * delay, _LAST_POLL), succeeded


def report_losses(engine: Engine, alias: str) -> DeliveryError | None:
    """For an engine that has stopped. What its program has had a sign of is only logged."""
    lost, shares = {}, []
    for peer, count, reason, is_known in engine.losses():
        share = f"{count} to {f'peer {peer!r}' if peer else 'other peers'} ({reason})"
        if count and is_known:
            _log.warning("besides the failures that were seen, agent %r lost %s", alias, share)
        elif count:
            lost[peer] = count
            shares.append(share)
    if not lost:
        return None
    error = DeliveryError(
        f"agent {alias!r} could not deliver its writes, sends or notifications: {'; '.join(shares)}"
    )
    error.undelivered = lost
    return error
