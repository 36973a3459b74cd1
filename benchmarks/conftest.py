import pytest

from meshrdma._cli.bench import cases
from meshrdma._cli.units import DEFAULT_SIZES, parse_sizes
from tests.support.mesh import has_rdma_devices

_FIGURES = pytest.StashKey[list[str]]()


@pytest.fixture(scope="session", params=["local", "tcp", *["rdma"] * has_rdma_devices()])
def initiator(request):
    """Connected to a target in another process, over each transport that this host has."""
    with cases.local_pair(request.param, max(parse_sizes(DEFAULT_SIZES))) as initiator:
        yield initiator


@pytest.fixture
def report_figure(request):
    """For a figure that is no duration, and so has no place in pytest-benchmark's table."""
    return request.config.stash.setdefault(_FIGURES, []).append


def pytest_terminal_summary(terminalreporter, config):
    for line in config.stash.get(_FIGURES, []):
        terminalreporter.write_line(line)
