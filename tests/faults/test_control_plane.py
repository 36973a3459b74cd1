"""The control plane is never on the data path, and agents restore it when it returns."""

import numpy as np
import pytest

import meshrdma
from tests.faults.control_plane import ControlPlane
from tests.faults.pair import PROMPTLY, SIZE, TIMEOUT, Pair, connect, once_healed, only_tcp, within
from tests.support.mesh import Mesh
from tests.support.waiting import DEADLINE, IN_LAB, eventually

_LEASE = 10 if IN_LAB else 1
_OUTAGES = ["wiped"] if IN_LAB else ["frozen", "restarted", "wiped"]


@pytest.fixture
def control():
    with ControlPlane(_LEASE) as control:
        yield control


@pytest.fixture
def mesh(control, transport):
    with Mesh(control.url, transport) as mesh:
        yield mesh


@pytest.mark.parametrize("outage", _OUTAGES)
def test_peers_carry_on_through_an_outage_and_a_newcomer_finds_them(control, mesh, outage):
    pair, target, expected = connect(mesh, timeout=TIMEOUT)
    target.register("gone", 8)
    control.freeze() if outage == "frozen" else control.kill()

    assert np.array_equal(pair.fetch(), expected)
    with within(TIMEOUT + PROMPTLY):
        added = target.register("added", SIZE, seed=1)
        target.run(lambda it: it.agent.unregister_memory_region("gone"))
    assert np.array_equal(Pair(pair.agent, "target", "added").fetch(), added)

    control.thaw() if outage == "frozen" else control.start(keep_store=outage == "restarted")
    newcomer = mesh.agent("newcomer")
    eventually(lambda: newcomer.list_mem_keys("target") == ["added", "data"], "republishing")
    eventually(lambda: len(newcomer.list_agents()) == 3, "everyone's return")
    assert np.array_equal(Pair(newcomer, "target").fetch(), expected)


@only_tcp
@pytest.mark.parametrize("outage", ["freeze", "kill"])
def test_a_broken_link_heals_without_the_control_plane(control, mesh, outage):
    pair, target, expected = connect(mesh, timeout=TIMEOUT)
    getattr(control, outage)()
    target.freeze()
    eventually(lambda: not pair.agent.query_connection("target").is_connected(), "the link's end")
    target.thaw()
    assert np.array_equal(once_healed(pair.fetch), expected)
    with within(TIMEOUT + PROMPTLY):
        pair.agent.shutdown()


@only_tcp
def test_an_agent_whose_lease_ran_out_while_it_was_frozen_comes_back(mesh):
    pair, target, expected = connect(mesh)
    target.freeze()
    eventually(lambda: "target" not in pair.agent.list_agents(), "the lease's end")
    target.thaw()
    assert np.array_equal(pair.fetch(), expected)
    eventually(lambda: pair.agent.list_mem_keys("target") == ["data"], "republishing")


@only_tcp
def test_discovery_gives_up_on_a_frozen_control_plane_after_the_timeout(control, mesh):
    agent = mesh.agent(timeout=TIMEOUT)
    control.freeze()
    with within(TIMEOUT + PROMPTLY), pytest.raises(meshrdma.ControlPlaneError):
        agent.list_agents()
    control.thaw()


@only_tcp
def test_a_transfer_that_cannot_find_its_peer_blames_the_control_plane(control, mesh):
    agent = mesh.agent(timeout=TIMEOUT)
    control.kill()
    with pytest.raises(meshrdma.ControlPlaneError, match="for want of its address"):
        agent.imm_recv("stranger").wait(DEADLINE)
