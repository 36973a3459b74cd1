"""Everything that needs an RDMA device, in the soft-RoCE guest: one boot without CUDA, one with."""

import collections
import importlib.util
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests import lab
from tests.cuda import building
from tests.rdma import shim, witness
from tests.support.needs import IS_THOROUGH, require

_PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
_PYTEST += ["--disable-plugin-autoload", "-p", "timeout"]  # the others take minutes under emulation
_TIMEOUT = 1500  # several times what an idle machine takes


def require_the_lab():
    packages = lab.missing() + ([] if witness.is_installed() else [witness.PACKAGE])
    require(not packages, "the soft-RoCE lab", f"apt-get install {' '.join(packages)}")
    require(
        importlib.util.find_spec("meshrdma._transports._rdma"),
        "the rdma module",
        "apt-get install libibverbs-dev, then reinstall meshrdma",
    )


def compile_on_the_host(folders, settings):
    """Compiling is slow under emulation. Collecting leaves pytest's rewritten modules behind."""
    shim.build()
    building.stand_in()
    environment = os.environ | settings | {"PYTHONDONTWRITEBYTECODE": ""}
    for command in (
        [sys.executable, "-m", "compileall", "-q", "meshrdma", "ctrlplane", "tests"],
        [*_PYTEST, "--collect-only", "tests/rdma/guest", *folders[1:]],
    ):
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.timeout(_TIMEOUT + 600)
@pytest.mark.parametrize(
    ("suites", "settings"),
    [
        pytest.param(("rdma", "conformance", "faults"), {}, id="host"),
        pytest.param(("cuda", "conformance"), {"MESHRDMA_TEST_CUDA": "stand-in"}, id="cuda"),
    ],
)
def test_the_rdma_suites_pass_on_soft_roce(
    suites, settings, pytestconfig, monkeypatch, tmp_path, record_property
):
    require_the_lab()
    monkeypatch.chdir(pytestconfig.rootpath)
    folders = [f"tests/{suite}" for suite in suites]
    compile_on_the_host(folders, settings)

    options = ["-p", "tests.rdma.selection", "--durations=10", "--junitxml=$LAB_OUT/junit.xml"]
    settings = settings | {"MESHRDMA_THOROUGH": str(int(IS_THOROUGH))}
    guest = lab.run([*_PYTEST, *options, *folders], timeout=_TIMEOUT, env=settings, out=tmp_path)

    def fail(reason):
        pytest.fail(f"{reason}. The guest printed:\n{guest.stdout}{guest.stderr}", pytrace=False)

    if guest.returncode != 0:
        fail(f"pytest exited with {guest.returncode} in the guest")
    cases = list(ElementTree.parse(tmp_path / "junit.xml").iter("testcase"))
    if skipped := [case.get("name") for case in cases if case.find("skipped") is not None]:
        fail(f"skipped in the guest: {', '.join(skipped)}")
    counts = collections.Counter(case.get("classname").split(".")[1] for case in cases)
    if idle := [suite for suite in suites if not counts[suite]]:
        fail(f"no test of {' or '.join(idle)} ran in the guest")
    shares = ", ".join(f"{counts[suite]} in tests/{suite}" for suite in suites)
    record_property("summary", f"{len(cases)} tests passed on soft-RoCE: {shares}")
