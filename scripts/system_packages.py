"""Installs the Debian packages that a make target lacks, or without root says how to.

It runs before the virtual environment exists, so it uses the standard library alone.
"""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

_FOR_TESTS = (
    "chromium",
    "curl",
    "etcd-server",
    "ibverbs-utils",
    "iproute2",
    "libc6-dev-arm64-cross",
    "libibverbs-dev",
    "libnss3-tools",
    "nftables",
    "nginx-light",
    "python3-pyverbs",
    "strace",
)


def main() -> None:
    finders = {
        "python": _for_python,
        "test": _for_test,
        "compare": _for_compare,
        "layer": _for_layer,
        "vllm": _for_vllm,
        "wheel": _for_wheel,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("purpose", choices=finders)
    purpose = parser.parse_args().purpose
    if sys.version_info < (3, 11):  # noqa: UP036 - this is what tells the user
        sys.exit("meshrdma needs Python 3.11 or later; name one with `make PYTHON=python3.11 ...`")
    is_debian = shutil.which("apt-get") and shutil.which("dpkg-query")
    if not is_debian or not (missing := finders[purpose]()):
        return
    if os.geteuid() != 0:
        advice = f"Some system packages are missing: sudo apt-get install {' '.join(missing)}"
        if purpose == "python":
            sys.exit(advice)
        print(advice, file=sys.stderr)
        return
    _apt_get("update")
    _apt_get("install", *missing)
    # Which runtime matches clang is known only once clang is there.
    if missing := finders[purpose]():
        _apt_get("install", *missing)


def _for_python() -> list[str]:
    """Debian ships venv and the headers apart from its interpreter."""
    if sys.base_prefix != "/usr":
        return []
    python = f"python{sysconfig.get_python_version()}"
    present = {
        f"{python}-venv": importlib.util.find_spec("ensurepip") is not None,
        f"{python}-dev": Path(sysconfig.get_path("include"), "Python.h").exists(),
    }
    return [package for package, is_present in present.items() if not is_present]


def _for_test() -> list[str]:
    from tests import lab

    return sorted({*_not_installed(*_FOR_TESTS), *lab.missing(), *_for_sanitizers()})


def _for_compare() -> list[str]:
    from benchmarks.compare.environment import missing_packages

    for_peers = missing_packages({"dlslime", "perftest"}, peers=True, guest=True)
    return sorted({*_not_installed("libibverbs-dev", "libssl-dev"), *for_peers})


def _for_layer() -> list[str]:
    return _not_installed("iproute2", "libibverbs1", "libnuma1", "redis-server", "util-linux")


def _for_vllm() -> list[str]:
    return _not_installed("g++") + _for_layer()


def _for_wheel() -> list[str]:
    return _not_installed("libibverbs-dev")


def _for_sanitizers() -> list[str]:
    if not shutil.which("clang"):
        return ["clang"]
    if any(Path(_output("clang", "-print-resource-dir")).rglob("libclang_rt.fuzzer*.a")):
        return []
    major = _output("clang", "-dumpversion").partition(".")[0]
    return [f"libclang-rt-{major}-dev"]


def _not_installed(*packages: str) -> list[str]:
    listing = _output("dpkg-query", "--show", "--showformat=${Package} ${db:Status-Status}\n")
    lines = set(listing.splitlines())
    return [package for package in packages if f"{package} installed" not in lines]


def _output(*command: str) -> str:
    return subprocess.check_output(command, text=True, timeout=60).strip()


def _apt_get(*arguments: str) -> None:
    print("apt-get", *arguments, flush=True)
    command = ["apt-get", "-qq", "--yes", "--no-install-recommends", *arguments]
    variables = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    if status := subprocess.call(command, env=variables, stdin=subprocess.DEVNULL, timeout=3600):
        sys.exit(f"`apt-get {' '.join(arguments)}` exited with {status}")


if __name__ == "__main__":
    main()
