"""The settings in which a tier can run pytest.

Each function takes pytest's arguments, the variables to set and a binary file for the output, and
returns pytest's exit status.
"""

import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from tests import lab
from tests.cuda import building
from tests.native.building import ROOT
from tests.rdma import building as verbs_wrappers
from tests.rdma import shim, witness
from tests.support.needs import IS_THOROUGH

_GUEST_TIMEOUT = 4500 if IS_THOROUGH else 1500  # This is several times what an idle machine takes.
_SANITIZERS = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"


class Unavailable(Exception):
    """The machine lacks something that the setting needs. The message gives the remedy."""


def on_host(arguments, variables, output):
    return _run([sys.executable, "-m", "pytest", *arguments], variables, output)


def with_vllm(arguments, variables, output):
    """Run in vLLM's environment, in one process, because the tests share their servers."""
    if not (ROOT / ".venv-vllm/stamp").exists():
        raise Unavailable("make vllm")
    prefix = ROOT / "scripts/with-vllm"
    if subprocess.call([prefix, "true"], stderr=output):
        raise Unavailable("run as root, or allow user namespaces")
    pytest = [prefix, "python", "-m", "pytest", *arguments, "--numprocesses=0"]
    return _run(pytest, variables, output)


def in_guest(arguments, variables, output):
    """Run in the QEMU guest, which has soft-RoCE devices."""
    if packages := lab.missing() + ([] if witness.is_installed() else [witness.PACKAGE]):
        raise Unavailable(f"apt-get install {' '.join(packages)}")
    if not importlib.util.find_spec("meshrdma._transports._rdma"):
        raise Unavailable("apt-get install libibverbs-dev, then reinstall meshrdma")
    # The other plug-ins take minutes to import under emulation.
    pytest = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "timeout"]

    # Compiling is slow in the guest too. Collecting here leaves pytest's rewritten modules behind.
    shim.build()
    verbs_wrappers.library("wrong_byte")
    building.stand_in()
    suites = ["tests/rdma/guest", "tests/conformance", "tests/faults", "tests/cuda"]
    variables_here = os.environ | variables | {"PYTHONDONTWRITEBYTECODE": ""}
    subprocess.run([*pytest, "--collect-only", *suites], env=variables_here, capture_output=True)

    variables = variables | {
        "MESHRDMA_NO_SKIPS": "1",
        "MESHRDMA_THOROUGH": os.environ.get("MESHRDMA_THOROUGH", ""),
    }
    return lab.stream([*pytest, *arguments], output, output, timeout=_GUEST_TIMEOUT, env=variables)


def sanitized(arguments, variables, output):
    """Run on a build with AddressSanitizer and UBSan. A report from any process is a failure."""
    if not shutil.which("gcc") or not _gcc_library("libasan.so").startswith("/"):
        raise Unavailable("apt-get install gcc")
    with tempfile.TemporaryDirectory(prefix="meshrdma-asan-") as name:
        folder = Path(name)
        if status := _install_sanitized(folder, output):
            return status
        variables = variables | {
            "PYTHONPATH": f"{folder}:{sysconfig.get_path('purelib')}",
            "LD_PRELOAD": f"{_gcc_library('libasan.so')} {_gcc_library('libstdc++.so')}",
            "ASAN_OPTIONS": f"detect_leaks=0:log_path={folder}/report",  # CPython itself leaks.
            "UBSAN_OPTIONS": f"print_stacktrace=1:log_path={folder}/report",
        }
        # The sanitizers of older compilers cannot cope with newer kernels' address randomisation.
        # -S leaves out the editable install's import hook, which would load the ordinary build.
        python = ["setarch", platform.machine(), "--addr-no-randomize", sys.executable, "-S"]
        check = f"import meshrdma._core as it; assert it.__file__.startswith({name!r}), it"
        status = _run([*python, "-c", check], variables, output, folder) or _run(
            [*python, "-m", "pytest", *arguments], variables, output, folder
        )
        reports = list(folder.glob("report*"))
        output.writelines(report.read_bytes() for report in reports)
        return status or len(reports)


def _install_sanitized(folder, output):
    shutil.copytree(ROOT / "tests", folder / "tests")
    shutil.copy(ROOT / "pyproject.toml", folder)
    options = {
        "build-dir": folder / "build",
        "cmake.build-type": "Debug",
        "install.strip": "false",
        "cmake.define.CMAKE_C_COMPILER": "gcc",
        "cmake.define.CMAKE_C_FLAGS": _SANITIZERS,
    }
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    pip += [f"-C{key}={value}" for key, value in options.items()]
    return _run([*pip, "--target", folder, ROOT], {}, output)


def _gcc_library(name):
    return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()


def _run(command, variables, output, folder=ROOT):
    environment = os.environ | variables
    return subprocess.call(command, cwd=folder, env=environment, stdout=output, stderr=output)
