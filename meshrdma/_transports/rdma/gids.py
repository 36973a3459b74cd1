"""Decides which of a port's addresses, its GIDs, are worth trying, and in what order.

Here a `Port` stands for one GID, so a NIC lists a port once for each.
"""

import ipaddress
import socket
from collections.abc import Iterator

import psutil
from msgspec import structs

from ctrlplane._schema.models import Port
from meshrdma._transports.rdma.rails import End, Nic, Rail

TYPES = ("IB", "RoCE v1", "RoCE v2")
_MOST_GIDS = 16  # for each port
_LINK_LOCAL_PREFIX = bytes.fromhex("fe80000000000000")
# An InfiniBand port gives its unused entries the subnet's prefix, and no GUID.
_UNUSED = (bytes(16), _LINK_LOCAL_PREFIX + bytes(8))

Gid = tuple[int, bytes, int, int]  # index, raw, type, ifindex
Interfaces = dict[bytes, list[str]]  # the names of the interfaces that have each raw GID


def own_interfaces() -> Interfaces:
    """Return the GIDs that the interfaces of this network namespace give rise to."""
    interfaces: Interfaces = {}
    for label, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if raw := _gid_of(entry.family, entry.address):
                interfaces.setdefault(raw, []).append(label.partition(":")[0])
    return interfaces


def _gid_of(family: int, address: str) -> bytes | None:
    if family == socket.AF_INET:
        return socket.inet_pton(socket.AF_INET6, f"::ffff:{address}")
    if family == socket.AF_INET6:
        return socket.inet_pton(socket.AF_INET6, address.partition("%")[0])
    if family == psutil.AF_LINK and address.count(":") == 5:
        # The default GID is the MAC address as an EUI-64. It exists even where IPv6 is off.
        mac = bytes.fromhex(address.replace(":", ""))
        return _LINK_LOCAL_PREFIX + bytes([mac[0] ^ 2, *mac[1:3], 0xFF, 0xFE, *mac[3:]])
    return None


def plausible(table: list[Gid], interfaces: Interfaces, override: int | None) -> list[Gid]:
    """Prefer RoCE v2; within it IPv4, then global IPv6, then link-local, which is not routed.

    A device that pods share lists the GIDs of the host and of every pod. Another namespace's may
    vanish at any time, so those count only on a port that has none of ours.
    """

    def rank(gid: Gid) -> tuple[object, ...]:
        index, raw, kind, _ = gid
        return *_kind(TYPES[kind], ipaddress.IPv6Address(raw)), index

    allowed = [gid for gid in table if gid[1] not in _UNUSED and override in (None, gid[0])]
    own = [gid for gid in allowed if gid[1] in interfaces]
    return sorted(own or allowed, key=rank)[:_MOST_GIDS]


def interface_of(gid: Gid, interfaces: Interfaces) -> str | None:
    """An ifindex is valid only in its own namespace, so it just chooses among the GID's owners."""
    names = interfaces.get(gid[1], [])
    if len(set(names)) > 1 and (indexed := dict(socket.if_nameindex()).get(gid[3])) in names:
        return indexed
    return names[0] if names else None


def facing(nics: list[Nic], peers: list[Nic]) -> list[Nic]:
    """Put first, for each port, the GID that is likeliest to reach one of the peer's."""
    theirs = [port for nic in peers for port in nic.ports]
    kinds, subnets = set(map(_kind_of, theirs)), set(map(_subnet, theirs))

    def rank(port: Port) -> tuple[object, ...]:
        kind = _kind_of(port)
        return port.port, kind not in kinds, kind, _subnet(port) not in subnets

    return [structs.replace(nic, ports=sorted(nic.ports, key=rank)) for nic in nics]


def alternatives(rail: Rail, diallers: list[Nic], acceptors: list[Nic]) -> list[Rail]:
    """Return the rail with each other pair of GIDs that might work, likeliest first."""
    ranked = [
        ((_subnet(one.port) != _subnet(other.port), _kind_of(one.port), i + j), (one, other))
        for i, one in enumerate(_with_each_gid(rail[0], diallers))
        for j, other in enumerate(_with_each_gid(rail[1], acceptors))
        if _kind_of(one.port) == _kind_of(other.port) and (one, other) != rail
    ]
    return [other for _, other in sorted(ranked, key=lambda entry: entry[0])]


def _with_each_gid(end: End, nics: list[Nic]) -> Iterator[End]:
    ports = (port for nic in nics if nic.name == end.name for port in nic.ports)
    return (structs.replace(end, port=port) for port in ports if port.port == end.port.port)


def _kind(gid_type: str | None, address: ipaddress.IPv6Address) -> tuple[bool, ...]:
    """Only GIDs of one kind can reach each other. Better kinds sort first."""
    is_link_local = (address.ipv4_mapped or address).is_link_local
    return gid_type == "IB", gid_type == "RoCE v1", is_link_local, not address.ipv4_mapped


def _kind_of(port: Port) -> tuple[bool, ...]:
    return _kind(port.gid_type, ipaddress.IPv6Address(port.gid or 0))


def _subnet(port: Port) -> bytes:
    """Guess the subnet, well enough to order probes: the /24 of IPv4, or else the /64."""
    address = ipaddress.IPv6Address(port.gid or 0)
    return address.ipv4_mapped.packed[:3] if address.ipv4_mapped else address.packed[:8]
