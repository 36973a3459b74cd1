"""Reads the spellings of an IP address, and finds the zone of a link-local one.

A zone, as in fe80::1%eth0, names an interface of the host that uses the address. It means nothing
on another host.
"""

import errno
import ipaddress
import socket
from pathlib import Path
from typing import NamedTuple

_OWN_IPV6 = Path("/proc/net/if_inet6")
_UNUSABLE = 0x48  # IFA_F_TENTATIVE and IFA_F_DADFAILED
_SHORT_LIVED = 0x21  # IFA_F_TEMPORARY and IFA_F_DEPRECATED


class OwnAddress(NamedTuple):
    address: str
    interface: str
    is_short_lived: bool


def canonical(host: str) -> str:
    """Return a name as it is, and an address in its shortest form. A v4-mapped one becomes IPv4."""
    if ":" not in (host := host.removeprefix("[").removesuffix("]") or host):
        return host
    try:
        address = ipaddress.IPv6Address(host)
    except ValueError:
        return host
    if address.is_link_local:
        return str(address)
    return str(address.ipv4_mapped or without_zone(str(address)))


def without_zone(host: str) -> str:
    return host.partition("%")[0]


def needs_zone(host: str) -> bool:
    try:
        return ":" in host and ipaddress.IPv6Address(host).is_link_local
    except ValueError:
        return False


def own_ipv6_addresses() -> list[OwnAddress]:
    """List the IPv6 addresses that a socket of this host can be bound to now."""
    rows = map(str.split, _OWN_IPV6.read_text().splitlines() if _OWN_IPV6.exists() else [])
    return [
        OwnAddress(str(ipaddress.IPv6Address(int(digits, 16))), name, bool(flags & _SHORT_LIVED))
        for digits, _, _, _, text, name in rows
        if not (flags := int(text, 16)) & _UNUSABLE
    ]


def zones() -> list[str]:
    """List the interfaces from which a link-local address can be reached."""
    return sorted({it.interface for it in own_ipv6_addresses() if needs_zone(it.address)})


def with_zone(host: str) -> str:
    """Give a link-local address a zone of this host, or raise OSError if that would be a guess."""
    if not needs_zone(host):
        return host
    address, _, zone = host.partition("%")
    names = {key: name for index, name in socket.if_nameindex() for key in (name, str(index))}
    # A URL may escape the percent sign, as %25.
    if name := names.get(zone) or names.get(zone.removeprefix("25")):
        return f"{address}%{name}"
    found = [it.interface for it in own_ipv6_addresses() if it.address == address] or zones()
    if len(found) != 1:
        choices = " or ".join(f"{address}%{name}" for name in found[:4])
        advice = f"needs a zone, as in {choices}" if found else "no interface here has IPv6"
        raise OSError(errno.EINVAL, f"{host} is link-local, and {advice}")
    return f"{address}%{found[0]}"
