"""Hosts on a switch, each a process in a network namespace that ends with it.

Every command runs inside one of those namespaces, so the real network is never touched.
"""

import contextlib
import os
import shutil
import subprocess

import ctrlplane
from tests.faults import delay, isolation
from tests.support.mesh import Target
from tests.support.needs import require

TOKEN = "needed-beyond-loopback"


class Host(Target):
    address = None

    def isolate(self):
        self.run(lambda it: isolation.enter_new_network())
        self.ip("link set lo up")

    def ip(self, *commands):
        self._execute(["ip", "-batch", "-"], "\n".join(commands))

    def filter_input(self, *rules):
        """Replace the rules for arriving packets."""
        chain = "\n".join(["type filter hook input priority 0", *rules])
        script = f"flush ruleset\ntable inet faults {{\nchain arriving {{\n{chain}\n}}\n}}\n"
        self._execute(["nft", "-f", "-"], script)

    def set_sysctl(self, name, value):
        assert name.startswith("net.")  # Only these belong to the namespace.
        self._execute(["tee", f"/proc/sys/{name.replace('.', '/')}"], str(value))

    def filter_report(self):
        return self._execute(["nft", "list", "ruleset"], "")

    def shape(self, *commands):
        self._execute(["tc", "-batch", "-"], "\n".join(commands))

    def _execute(self, command, script):
        assert os.readlink(f"/proc/{self.pid}/ns/net") != os.readlink("/proc/self/ns/net")
        done = self.run(
            lambda it: subprocess.run(command, input=script, capture_output=True, text=True)
        )
        assert done.returncode == 0, done.stderr
        return done.stdout


class Network(contextlib.ExitStack):
    """A switch, which also runs the control plane, and the hosts that are connected to it."""

    def __init__(self, *, ipv6=False):
        """`ipv6` may also be the prefix of the addresses."""
        super().__init__()
        isolation.require_namespaces()
        require(
            shutil.which("ip") and shutil.which("nft"),
            "ip and nft",
            "apt-get install iproute2 nftables",
        )
        self._ipv6 = "fd00:77::" if ipv6 is True else ipv6
        self._hosts = 0

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            self.switch = self.bare_host()
            self.switch.ip("link add switch type bridge")
            self._configure(self.switch, "switch")
            self.url = self.switch.run(_serve_control_plane, self.switch.address)
            undo.pop_all()
        return self

    def host(self, alias, *, latency=0, before=(), **options):
        """Add a host, and start an agent on it."""
        host = self.wired_host(latency, before)
        host.start(self.url, alias, {"token": TOKEN} | options)
        return host

    def wired_host(self, latency=0, before=()):
        """Add a host without an agent. `before` lists ip commands to run before it is connected."""
        host = self.bare_host()
        host.ip(*before)
        port = f"port{self._hosts}"
        if latency:
            require(os.path.exists("/dev/net/tun"), "/dev/net/tun", "modprobe tun")
            self.switch.run(lambda it: delay.connect_taps(port, "eth0", latency))
            self.switch.ip(f"link set eth0 netns {host.pid}")
        else:
            self.switch.ip(f"link add {port} type veth peer name eth0 netns {host.pid}")
        self.switch.ip(f"link set {port} master switch up")
        self._configure(host, "eth0")
        return host

    def bare_host(self):
        host = Host()
        self.callback(host.kill)
        host.isolate()
        self._hosts += 1
        return host

    def _configure(self, host, device):
        host.address = f"{self._ipv6}{self._hosts}" if self._ipv6 else f"10.77.0.{self._hosts}"
        suffix = f"/64 dev {device} nodad" if self._ipv6 else f"/24 dev {device}"
        # The MAC address is fixed, since a bridge would otherwise take that of its newest port.
        host.ip(
            f"link set {device} address 02:00:00:00:00:{self._hosts:02x} up",
            f"address add {host.address}{suffix}",
        )


def _serve_control_plane(it, address):
    it.stack = contextlib.ExitStack()
    return it.stack.enter_context(ctrlplane.embedded(address, token=TOKEN)).url
