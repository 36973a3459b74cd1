"""Network namespaces for this process, and a slow cable between two of them."""

import contextlib
import ctypes
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks import floors

NEAR, FAR = "near", "far"
ADDRESSES = {NEAR: "192.0.2.1", FAR: "192.0.2.2"}

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_MTU = "65520"  # the relay pays by the packet


def enter_new() -> None:
    """Move to an empty network, as its root. Without real root, no thread may be running."""
    user, group = os.geteuid(), os.getegid()
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET | (_CLONE_NEWUSER if user else 0)):
        number = ctypes.get_errno()
        raise OSError(number, f"cannot make a network namespace: {os.strerror(number)}")
    if user:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {user} 1")
        Path("/proc/self/gid_map").write_text(f"0 {group} 1")
    ip("link", "set", "lo", "up")


@contextlib.contextmanager
def cable(delay: float) -> Iterator[None]:
    """The devices NEAR and FAR, `delay` seconds apart each way. Both start in this namespace."""
    relay_program = floors.built(Path(__file__).with_name("relay.c"))
    command = [str(relay_program), NEAR, FAR, str(round(delay * 1e6))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as relay:
        try:
            assert relay.stdout is not None
            if not relay.stdout.readline():
                raise OSError(f"the relay exited with {relay.wait()}; it needs /dev/net/tun")
            yield
        finally:
            relay.kill()


def bring_up(end: str) -> None:
    ip("address", "add", f"{ADDRESSES[end]}/24", "dev", end)
    ip("link", "set", end, "mtu", _MTU, "up")


def ip(*arguments: str) -> None:
    subprocess.run([program("ip"), *arguments], check=True, timeout=30)


def program(name: str) -> str:
    found = shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
    if found is None:
        raise FileNotFoundError(f"there is no `{name}` command; install iproute2")
    return found
