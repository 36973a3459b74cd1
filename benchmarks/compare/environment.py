"""Gets the machine ready: system programs, the peers' own environment, a private network."""

import ctypes.util
import os
import shutil
import subprocess
import sys
from collections.abc import Collection
from typing import NoReturn

from benchmarks import floors
from tests import lab

from .hosts import SET_UP
from .paths import PEERS_PYTHON, PEERS_VENV

TORCH = "torch==2.13.0"
NIXL = "nixl-cu12==1.5.1"
OTHER_PEERS = (
    "dlslime==0.1.23",
    "dlslime-ctrl==0.1.23",
    "mooncake-transfer-engine-non-cuda==0.3.13.post1",
)
_INSTALL_STEPS = (
    (TORCH,),  # It is installed first, so that no peer chooses its version.
    ("numpy==2.4.6", "matplotlib==3.11.2", *OTHER_PEERS),
    ("--no-deps", NIXL),  # it needs only torch and numpy
)
_PEER_LIBRARIES = {"ibverbs": "libibverbs1", "numa": "libnuma1", "curl": "libcurl4"}
_OUTER_NAMESPACE = "MESHRDMA_COMPARE_OUTER_NAMESPACE"


def missing_packages(families: Collection[str], *, peers: bool, guest: bool) -> list[str]:
    """The Debian packages that this run needs and the machine lacks."""
    programs = dict.fromkeys(("unshare", "nsenter", "setpriv"), "util-linux")
    programs |= {"ip": "iproute2", "mount": "mount"}
    if "floors" in families:
        programs[floors.compiler()[0]] = "gcc"
    if "dlslime" in families:
        programs["redis-server"] = "redis-server"
    if "perftest" in families:
        programs["ib_read_lat"] = "perftest"
    lacking = {package for program, package in programs.items() if not shutil.which(program)}
    if "floors" in families and not floors.has_openssl_headers():
        lacking.add("libssl-dev")
    if peers:
        lacking |= {p for name, p in _PEER_LIBRARIES.items() if not ctypes.util.find_library(name)}
    if guest:
        lacking.update(lab.missing())
    return sorted(lacking)


def install_peers() -> None:
    """Build the peers' environment, unless it already has these versions."""
    stamp = PEERS_VENV / "installed.txt"
    wanted = f"{sys.version}\n{_INSTALL_STEPS}\n"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing the peers into {PEERS_VENV}", file=sys.stderr)
    subprocess.run([sys.executable, "-m", "venv", "--clear", PEERS_VENV], check=True, timeout=300)
    for step in _INSTALL_STEPS:
        pip = [str(PEERS_PYTHON), "-m", "pip", "install", "--quiet"]
        subprocess.run([*pip, *step], check=True, timeout=3600)
    stamp.write_text(wanted)


def is_isolated() -> bool:
    """Whether this process came through `restart_isolated`."""
    return os.environ.get(_OUTER_NAMESPACE, _namespace()) != _namespace()


def restart_isolated() -> NoReturn:
    """Run this command again with lo as its only interface: Mooncake listens on every address."""
    unshare = ["unshare", "--net"] + (["--map-root-user"] if os.geteuid() != 0 else [])
    if subprocess.run([*unshare, "sh", "-c", SET_UP], timeout=30, check=False).returncode != 0:
        sys.exit(
            "The comparison cannot make a network namespace. Run it as root (with CAP_SYS_ADMIN "
            "and CAP_NET_ADMIN in a container), or allow unprivileged user namespaces."
        )
    with_loopback = ["sh", "-c", f'{SET_UP} && exec "$@"', "sh"]
    again = [sys.executable, "-m", "benchmarks.compare", *sys.argv[1:]]
    # No proxy can be reached from there, yet HTTP clients would send loopback requests to it.
    variables = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    variables[_OUTER_NAMESPACE] = _namespace()
    os.execvpe("unshare", [*unshare, *with_loopback, *again], variables)


def _namespace() -> str:
    return os.readlink("/proc/self/ns/net")
