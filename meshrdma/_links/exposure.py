"""Takes an agent beyond loopback, once it needs a link with a member on another host.

An agent without a token that reaches its control plane on loopback is usually on one machine with
all its peers, so it starts on loopback. But the control plane may be at the far end of a tunnel.
From other hosts the agent then accepts only members, who have a key from the control plane.
"""

import logging

from msgspec import structs

from ctrlplane._schema import addresses
from ctrlplane._schema.models import AgentRecord
from meshrdma._base import network
from meshrdma._errors import MeshError
from meshrdma._links.context import Context
from meshrdma._wireup.contacts import Record

_log = logging.getLogger("meshrdma")


def is_elsewhere(context: Context, record: Record) -> bool:
    """Return whether the peer is a member, and is known not to share this agent's loopback."""
    if not isinstance(record, AgentRecord):
        return False
    ours, theirs = context.presence.record.contact.loopback, record.contact.loopback
    return bool(ours and theirs) and ours != theirs


def expose(context: Context) -> None:
    """Listen on every address, unless the program has chosen where to listen."""
    settings, own = context.settings, context.presence.record
    if settings.host or settings.advertise or not network.is_loopback(own.contact.address):
        return
    address, *others = map(addresses.without_zone, network.outward_addresses())
    if network.is_loopback(address):
        return
    try:
        context.listener.listen_everywhere()
    except MeshError as error:
        _log.warning("this agent stays on loopback, where other hosts cannot dial it: %s", error)
        return
    _log.info("a peer is on another host, so this agent now listens beyond loopback")
    context.presence.publish_record(
        host=structs.replace(own.host, address=address),
        contact=structs.replace(own.contact, address=address, other_addresses=others),
    )
