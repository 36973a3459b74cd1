"""Finds the address that an agent listens on and advertises, and the interface that has it."""

import errno
import fcntl
import ipaddress
import os
import socket
import struct
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from ctrlplane._schema import addresses
from ctrlplane._schema.models import Nic, Port
from meshrdma._errors import ControlPlaneError, MeshError

LOOPBACK = "127.0.0.1"
_ROUTES = Path("/proc/net/route")
_IPV6_ROUTES = Path("/proc/net/ipv6_route")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_MOST_ADDRESSES = 8
_SIOCGIFMTU = 0x8921
_MTU_REQUEST = struct.Struct("16si20x")  # struct ifreq: the name, and then the MTU


def listen(host: str, port: int, *, shares_port: bool = False) -> socket.socket:
    """Return a non-blocking socket that listens. On "::" it accepts IPv4 too."""
    try:
        found = socket.getaddrinfo(addresses.with_zone(host), port, type=socket.SOCK_STREAM)
        family, _, _, _, address = found[0]
        is_dual = host == "::" and socket.has_dualstack_ipv6()
        sock = socket.create_server(
            address,
            family=family,
            backlog=socket.SOMAXCONN,
            reuse_port=shares_port,
            dualstack_ipv6=is_dual,
        )
    except OSError as error:
        raise MeshError(
            f"cannot listen on {host} port {port}: {error}; pass another host= or port="
        ) from error
    sock.setblocking(False)
    return sock


def wildcard() -> str:
    """Return the address that stands for all of this host's."""
    has_ipv6 = any(it.address == "::1" for it in addresses.own_ipv6_addresses())
    return "::" if has_ipv6 else "0.0.0.0"


def bound_address(sock: socket.socket) -> str:
    """Return a socket's own address, with its zone if it has one."""
    address, _, *ipv6 = sock.getsockname()
    if ipv6 and ipv6[1]:
        return f"{address}%{socket.if_indextoname(ipv6[1])}"
    return addresses.canonical(address)


def boot_and_namespace() -> tuple[str, int]:
    """Return the ids of this kernel and of this thread's network namespace."""
    return _BOOT_ID.read_text().strip(), os.stat("/proc/thread-self/ns/net").st_ino


def loopback_id() -> str:
    """Return an id of this kernel and network namespace, or "" if /proc does not tell."""
    try:
        return "/".join(map(str, boot_and_namespace()))
    except (FileNotFoundError, PermissionError):
        return ""


def outward_address() -> str:
    return outward_addresses()[0]


def outward_addresses(*, ipv4_only: bool = False) -> list[str]:
    """Return the few addresses that other hosts most likely reach, best first, or else loopback.

    It prefers the interface of a default route, then one that has a carrier, and then IPv4. A
    link-local IPv6 address is the last resort.
    """
    routes = [line.split() for line in _ROUTES.read_text().splitlines()[1:]]
    # The columns are the interface, destination, gateway, flags, two counts, metric and mask.
    metrics = {it[0]: (4, int(it[6])) for it in reversed(routes) if it[1] == it[7] == "00000000"}
    for line in _IPV6_ROUTES.read_text().splitlines() if _IPV6_ROUTES.exists() else []:
        _, prefix_length, _, _, _, metric, *_, name = line.split()
        if prefix_length == "00" and name != "lo":
            metrics.setdefault(name, (6, int(metric, 16)))
    running = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    candidates = [
        addresses.OwnAddress(entry.address, name, is_short_lived=False)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and not ipaddress.ip_address(entry.address).is_link_local
    ]
    if not ipv4_only:
        candidates += addresses.own_ipv6_addresses()

    def rank(own: addresses.OwnAddress) -> tuple[object, ...]:
        address, name, is_short_lived = own
        return (
            name not in metrics,
            metrics.get(name),
            name not in running,
            ":" in address,
            is_short_lived,
        )

    ranked = sorted((it for it in candidates if not is_loopback(it.address)), key=rank)
    routable = [it.address for it in ranked if not addresses.needs_zone(it.address)]
    link_local = [f"{it.address}%{it.interface}" for it in ranked[:1]]
    return routable[:_MOST_ADDRESSES] or link_local or [LOOPBACK]


def address_towards(urls: str) -> str:
    """Return this host's address on the route to the first of `urls` that has a route.

    `urls` are separated by commas. No packet is sent to them.
    """
    failures = []
    for url in urls.split(","):
        try:
            return _address_towards(url)
        except ControlPlaneError as error:
            failures.append(error)
    raise failures[0]


def _address_towards(url: str) -> str:
    parts = urlsplit(url)
    try:
        host = addresses.with_zone(addresses.canonical(parts.hostname or ""))
        routes = socket.getaddrinfo(host, parts.port or 80, type=socket.SOCK_DGRAM)
    except OSError as error:
        raise ControlPlaneError(
            f"cannot resolve the control plane's host in {url}: {error}"
        ) from None
    failure = None
    for family, kind, _, _, address in routes:
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                return bound_address(probe)
        except OSError as error:
            failure = error
    raise ControlPlaneError(f"this host has no route to the control plane at {url}: {failure}")


def split_address(text: str) -> tuple[str, int | None]:
    """Split "host", "host:port", "v6" or "[v6]:port" into the host and the port."""
    if is_numeric(text):
        return addresses.canonical(text), None
    try:
        parts = urlsplit(f"//{text}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or parts.netloc != text:
        raise ValueError(f"{text!r} is not an address; write HOST or HOST:PORT")
    return addresses.canonical(host), port


def is_numeric(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_loopback(host: str) -> bool:
    """Decide without looking a name up."""
    host = addresses.canonical(host)
    return host == "localhost" or (is_numeric(host) and ipaddress.ip_address(host).is_loopback)


def is_wildcard(host: str) -> bool:
    return is_numeric(host) and ipaddress.ip_address(host).is_unspecified


def interface_with(address: str) -> str | None:
    if is_numeric(address) and ipaddress.ip_address(address).is_loopback:
        return "lo"
    address, _, zone = address.partition("%")
    names = [
        name
        for name, entries in psutil.net_if_addrs().items()
        if any(addresses.without_zone(entry.address) == address for entry in entries)
    ]
    return zone if zone in names else next(iter(names), None)


def describe_interface(name: str) -> Nic:
    """Describe the interface that tcp uses, in the same form as an RDMA NIC."""
    port = Port(
        port=1,
        link_type="Loopback" if name == "lo" else "Ethernet",
        state="ACTIVE",  # It must be, since the agent's address is on it.
        mtu=_mtu_of(name),
        netdev=name,
    )
    return Nic(name=name, kind="tcp", health="AVAILABLE", ports=[port])


def _mtu_of(name: str) -> int | None:
    """Ask about one interface. psutil would ask about each, and a Kubernetes node has hundreds."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
            reply = fcntl.ioctl(sock, _SIOCGIFMTU, _MTU_REQUEST.pack(name.encode(), 0))
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise
        return None
    return int(_MTU_REQUEST.unpack(reply)[1])
