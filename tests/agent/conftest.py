import pytest

from tests.support.mesh import Mesh


@pytest.fixture(scope="module")
def lasting_agents(ctrl_url):
    with Mesh(ctrl_url) as mesh:
        yield mesh.agent("owner"), mesh.agent("reader")


@pytest.fixture
def agents(lasting_agents):
    """A module's tests share these two agents. Each test finds them with nothing registered."""
    yield lasting_agents
    for agent in lasting_agents:
        for name in agent.list_mem_keys():
            agent.unregister_memory_region(name)


@pytest.fixture
def owner(agents):
    return agents[0]


@pytest.fixture
def reader(agents):
    return agents[1]
