"""Where a contender's processes run: in this network namespace, or in two that a veth joins."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from meshrdma._cli.children import DEADLINE
from meshrdma._cli.errors import CommandFailed

from .programs import spawn

DEVICE = "cable"  # the veth's name at both ends
# BBR's pacing slows bursts within a machine. meshrdma avoids it by itself, so spare the others too.
SET_UP = "ip link set lo up && echo reno >/proc/sys/net/ipv4/tcp_congestion_control"


@dataclass(frozen=True)
class Host:
    address: str
    holder: int | None = None  # the process that keeps its namespaces, unless they are ours

    @property
    def namespace(self) -> str:
        return f"/proc/{self.holder or os.getpid()}/ns/net"

    def command(self, *words: str | Path) -> list[str | Path]:
        """Return the command that runs `words` on this host."""
        enter = ["nsenter", f"--target={self.holder}", "--net", "--mount", "--wd"]
        return [*enter, *words] if self.holder else [*words]


class Hosts(NamedTuple):
    initiator: Host
    target: Host


HERE = Host("127.0.0.1")
LOOPBACK = Hosts(HERE, HERE)


@contextlib.contextmanager
def two_namespaces() -> Iterator[Hosts]:
    """Neither has a name, so the kernel removes both, and the veth, however the run ends."""
    with _namespace("initiator", "192.0.2.1") as near, _namespace("target", "192.0.2.2") as far:
        _run(near, f"ip link add {DEVICE} type veth peer name {DEVICE} netns {far.namespace}")
        for host in (near, far):
            _run(host, f"ip address add {host.address}/24 dev {DEVICE} && ip link set {DEVICE} up")
        yield Hosts(near, far)


@contextlib.contextmanager
def _namespace(role: str, address: str) -> Iterator[Host]:
    # UCX looks for devices in /sys, which shows those of the namespace that mounted it.
    hold = f"mount -t sysfs sysfs /sys && {SET_UP} && echo ready && exec sleep infinity"
    with spawn(f"namespace-{role}", ["unshare", "--net", "--mount", "sh", "-c", hold]) as holder:
        holder.wait_until(
            lambda: "ready" in holder.output().splitlines(), "make a network namespace"
        )
        yield Host(address, holder.process.pid)


def _run(host: Host, script: str) -> None:
    command = host.command("sh", "-c", script)
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True, timeout=DEADLINE, check=False)
    if done.returncode != 0:
        raise CommandFailed(
            f"cannot join two network namespaces, because `{script}` said: {done.stderr.strip()}\n"
            "Load the kernel's module with `modprobe veth`, or choose other contenders with --only."
        )
