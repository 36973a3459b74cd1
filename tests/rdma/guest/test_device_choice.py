"""An agent and a connection use the devices that they are given, and no others."""

import re
from pathlib import Path

import pytest

import meshrdma
from tests.rdma.guest.accounts import as_nobody
from tests.rdma.guest.network import FAR_ENDS, FIRST, NEAR_ENDS, SECOND, bytes_carried
from tests.rdma.guest.traffic import KIB, assert_round_trip
from tests.support.waiting import DEADLINE


def device_file(device):
    (name,) = [
        entry.parent.name
        for entry in Path("/sys/class/infiniband_verbs").glob("*/ibdev")
        if entry.read_text().strip() == device
    ]
    return Path("/dev/infiniband", name)


def test_rdma_is_the_default_where_local_is_ruled_out(mesh):
    agent, target = mesh.agent(transports=None), mesh.target(transports=["rdma", "tcp"])
    connection = agent.connect_to(target.alias).wait(DEADLINE)
    assert (connection.transport, connection.rails) == ("rdma", [FIRST])
    assert list(connection.passed_over) == ["local"]


def test_an_agent_lists_only_the_devices_that_it_was_given(mesh):
    nics = mesh.agent(device=["rxe2", "rxe1"]).get_resource()["nics"]
    assert sorted(nic["name"] for nic in nics) == ["rxe1", "rxe2"]


def test_an_unknown_device_is_refused_with_the_names_of_those_present(mesh):
    with pytest.raises(meshrdma.TransportUnavailable, match=r"mlx5_0.*rxe0, rxe1, rxe2, rxe3"):
        mesh.agent(device="mlx5_0")


def test_naming_both_devices_asks_for_rdma_on_that_cable_alone(mesh):
    agent = mesh.agent(device=NEAR_ENDS, transports=None)
    target = mesh.target(device=FAR_ENDS, transports=None)
    connection = agent.connect_to(target.alias, "rxe2", "rxe3").wait(DEADLINE)
    first, second = bytes_carried(FIRST), bytes_carried(SECOND)

    assert_round_trip(agent, target, 256 * KIB)

    assert (connection.transport, connection.local_nic, connection.remote_nic) == ("rdma", *SECOND)
    assert bytes_carried(SECOND) - second >= 512 * KIB
    assert bytes_carried(FIRST) - first < 4 * KIB


def test_a_connection_on_a_device_that_either_side_lacks_is_refused_and_can_be_corrected(mesh):
    agent, target = mesh.agent(), mesh.target()
    with pytest.raises(meshrdma.TransportUnavailable, match=r"rxe2.*usable NICs are rxe0"):
        agent.connect_to(target.alias, local_device="rxe2").wait(DEADLINE)
    with pytest.raises(meshrdma.TransportUnavailable, match=r"rxe9.*usable NICs are rxe1"):
        agent.connect_to(target.alias, peer_device="rxe9").wait(DEADLINE)
    with pytest.raises(meshrdma.TransportUnavailable, match="port 2"):
        agent.connect_to(target.alias, ib_port=2).wait(DEADLINE)
    assert agent.connect_to(target.alias, *FIRST).wait(DEADLINE).rails == [FIRST]


@pytest.mark.parametrize(
    ("how", "reason"),
    [("forbidden", "ibv_open_device.*/dev/infiniband"), ("absent", "/dev/infini")],
)
def test_a_listed_device_that_cannot_be_opened_is_skipped_with_the_reason(mesh, how, reason):
    file = device_file("rxe3")
    if how == "forbidden":
        mesh.callback(file.chmod, file.stat().st_mode)
        file.chmod(0o600)
    else:
        mesh.callback(file.rename(file.with_name("hidden")).rename, file)
    agent, target = mesh.agent(), mesh.target(device=FAR_ENDS, prepare=as_nobody(mesh.url))

    nics = {nic["name"]: nic for nic in agent.get_resource(target.alias)["nics"]}

    assert (nics["rxe1"]["health"], nics["rxe3"]["health"]) == ("AVAILABLE", "UNAVAILABLE")
    assert re.search(reason, nics["rxe3"]["reason"])
    assert_round_trip(agent, target)
