import pytest

from tests.integrations.vllm import servers


def pytest_itemcollected(item):
    """A test may have to start its servers, twice over if it restarts one."""
    item.add_marker(pytest.mark.timeout(2 * servers.START_SECONDS))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        shown = servers.closed + servers.running
        report.sections += [(f"log of {it.url}", it.log_tail()) for it in shown]
    servers.closed.clear()
    return report
