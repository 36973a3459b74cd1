import os
import sys
from pathlib import Path

import pytest

import ctrlplane
from tests.support.etcd import Etcd
from tests.support.mesh import Mesh
from tests.support.needs import SKIPS_ARE_FAILURES
from tests.tiers import markers, thinning

_AGENT_SETTINGS = (
    "MESHRDMA_CTRL_URL",
    "MESHRDMA_ENCRYPT",
    "MESHRDMA_HOST",
    "MESHRDMA_PLAIN_HTTP",
    "MESHRDMA_TOKEN",
    "MESHRDMA_TRANSPORTS",
    "RANK",
)

# Each folder of tests/integrations is collected only in its layer, under scripts/in-layer.
_LAYERS = {
    "dlslime": ".venv-integrations",
    "ray": ".venv-integrations",
    "torchft": ".venv-integrations",
    "verl": ".venv-verl",
    "vllm": ".venv-vllm",
}
collect_ignore = [
    f"integrations/{folder}" for folder, layer in _LAYERS.items() if Path(sys.prefix).name != layer
]
# A CUDA driver cannot be unloaded, so these run in a process of their own.
collect_ignore_glob = [] if "MESHRDMA_TEST_CUDA" in os.environ else ["integrations/*/test_cuda*.py"]


def pytest_configure():
    for name in _AGENT_SETTINGS:
        os.environ.pop(name, None)


@pytest.fixture(scope="session")
def ctrl_url():
    with ctrlplane.embedded() as ctrl:
        yield ctrl.url


@pytest.fixture(scope="session")
def etcd():
    with Etcd() as etcd:
        yield etcd


@pytest.fixture
def mesh(ctrl_url):
    """Its agents have the default transports. The conformance suite gives them one at a time."""
    with Mesh(ctrl_url) as mesh:
        yield mesh


def pytest_addoption(parser):
    parser.addoption(
        "--thin",
        action="append",
        default=[],
        metavar="FOLDER",
        help="run only one case of each test in that folder",
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        for marker in markers.of(item):
            item.add_marker(marker)
    yield  # Here pytest selects by -m and -k.
    folders = [config.rootpath / folder for folder in config.getoption("thin")]
    many = [item for item in items if any(map(item.path.is_relative_to, folders))]
    dropped = set(many) - set(thinning.one_case_each(many))
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and SKIPS_ARE_FAILURES:
        report.outcome, report.longrepr = "failed", f"{report.longrepr[2]} (MESHRDMA_NO_SKIPS=1)"
    return report
