"""Finds this host's RDMA devices, checks which are usable, and chooses a GID for each port."""

import logging
import os
import socket
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from msgspec import structs

from ctrlplane._schema.models import Nic, Port
from meshrdma._base.settings import environment_choice, environment_integer
from meshrdma._errors import TransportUnavailable
from meshrdma._transports.rdma import gids, tuning

if TYPE_CHECKING:
    from meshrdma._transports import _rdma

_log = logging.getLogger("meshrdma")

SYSFS = Path("/sys/class/infiniband")

_PORT_STATES = ("NOP", "DOWN", "INIT", "ARMED", "ACTIVE", "ACTIVE_DEFER")
_PINS = ("private", "all", "none")  # The order is that of `enum mesh_rdma_pins`.


@dataclass
class Device:
    """An RDMA device, as it was when it was last queried."""

    nic: Nic
    handle: "_rdma.Device | None" = field(default=None, repr=False)  # None if it did not open
    addresses: list[Port] = field(default_factory=list)  # each active port, with each plausible GID
    width: int = 1  # how many queue pairs it takes to fill a port

    def usable_ports(self) -> list[Port]:
        return [port for port in self.nic.ports if port.state == "ACTIVE" and port.gid is not None]


def load_verbs() -> ModuleType:
    """Import the C extension. Raises TransportUnavailable, with the remedy, if it cannot load."""
    try:
        import meshrdma._transports._rdma as verbs
    except ModuleNotFoundError:
        raise TransportUnavailable(
            "meshrdma was built without the libibverbs headers; install libibverbs-dev "
            "(rdma-core-devel), then reinstall meshrdma with pip's --force-reinstall --no-cache-dir"
        ) from None
    except ImportError as error:
        raise TransportUnavailable(
            f"libibverbs does not load ({error}); install libibverbs1 and ibverbs-providers"
        ) from None
    return verbs


def kernel_devices() -> list[str]:
    return sorted(os.listdir(SYSFS)) if SYSFS.is_dir() else []


def discover(wanted: list[str] | None) -> list[Device]:
    """Open the wanted devices, or all of them. An unusable device is listed with the reason."""
    names = kernel_devices()
    if not names:
        return []
    try:
        verbs = load_verbs()
    except TransportUnavailable as error:
        _log.warning("this host has RDMA devices (%s), but %s", ", ".join(names), error)
        return [_unavailable(name, str(error)) for name in names if not wanted or name in wanted]
    speaks_infiniband = dict(verbs.list_devices())
    interfaces, devices = gids.own_interfaces(), []
    pins = _PINS.index(environment_choice("MESHRDMA_PIN", _PINS))
    for name in names if wanted is None else [name for name in wanted if name in names]:
        if name not in speaks_infiniband:
            why = "libibverbs cannot use it; install ibverbs-providers, and expose /dev/infiniband"
            devices.append(_unavailable(name, why))
        elif not speaks_infiniband[name]:
            why = "it has no InfiniBand or RoCE queue pairs (iWARP and EFA are not supported)"
            devices.append(_unavailable(name, why))
        else:
            try:
                devices.append(describe(name, verbs.Device(name, pins), interfaces))
            except TransportUnavailable as error:
                devices.append(_unavailable(name, str(error)))
    return devices


def describe(name: str, handle: "_rdma.Device", interfaces: gids.Interfaces) -> Device:
    """Query the current state of an open device."""
    override = environment_integer("MESHRDMA_GID_INDEX", 0, 255)
    try:
        tables = [_describe_port(*port, interfaces, override) for port in handle.ports()]
    except TransportUnavailable as error:
        return Device(_unavailable(name, str(error)).nic, handle)
    ports = [table[0] for table in tables]
    if addresses := [it for table in tables for it in table if it.state == "ACTIVE" and it.gid]:
        nic = Nic(name, "rdma", "AVAILABLE", ports, _numa_node(name))
        width = max(tuning.width_to_fill(name, it) for it in ports if it in addresses)
        return Device(nic, handle, addresses, width)
    if not any(port.state == "ACTIVE" for port in ports):
        why = "no port is active"
    elif override is None:
        why = "no active port has a GID; give its network interface an address"
    else:
        why = f"no active port has a GID at MESHRDMA_GID_INDEX={override}"
    return Device(Nic(name, "rdma", "UNAVAILABLE", ports, _numa_node(name), why), handle)


def _describe_port(
    number: int,
    state: int,
    is_ethernet: bool,
    mtu: int,
    lid: int,
    table: list[gids.Gid],
    interfaces: gids.Interfaces,
    override: int | None,
) -> list[Port]:
    """Describe a port once for each plausible GID, best first, or else once with no GID."""
    port = Port(number, "RoCE" if is_ethernet else "IB", _PORT_STATES[state], mtu, lid)
    return [
        structs.replace(
            port,
            gid=socket.inet_ntop(socket.AF_INET6, gid[1]),
            gid_index=gid[0],
            gid_type=gids.TYPES[gid[2]],
            netdev=gids.interface_of(gid, interfaces),
        )
        for gid in gids.plausible(table, interfaces, override)
    ] or [port]


def _numa_node(name: str) -> int | None:
    path = SYSFS / name / "device" / "numa_node"
    node = int(path.read_text()) if path.is_file() else -1
    return node if node >= 0 else None


def _unavailable(name: str, reason: str) -> Device:
    return Device(Nic(name, "rdma", "UNAVAILABLE", [], reason=reason))
