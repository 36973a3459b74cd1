"""Installs as a stranger would: in a new environment outside the checkout, and runs without root.

MESHRDMA_TEST_PYTHONS, a list of interpreters, widens it from one wheel to every source on each.
"""

import os
import platform
import re
import shlex
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests import lab
from tests.faults.isolation import require_namespaces
from tests.native.building import ROOT
from tests.release.pages import samples

_MORE = os.environ.get("MESHRDMA_TEST_PYTHONS", "").split()
# It may still read, since the interpreter may live in root's home.
_AS_NOBODY = (
    "setpriv --reuid=65534 --regid=65534 --clear-groups "
    "--inh-caps=+dac_read_search --ambient-caps=+dac_read_search"
)
_HIDE_LIBRARY = "mount --bind /dev/null $(realpath $(cc -print-file-name=libibverbs.so.1))"
_HIDE_HEADERS = "mount -t tmpfs none /usr/include/infiniband"

pytestmark = pytest.mark.timeout(600)


def run(*command, cwd="/", after=":"):
    """`after` runs first, in a mount namespace of its own."""
    script = f"{after} && exec {shlex.join(map(str, command))}"
    done = subprocess.run(
        ["unshare", "--mount", "sh", "-c", script], cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The wheel is made from the sdist, which proves that complete."""
    require_namespaces()
    folder = tmp_path_factory.mktemp("dist")
    if platform.machine() == "x86_64":
        run(sys.executable, "-m", "scripts.build_wheel", "--outdir", folder, cwd=ROOT)
    else:
        options = ["--no-isolation", "-Ccmake.define.MESHRDMA_REQUIRE_RDMA=ON", "--outdir", folder]
        run(sys.executable, "-m", "build", *options, ROOT)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+file://{ROOT}"}


def test_the_wheel_is_one_for_all_pythons_and_whole(built):
    assert "-cp311-abi3-" in built["wheel"].name
    with zipfile.ZipFile(built["wheel"]) as wheel:
        names = set(wheel.namelist())
    assert {
        "meshrdma/py.typed",
        "ctrlplane/py.typed",
        "ctrlplane/_server/http/page/index.html",
    } <= names
    assert "meshrdma/_transports/_rdma.abi3.so" in names
    assert any(name.endswith("/LICENSE") for name in names)
    with tarfile.open(built["sdist"]) as sdist:
        assert not [name for name in sdist.getnames() if "/.venv" in name or "/build/" in name]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="`make wheel` is for x86-64")
def test_the_wheel_asks_little_of_its_host_and_keeps_its_fast_code(built, tmp_path):
    assert built["wheel"].name.endswith("-manylinux_2_28_x86_64.whl")
    with zipfile.ZipFile(built["wheel"]) as wheel:
        wheel.extractall(tmp_path)
    libraries = list(tmp_path.rglob("*.so*"))
    assert not [path for path in libraries if "verbs" in path.name]
    symbols = run("objdump", "--dynamic-syms", *libraries)
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", symbols))) <= 28
    assert max(map(int, re.findall(r"IBVERBS_1\.(\d+)", symbols))) <= 8  # rdma-core 28
    assert re.search(r"GLIBC_\S+ +memcpy", symbols), "glibc's copy is tuned for each processor"
    code = run("objdump", "--disassemble", *libraries)
    assert "cpuid" in code
    assert "movnt" in code
    assert "%ymm" not in code, "not every x86-64 processor has AVX"
    assert not re.search(r"call.*<mesh_\w+@plt>", code)


@pytest.mark.thorough  # It boots a guest of its own.
def test_the_wheel_moves_bytes_over_rdma(built, tmp_path):
    home = tmp_path / "environment"
    run(sys.executable, "-m", "venv", "--without-pip", home)
    run(sys.executable, "-m", "pip", "--python", home / "bin/python", "install", built["wheel"])
    command = [home / "bin/meshrdma", "selftest", "--quick", "--timeout=60", "--only=rxe0 to rxe1"]
    done = lab.run(list(map(str, command)), timeout=500)
    assert "8 checks passed and 0 failed" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"] if _MORE else ["wheel"])
@pytest.mark.parametrize("python", _MORE or [sys.executable])
def test_the_demo_and_the_first_example_run(built, python, source, tmp_path):
    home = tmp_path / "environment"
    run(python, "-m", "venv", "--without-pip", home)
    pip = [sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "--quiet"]
    # The build from git is the one without libibverbs' headers.
    if source == "wheel":  # Nothing may be compiled, and no compiler is on the path.
        pip = ["env", f"PATH={home}/bin", *pip, "--only-binary=:all:"]
    run(*pip, built[source], after=_HIDE_HEADERS if source == "git" else ":")

    stranger = [*_AS_NOBODY.split(), "env", "-i", "HOME=/nonexistent", f"PATH={home}/bin"]
    for verbs in (":", _HIDE_LIBRARY):
        assert "every tensor against its owner's" in run(*stranger, "meshrdma", "demo", after=verbs)
        example = run(*stranger, "python", "-W", "error", "-c", samples("README")[0], after=verbs)
        assert "payload=b'done'" in example
        probe = "from meshrdma._cli.doctor.host import _verbs; print(list(_verbs())[-1].status)"
        expected = "ok" if verbs == ":" and source != "git" else "lacking"
        assert run(*stranger, "python", "-c", probe, after=verbs).strip() == expected


def test_importing_the_bare_source_says_what_to_do():
    done = subprocess.run(
        [sys.executable, "-S", "-c", "import meshrdma"], cwd=ROOT, capture_output=True
    )
    assert b"run from another folder" in done.stderr
