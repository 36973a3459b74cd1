"""Asks a peer to bring the control plane's list of its regions up to date.

Without a link, the question takes one handshake on a socket of its own. Listing a peer's regions
therefore never connects the two agents.
"""

import asyncio
import logging

from msgspec import structs

from ctrlplane._schema.models import AgentRecord, ConnectionSpec
from meshrdma._errors import MeshError
from meshrdma._links import dialling
from meshrdma._links.context import Context
from meshrdma._links.link import Link
from meshrdma._memory.listing import PUBLISH_DELAY
from meshrdma._wireup.auth import Handshake

_log = logging.getLogger("meshrdma")


async def ask(context: Context, record: AgentRecord, link: Link | None) -> None:
    """Return once the peer has published, or has had the time to do so unasked.

    A peer that stays silent for a whole lease is either unlisted by then, or holding its GIL.
    """
    try:
        async with asyncio.timeout(context.presence.lease):
            if link is None or link.peer.run_id != record.run or not await link.ask_to_publish():
                await _dial(context, record)
    except (MeshError, OSError) as error:
        _log.debug("peer %r could not be asked for its regions: %r", record.alias, error)
        await asyncio.sleep(2 * PUBLISH_DELAY)


async def answer(context: Context, handshake: Handshake) -> None:
    """Publish, and then end the handshake of a peer that has dialled only to ask for that."""
    try:
        await context.registry.listing.until_published()
        await dialling.welcome(context, handshake, dialling.make_request(context, ConnectionSpec()))
    except OSError as error:
        _log.debug("peer %r did not wait for this agent's regions: %r", handshake.alias, error)
    finally:
        handshake.channel.close()


async def _dial(context: Context, record: AgentRecord) -> None:
    request = dialling.make_request(context, ConnectionSpec())
    request = structs.replace(request, asks_to_publish=True)
    async with dialling.without_link(context, record, request):
        pass  # The peer finishes the handshake only once it has published.
