"""Opens a TCP connection to an agent's port, by whichever of its host's addresses answers first."""

import asyncio
import socket
from typing import Any

from ctrlplane._schema import addresses
from ctrlplane._schema.models import Contact
from meshrdma._base import network
from meshrdma._base.event_loop import EventLoop
from meshrdma._errors import PeerUnavailable
from meshrdma._wireup.channel import SetupSocket
from meshrdma._wireup.protocol import PeerGone

_CONNECT_TIMEOUT = 3.0  # Dialling again is faster than the kernel's growing pauses between SYNs.
_HEAD_START = 0.05  # of each address over the next

_Target = tuple[int, Any]  # a family and a socket address


async def connect(event_loop: EventLoop, contact: Contact, interface: str) -> SetupSocket:
    """Connect, or raise PeerUnavailable. For a link-local address, `interface` is tried first."""
    host, port = contact.address, contact.port
    if is_numeric := network.is_numeric(host):
        targets = [it for each in _addresses_of(contact) for it in _targets(each, port, interface)]
    else:
        found = await event_loop.offload(
            lambda: socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        )
        targets = [(family, address) for family, _, _, _, address in found]

    failures: list[OSError] = []
    # One address is the usual case, and it needs no task.
    attempt = _try(targets[0], failures) if len(targets) == 1 else _race(targets, failures)
    if (channel := await attempt) is not None:
        return channel
    refusals = [isinstance(error, ConnectionRefusedError) for error in failures]
    if any(refusals) and (is_numeric or all(refusals)):  # Most numeric targets are only guesses.
        raise PeerGone(
            f"nothing listens at {host} port {port}, or a firewall rejects connections to it"
        )
    cause = failures[0] if failures else OSError("no interface here has IPv6")
    raise PeerUnavailable(
        f"{host} port {port} cannot be reached ({str(cause) or 'timed out'}); "
        "check the firewall, or give the peer an advertise= address"
    ) from cause


def _addresses_of(contact: Contact) -> list[str]:
    """Leave out those that this host has too, as many hosts have Docker's, if any others remain."""
    listed = [contact.address, *contact.other_addresses]
    if len(listed) == 1 or contact.loopback == network.loopback_id():
        return listed[:1]
    return [it for it in listed if network.interface_with(it) is None] or listed


def _targets(host: str, port: int, interface: str) -> list[_Target]:
    if not addresses.needs_zone(host):
        return [(socket.AF_INET6 if ":" in host else socket.AF_INET, (host, port))]
    zones = sorted(addresses.zones(), key=lambda zone: zone != interface)
    host = addresses.without_zone(host)
    return [(socket.AF_INET6, (host, port, 0, socket.if_nametoindex(zone))) for zone in zones]


async def _try(target: _Target, failures: list[OSError]) -> SetupSocket | None:
    try:
        return await SetupSocket.connect(*target, _CONNECT_TIMEOUT)
    except OSError as error:
        failures.append(error)
        return None


async def _race(targets: list[_Target], failures: list[OSError]) -> SetupSocket | None:
    """Return the first connection that is made, and close the others."""
    untried = targets[::-1]
    tasks: set[asyncio.Task[SetupSocket | None]] = set()
    try:
        while untried or tasks:
            if untried:
                tasks.add(asyncio.create_task(_try(untried.pop(), failures)))
            done, _ = await asyncio.wait(
                tasks, timeout=_HEAD_START if untried else None, return_when="FIRST_COMPLETED"
            )
            for task in done:
                tasks.remove(task)
                if (channel := task.result()) is not None:
                    return channel
        return None
    finally:
        for task in tasks:
            if not task.cancel() and not task.cancelled() and (spare := task.result()):
                spare.close()
