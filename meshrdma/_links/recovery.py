"""Brings a link back to its best after a NIC or a path has returned.

A trial is a set-up of its own beside the running link, which it does not disturb. Only if it does
better is the link drained and made anew.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from ctrlplane._schema.models import AgentRecord, ConnectionSpec
from meshrdma._errors import MeshError
from meshrdma._links import dialling
from meshrdma._links.context import Context
from meshrdma._links.link import Link
from meshrdma._wireup import auth
from meshrdma._wireup.auth import Handshake
from meshrdma._wireup.negotiation import Setup
from meshrdma._wireup.protocol import LinkRequest, Welcome

_log = logging.getLogger("meshrdma")

_FIRST_DELAY = 0.5
_LAST_DELAY = 300.0
_TRIALS_PER_CHANGE = 6  # a port can be active well before its switch forwards


async def watch_over(
    context: Context, link: Link, is_dialler: bool, record: Callable[[], AgentRecord | None]
) -> None:
    """Try for better when our NICs change, and for as long as a probe that failed might succeed.

    A fault in the middle of the network ends without any event, so the dialler keeps asking.
    """
    keeps_trying = is_dialler and link.choice.is_degraded
    delay, trials_left = _FIRST_DELAY, 0
    while True:
        with contextlib.suppress(TimeoutError):  # it is time for the next trial
            async with asyncio.timeout(delay if keeps_trying or trials_left else None):
                await link.nudged.wait()
        if link.core.failure is not None:
            return
        if link.nudged.is_set():
            link.nudged.clear()
            delay, trials_left = _FIRST_DELAY, _TRIALS_PER_CHANGE
            if not context.transports.still_has(link.choice):
                link.close("a NIC that it uses is down", "a NIC that it uses is down")
            continue
        delay, trials_left = min(2 * delay, _LAST_DELAY), max(trials_left - 1, 0)
        if (peer := record()) is not None and await _dial_trial(context, link, peer):
            link.renew("a better path is available")
            return


async def accept_trial(context: Context, handshake: Handshake, spec: ConnectionSpec) -> None:
    request = dialling.make_request(
        context, spec, current_transport=handshake.request.current_transport
    )
    handshake.channel.timeout = dialling.step_timeout(context)
    try:
        await handshake.channel.send(Welcome(request))
        await _run_trial(context, handshake, request)
    except (MeshError, OSError) as error:
        _log.debug("a trial by %r came to nothing: %s", handshake.alias, error)
    finally:
        handshake.channel.close()


async def _dial_trial(context: Context, link: Link, peer: AgentRecord) -> bool:
    request = dialling.make_request(context, link.spec, current_transport=link.choice.transport)
    try:
        with contextlib.closing(await dialling.connect(context, peer)) as channel:
            handshake = await auth.introduce(channel, context.identity, peer, request)
            transport, rails = await _run_trial(context, handshake, request)
    except (MeshError, OSError) as error:
        _log.debug("a trial with %r came to nothing: %s", peer.alias, error)
        return False
    return transport != link.choice.transport or rails > len(link.choice.lanes.rails)


async def _run_trial(
    context: Context, handshake: Handshake, request: LinkRequest
) -> tuple[str, int]:
    nobody = context.engine.new_peer(handshake.alias)  # the lanes are never started
    setup = Setup(handshake, request, nobody, context.event_loop, context.listener)
    choice = await context.transports.negotiate(setup)
    choice.lanes.core.close("it was only a trial", "")
    return choice.transport, len(choice.lanes.rails)
