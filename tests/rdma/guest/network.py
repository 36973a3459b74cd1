"""Measures the guest's two cables, and makes changes to them that are undone afterwards."""

import contextlib
import fcntl
import ipaddress
import socket
import struct
import subprocess
from pathlib import Path

from tests.support.waiting import eventually

# A cable is named by the devices at its ends, as `Connection.rails` does.
FIRST, SECOND = ("rxe0", "rxe1"), ("rxe2", "rxe3")
NEAR_ENDS, FAR_ENDS = zip(FIRST, SECOND, strict=True)

_SIOCSIFFLAGS = 0x8914
_IFF_UP, _IFF_MULTICAST = 0x1, 0x1000
_GIDS_IN_USE = 8


class Network(contextlib.ExitStack):
    def unplug(self, cable):
        """Take the ports at both ends down."""
        self.callback(self.plug_in, cable)
        _set_flags(cable[0], _IFF_MULTICAST)

    def plug_in(self, cable):
        _set_flags(cable[0], _IFF_MULTICAST | _IFF_UP)
        eventually(
            lambda: all("ACTIVE" in (_port(end) / "state").read_text() for end in cable),
            "both ports being active",
        )

    def lose(self, cable, percent):
        """Drop that share of the packets in each direction. The ports stay up."""
        for end in cable:
            self.enter_context(_qdisc(end, f"netem limit 100000 loss {percent}%"))

    def delay(self, device, seconds):
        """Delay the packets that the device sends."""
        self.enter_context(_qdisc(device, f"netem delay {seconds}s"))

    def throttle(self, device, size):
        """Return a context in which the device sends `size` bytes, then about a packet a second."""
        return _qdisc(device, f"tbf rate 8kbit burst {size} limit {size}")

    def narrow(self, device, size):
        """Drop the larger packets that the device sends. Its port keeps its MTU."""
        self.enter_context(
            _qdisc(device, f"tbf rate 10gbit burst 1mb limit 4mb peakrate 20gbit mtu {size}")
        )

    def block(self, subnet):
        rule = f"priority 5 to {subnet} prohibit"
        _run(f"ip rule add {rule}")
        self.callback(_run, f"ip rule delete {rule}")

    def set_mtu(self, device, mtu):
        setting = _interface(device) / "mtu"
        self.callback(setting.write_text, setting.read_text())
        setting.write_text(str(mtu))

    def add_address(self, device, address):
        """Add an IP address, and return the index of its GID."""
        self.callback(_remove_address, device, address)
        return _add_address(device, address)

    def move_behind_a_hole(self, device, address):
        """Move an address's GID further down the table. Returns the hole's index and its own."""
        filler = "203.0.113.1/32"
        _remove_address(device, address)
        self.callback(_add_address, device, address)
        hole = _add_address(device, filler)
        index = self.add_address(device, address)
        _remove_address(device, filler)
        return hole, index


def bytes_carried(cable):
    return sum(int((_interface(end) / "statistics/tx_bytes").read_text()) for end in cable)


def packets_lost(cable):
    reports = [_run(f"tc -s qdisc show dev {_netdev(end)}") for end in cable]
    return sum(int(report.partition("dropped ")[2].partition(",")[0]) for report in reports)


def gid_table(device):
    """Return the addresses at the start of the GID table, with None for a hole."""
    return [_gid(device, index) for index in range(_GIDS_IN_USE)]


def _gid(device, index):
    gid = ipaddress.IPv6Address((_port(device) / f"gids/{index}").read_text().strip())
    return None if gid.is_unspecified else gid.ipv4_mapped or gid


def _add_address(device, address):
    ip = ipaddress.ip_interface(address).ip
    _run(f"ip address add {address} dev {_netdev(device)}" + " nodad" * (ip.version == 6))
    eventually(lambda: ip in gid_table(device), f"a GID for {ip}")
    return gid_table(device).index(ip)


def _remove_address(device, address):
    ip = ipaddress.ip_interface(address).ip
    _run(f"ip address delete {address} dev {_netdev(device)}")
    eventually(lambda: ip not in gid_table(device), f"the removal of the GID for {ip}")


@contextlib.contextmanager
def _qdisc(device, discipline):
    _run(f"tc qdisc add dev {_netdev(device)} root {discipline}")
    try:
        yield
    finally:
        _run(f"tc qdisc delete dev {_netdev(device)} root")


def _set_flags(device, flags):
    """Use an ioctl, as starting `ip` takes so long that a stalled transfer could time out."""
    with socket.socket(type=socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", _netdev(device).encode(), flags))


def _netdev(device):
    return device.replace("rxe", "net")


def _interface(device):
    return Path("/sys/class/net", _netdev(device))


def _port(device):
    return Path("/sys/class/infiniband", device, "ports/1")


def _run(command):
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout
