"""Finds the address that an agent listens on and advertises, and the interface that has it."""

import ipaddress
import socket
from urllib.parse import urlsplit

import psutil

from ctrlplane._schema.models import Nic, Port
from meshrdma._errors import ControlPlaneError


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
    stats = psutil.net_if_stats().get(name)
    port = Port(
        port=1,
        link_type="Loopback" if name == "lo" else "Ethernet",
        state="ACTIVE",  # It must be, since it carries the traffic to the control plane.
        mtu=stats.mtu if stats else None,
        netdev=name,
    )
    return Nic(name=name, kind="tcp", health="AVAILABLE", ports=[port])
