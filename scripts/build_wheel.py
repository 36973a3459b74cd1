"""Builds the manylinux wheel for x86-64, on any recent distribution and without a container.

Zig's clang compiles against the headers and symbols of an old glibc, and auditwheel checks the
result. libibverbs is not bundled, because it must match the host's own providers.
"""

import argparse
import os
import platform
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import ziglang

_ROOT = Path(__file__).parents[1]
_GLIBC = "2.28"
_PLATFORM = f"manylinux_{_GLIBC.replace('.', '_')}_x86_64"
_TARGET = ["-target", f"x86_64-linux-gnu.{_GLIBC}", "-mcpu=baseline"]
# Zig would turn CMake's -O3 into -O2, and keep frame pointers.
_AS_IN_OTHER_BUILDS = ["-Xclang", "-O3", "-fomit-frame-pointer"]
# It would also spend a minute on debugging data and on runtime libraries that nothing here calls.
_NOTHING_UNUSED = ["-O3", "-g0", "-rtlib=none", "-fno-sanitize=undefined"]
_TOOLS = {
    "CMAKE_C_COMPILER": ["cc", *_TARGET, *_AS_IN_OTHER_BUILDS, *_NOTHING_UNUSED],
    "CMAKE_C_COMPILER_AR": ["ar"],  # Link-time optimisation needs these two.
    "CMAKE_C_COMPILER_RANLIB": ["ranlib"],
}
_VERBS_HEADERS = Path("/usr/include/infiniband")
# A user's own flags, such as -march=native, would tie the wheel to this machine.
_IGNORED_VARIABLES = {"CC", "CFLAGS", "CPPFLAGS", "LDFLAGS", "CPATH", "C_INCLUDE_PATH"}


def build(destination: Path, work: Path) -> None:
    """Leave the sdist, and the wheel that was built from it, in `destination`."""
    # Only this folder may be seen, since the host's glibc has its headers beside it.
    (work / "include").mkdir()
    (work / "include/infiniband").symlink_to(_VERBS_HEADERS)
    definitions = {name: _wrapper(work, arguments) for name, arguments in _TOOLS.items()} | {
        "CMAKE_LIBRARY_ARCHITECTURE": "x86_64-linux-gnu",
        # Without this, clang makes the engine call its own functions through the PLT.
        "CMAKE_SHARED_LINKER_FLAGS": "-Wl,-Bsymbolic",
        "VERBS_INCLUDE_DIR": work / "include",
        "MESHRDMA_REQUIRE_RDMA": "ON",
        "MESHRDMA_REQUIRE_LTO": "ON",
    }
    options = [f"-Ccmake.define.{name}={value}" for name, value in definitions.items()]
    _run("build", "--no-isolation", "--outdir", work, *options, _ROOT)
    (wheel,), (sdist,) = work.glob("*.whl"), work.glob("*.tar.gz")
    rules = ["--plat", _PLATFORM, "--only-plat", "--exclude", "libibverbs.so.1"]
    _run("auditwheel", "repair", *rules, "--wheel-dir", destination, wheel)
    (destination / sdist.name).write_bytes(sdist.read_bytes())


def _wrapper(folder: Path, arguments: list[str]) -> Path:
    """CMake wants each tool as one file."""
    zig = Path(ziglang.__file__).with_name("zig")
    script = folder / f"zig-{arguments[0]}"
    script.write_text(f'#!/bin/sh\nexec {shlex.join([str(zig), *arguments])} "$@"\n')
    script.chmod(0o755)
    return script


def _run(module: str, *arguments: object) -> None:
    variables = {name: os.environ[name] for name in os.environ.keys() - _IGNORED_VARIABLES}
    variables["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if subprocess.call([sys.executable, "-m", module, *map(str, arguments)], env=variables):
        sys.exit(f"No wheel was made, because {module} failed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outdir", type=Path, default=_ROOT / "dist")
    destination = parser.parse_args().outdir
    if platform.machine() != "x86_64":
        sys.exit("The wheel is built only on x86-64; on this machine use `pip wheel --no-deps .`")
    if not _VERBS_HEADERS.is_dir():
        sys.exit("The wheel includes the rdma transport; install libibverbs-dev (rdma-core-devel)")
    with tempfile.TemporaryDirectory(prefix="meshrdma-wheel-") as work:
        build(destination, Path(work))


if __name__ == "__main__":
    main()
