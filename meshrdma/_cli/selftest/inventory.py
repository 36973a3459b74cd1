"""Finds what a host has. Drivers are asked in child processes, since a driver can hang."""

import contextlib
import ipaddress
import itertools
import os
import platform
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import psutil

import meshrdma
from meshrdma._cli import children
from meshrdma._cli.doctor import host
from meshrdma._cli.doctor.host import Check
from meshrdma._cli.errors import CommandFailed
from meshrdma._cuda import devices as cuda_devices
from meshrdma._transports.rdma import devices as rdma_devices

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_NVIDIA_VERSION = Path("/sys/module/nvidia/version")
# Only a value of these forms is reported, so that no later setting can put a secret in a report.
_HARMLESS_VALUE = re.compile(r"[0-9]{1,4}|((local|rdma|tcp),?)+")


@dataclass(frozen=True)
class RdmaNic:
    name: str
    gid: str | None = None
    networks: list[str] = field(default_factory=list)  # those of its interface

    def shares_a_network_with(self, other: "RdmaNic") -> bool:
        address = ipaddress.IPv6Address(other.gid or 0)
        plain = address.ipv4_mapped or address
        return any(plain in ipaddress.ip_network(network) for network in self.networks)


@dataclass
class Inventory:
    boot_id: str = ""
    facts: list[Check] = field(default_factory=list)
    nics: list[RdmaNic] = field(default_factory=list)
    gpus: list[str] = field(default_factory=list)
    bits_per_second: dict[str, float] = field(default_factory=dict)  # by NIC or interface

    @property
    def can_encrypt(self) -> bool:
        return any(fact.name == "libssl" and fact.status == "ok" for fact in self.facts)


def take(timeout: float) -> Inventory:
    found = Inventory(_text(_BOOT_ID), [Check("system", "ok", _system())])
    if settings := _settings():
        found.facts.append(Check("settings", "ok", settings))
    for name, stats in psutil.net_if_stats().items():
        if stats.speed > 0:
            found.bits_per_second[name] = stats.speed * 1e6
    parts: dict[str, Callable[[Inventory], Inventory]] = {"NICs": _add_nics, "GPUs": _add_gpus}
    for name, add in parts.items():
        child = children.Child(f"the search for {name}", contextlib.nullcontext, found)
        try:
            child.begin(add)
            (found,) = children.gather([child], 2 * timeout)
        except CommandFailed as error:
            found.facts.append(Check(name, "failed", str(error)))
        finally:
            child.kill(timeout)
    return found


def _add_nics(found: Inventory) -> Inventory:
    found.facts += host.network_checks()
    for device in rdma_devices.discover(None):
        name, folder = device.nic.name, rdma_devices.SYSFS / device.nic.name
        for port in device.usable_ports()[:1]:  # A link uses the first active port.
            found.nics.append(RdmaNic(name, port.gid, _networks(port.netdev)))
            rate = _text(folder / f"ports/{port.port}/rate")  # such as "400 Gb/sec (4X NDR)"
            if gigabits := re.match(r"[0-9.]+", rate):
                found.bits_per_second[name] = float(gigabits[0]) * 1e9
            model = [_text(folder / file) for file in ("hca_type", "board_id", "fw_ver")]
            found.facts.append(
                Check(f"device {name}", "ok", ", ".join(filter(None, [rate, *model])))
            )
    return found


def _add_gpus(found: Inventory) -> Inventory:
    found.facts += host.gpu_checks()
    names = {fact.name for fact in found.facts}
    every = map(cuda_devices.name_of, itertools.count(1))
    found.gpus = list(itertools.takewhile(names.__contains__, every))
    if version := _text(_NVIDIA_VERSION):
        found.facts.append(Check("NVIDIA driver", "ok", version))
    return found


def _networks(interface: str | None) -> list[str]:
    """Link-local networks are left out, since every cable has the same one."""
    networks = []
    for entry in psutil.net_if_addrs().get(interface or "", []):
        if entry.netmask:
            prefix = int(ipaddress.ip_address(entry.netmask)).bit_count()
            address = entry.address.partition("%")[0]
            networks.append(ipaddress.ip_network((address, prefix), strict=False))
    return [str(network) for network in networks if not network.is_link_local]


def _system() -> str:
    return (
        f"meshrdma {meshrdma.__version__}, Python {platform.python_version()}, "
        f"Linux {platform.release()}, {' '.join(platform.libc_ver())}, "
        f"{len(os.sched_getaffinity(0))} {platform.machine()} cores"
    )


def _settings() -> str:
    return " ".join(
        f"{name}={value}"
        for name, value in sorted(os.environ.items())
        if name.startswith("MESHRDMA_") and "TOKEN" not in name and _HARMLESS_VALUE.fullmatch(value)
    )


def _text(path: Path) -> str:
    """Return nothing for a file that this driver or this container does not provide."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
