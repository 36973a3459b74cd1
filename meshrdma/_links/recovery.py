"""Closes a link whose NIC has failed, and replaces a link when a better path becomes available.

A trial is a separate handshake and set-up beside the running link, which it does not disturb. The
link is drained and replaced only if the trial finds a better transport, more rails or a higher MTU.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from msgspec import structs

from ctrlplane._schema.models import ConnectionSpec
from meshrdma._errors import MeshError
from meshrdma._links import dialling
from meshrdma._links.context import Context
from meshrdma._links.link import Link
from meshrdma._wireup.auth import Handshake
from meshrdma._wireup.contacts import Record
from meshrdma._wireup.negotiation import BuiltLink, Setup
from meshrdma._wireup.protocol import LinkRequest

_log = logging.getLogger("meshrdma")

_FIRST_TRIAL_DELAY = 0.5
_LONGEST_TRIAL_DELAY = 300.0
_TRIALS_PER_CHANGE = 6  # A port can be active well before its switch forwards packets.


async def supervise(
    context: Context, link: Link, is_dialler: bool, get_record: Callable[[], Record | None]
) -> None:
    """Run trials when our NICs change, and for as long as a probe that failed might succeed.

    No event announces the end of a fault in the middle of the network, so the dialler of a degraded
    link keeps trying. This runs until the link closes.
    """
    keeps_trying = is_dialler and link.choice.is_degraded
    delay, trials_left = _FIRST_TRIAL_DELAY, 0
    while True:
        with contextlib.suppress(TimeoutError):  # A timeout means that the next trial is due.
            async with asyncio.timeout(delay if keeps_trying or trials_left else None):
                await link.needs_review.wait()
        if link.core.failure is not None:
            return
        if link.needs_review.is_set():
            link.needs_review.clear()
            delay, trials_left = _FIRST_TRIAL_DELAY, _TRIALS_PER_CHANGE
            if not context.transports.still_has(link.choice):
                link.close("a NIC that it uses is down", "a NIC that it uses is down")
            continue
        delay, trials_left = min(2 * delay, _LONGEST_TRIAL_DELAY), max(trials_left - 1, 0)
        if (record := get_record()) is not None and await _dial_trial(context, link, record):
            link.renew("a better path is available")
            return


async def accept_trial(context: Context, handshake: Handshake, spec: ConnectionSpec) -> None:
    request = dialling.make_request(
        context, spec, current_transport=handshake.request.current_transport
    )
    try:
        await dialling.welcome(context, handshake, request)
        await _run_trial(context, handshake, request)
    except (MeshError, OSError) as error:
        _log.debug("a trial by %r failed: %s", handshake.alias, error)
    finally:
        handshake.channel.close()


async def _dial_trial(context: Context, link: Link, record: Record) -> bool:
    """Return whether a new link would be better than `link`."""
    request = dialling.make_request(context, link.spec, current_transport=link.choice.transport)
    request = structs.replace(request, needs_staging=link.peer.needs_staging)
    try:
        async with dialling.without_link(context, record, request) as handshake:
            transport, lanes = await _run_trial(context, handshake, request)
    except (MeshError, OSError) as error:
        _log.debug("a trial with %r failed: %s", record.alias, error)
        return False
    return transport != link.choice.transport or _merit(lanes) > _merit(link.choice.lanes)


def _merit(lanes: BuiltLink) -> tuple[int, int]:
    return len(lanes.rails), -lanes.mtu_lost


async def _run_trial(
    context: Context, handshake: Handshake, request: LinkRequest
) -> tuple[str, BuiltLink]:
    """Build lanes and close them again. Returns the transport and the closed lanes."""
    scratch_peer = context.engine.new_peer(handshake.alias)  # The lanes are never started.
    setup = Setup(handshake, request, scratch_peer, context.event_loop, context.listener)
    choice = await context.transports.negotiate(setup)
    choice.lanes.core.close("it was only a trial", "")
    return choice.transport, choice.lanes
