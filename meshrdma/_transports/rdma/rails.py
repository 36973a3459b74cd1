"""Pairs one agent's NICs with another's. Such a pair is a rail.

Both ends compute the same pairs, since they start from the same transport parameters.
"""

import ipaddress

from msgspec import Struct

from ctrlplane._schema.models import ConnectionSpec, Port


class Nic(Struct, frozen=True):
    """A usable NIC, as the transport parameters list it."""

    name: str
    ports: list[Port]


class End(Struct, frozen=True):
    """One end of a possible rail."""

    name: str
    port: Port


Rail = tuple[End, End]  # the dialler's end, then the acceptor's


def eligible(nics: list[Nic], own: ConnectionSpec, other: ConnectionSpec) -> list[End]:
    """Return one agent's NICs that both specs allow. Port 1, the default, means any active port."""
    names = {own.local_device, other.peer_device} - {None}
    named = [nic for nic in nics if nic.name in names]
    number = max(own.ib_port, other.ib_port)
    ends = []
    for nic in named or nics:
        if ports := [port for port in nic.ports if number in (1, port.port)]:
            ends.append(End(nic.name, ports[0]))
    return ends


def candidates(diallers: list[End], acceptors: list[End]) -> list[Rail]:
    """Return every pair that might work, likeliest first."""
    ranked = [
        ((_subnet(one) != _subnet(other), one.name != other.name, (j - i) % len(acceptors)), i, j)
        for i, one in enumerate(diallers)
        for j, other in enumerate(acceptors)
        if one.port.link_type == other.port.link_type and len(_subnet(one)) == len(_subnet(other))
    ]
    return [(diallers[i], acceptors[j]) for _, i, j in sorted(ranked)]


def next_round(untried: list[Rail], proven: list[Rail], most: int) -> list[Rail]:
    """Return the likeliest pairs that share no NIC with each other or with a proven rail."""
    rails = list(proven)
    for rail in untried:
        is_free = all(
            rail[0].name != one.name and rail[1].name != other.name for one, other in rails
        )
        if is_free and len(rails) < most:
            rails.append(rail)
    return rails[len(proven) :]


def _subnet(end: End) -> bytes:
    """Guess the subnet, well enough to order probes: the /24 of IPv4, or else the /64."""
    address = ipaddress.IPv6Address(end.port.gid or 0)
    return address.ipv4_mapped.packed[:3] if address.ipv4_mapped else address.packed[:8]
