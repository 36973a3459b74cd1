"""Device discovery agrees with pyverbs, on whatever RDMA devices this host has."""

import pytest

from tests.rdma import witness
from tests.support.mesh import Mesh
from tests.support.needs import require


@pytest.fixture(scope="module")
def witnessed():
    require(witness.is_installed(), "pyverbs", f"apt-get install {witness.PACKAGE}")
    return witness.devices()


@pytest.fixture(scope="module")
def reported(ctrl_url):
    """Return each device's ports, as a peer would get them from the control plane."""
    with Mesh(ctrl_url) as mesh:
        alias = mesh.agent(device=None).alias
        nics = mesh.agent().get_resource(alias)["nics"]
    return {nic["name"]: nic["ports"] for nic in nics if nic["kind"] == "rdma" and nic["ports"]}


@pytest.fixture
def ports(reported, witnessed):
    """Return each port twice: as meshrdma reports it, and as pyverbs sees it."""
    pairs = [
        pair for name in reported for pair in zip(reported[name], witnessed[name], strict=True)
    ]
    assert pairs
    return pairs


def test_the_devices_are_those_that_pyverbs_lists(reported, witnessed):
    assert sorted(reported) == sorted(witnessed)


def test_each_port_has_the_state_link_type_lid_and_mtu_that_pyverbs_sees(ports):
    keys = ("port", "link_type", "lid", "mtu")
    for ours, theirs in ports:
        assert {key: ours[key] for key in keys} == {key: theirs[key] for key in keys}
        assert (ours["state"] == "ACTIVE") == theirs["is_active"]


def test_each_active_port_reports_an_entry_of_its_gid_table(ports):
    for ours, theirs in ports:
        if theirs["is_active"] and theirs["gids"]:
            entry = {key: ours.get(key) for key in ("gid", "gid_index", "gid_type", "netdev")}
            assert entry in theirs["gids"]
