import pytest

from meshrdma._cli.bench import cases
from meshrdma._cli.units import DEFAULT_SIZES, parse_sizes
from tests.support.mesh import has_rdma_devices

_FIGURES = pytest.StashKey[list[str]]()


@pytest.fixture(scope="session", params=["local", "tcp", *["rdma"] * has_rdma_devices()])
def initiator(request):
    """An initiator that is connected to a target in another process, for each transport here."""
    with cases.local_pair(request.param, max(parse_sizes(DEFAULT_SIZES))) as initiator:
        yield initiator


@pytest.fixture
def report_figure(request):
    """Reports a figure that is not a duration, and so has no place in pytest-benchmark's table."""
    return request.config.stash.setdefault(_FIGURES, []).append


def pytest_terminal_summary(terminalreporter, config):
    for line in config.stash.get(_FIGURES, []):
        terminalreporter.write_line(line)
