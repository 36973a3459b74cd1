"""Finds the address that an agent listens on and advertises, and the interface that has it."""

import errno
import fcntl
import ipaddress
import socket
import struct
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from ctrlplane._schema.models import Nic, Port
from meshrdma._errors import ControlPlaneError

LOOPBACK = "127.0.0.1"
_ROUTES = Path("/proc/net/route")
_SIOCGIFMTU = 0x8921
_MTU_REQUEST = struct.Struct("16si20x")  # struct ifreq: the name, and then the MTU


def outward_address() -> str:
    """Return the address that other hosts most likely reach, or loopback if there is none.

    It prefers the interface of the default route, then one that has a carrier, and then IPv4.
    """
    routes = [line.split() for line in _ROUTES.read_text().splitlines()[1:]]
    # The columns are the interface, destination, gateway, flags, two counts, metric and mask.
    metrics = {it[0]: int(it[6]) for it in reversed(routes) if it[1] == it[7] == "00000000"}
    running = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    candidates = [
        ((name not in metrics, metrics.get(name), name not in running, address.version), address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
        and not (address := ipaddress.ip_address(entry.address)).is_loopback
        and not address.is_link_local
    ]
    return str(min(candidates, key=lambda it: it[0])[1]) if candidates else LOOPBACK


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
        routes = socket.getaddrinfo(parts.hostname, parts.port or 80, type=socket.SOCK_DGRAM)
    except OSError as error:
        raise ControlPlaneError(
            f"cannot resolve the control plane's host in {url}: {error}"
        ) from None
    failure = None
    for family, kind, _, _, address in routes:
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                return str(probe.getsockname()[0])
        except OSError as error:
            failure = error
    raise ControlPlaneError(f"this host has no route to the control plane at {url}: {failure}")


def split_address(text: str) -> tuple[str, int | None]:
    """Split "host", "host:port", "v6" or "[v6]:port" into the host and the port."""
    if is_numeric(text):
        return text, None
    try:
        parts = urlsplit(f"//{text}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or parts.netloc != text:
        raise ValueError(f"{text!r} is not an address; write HOST or HOST:PORT")
    return host, port


def is_numeric(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_loopback(host: str) -> bool:
    """Decide without looking a name up."""
    return host == "localhost" or (is_numeric(host) and ipaddress.ip_address(host).is_loopback)


def is_wildcard(host: str) -> bool:
    return is_numeric(host) and ipaddress.ip_address(host).is_unspecified


def interface_with(address: str) -> str | None:
    if is_numeric(address) and ipaddress.ip_address(address).is_loopback:
        return "lo"
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    return None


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
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            reply = fcntl.ioctl(sock, _SIOCGIFMTU, _MTU_REQUEST.pack(name.encode(), 0))
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise
        return None
    return int(_MTU_REQUEST.unpack(reply)[1])
