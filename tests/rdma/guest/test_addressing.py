"""A queue pair is given the right GID, MTU and priority."""

import numpy as np
import pytest

import meshrdma
from tests.rdma import shim
from tests.rdma.guest.network import FIRST, gid_table
from tests.rdma.guest.traffic import KIB, assert_round_trip, read_from
from tests.support.waiting import DEADLINE, eventually


def port_of(agent):
    (nic,) = agent.get_resource()["nics"]
    (port,) = nic["ports"]
    return port


def test_the_ipv4_gid_beats_the_link_local_one_before_it(mesh):
    assert gid_table("rxe0")[0].is_link_local
    port = port_of(mesh.agent())
    assert (port["gid"], port["gid_type"]) == ("::ffff:192.0.2.1", "RoCE v2")


def test_a_gid_behind_a_hole_and_a_global_ipv6_one_is_chosen_and_carries_data(mesh, network):
    ipv6_index = network.add_address("rxe0", "2001:db8::1/64")
    hole, index = network.move_behind_a_hole("rxe0", "192.0.2.1/24")
    assert gid_table("rxe0")[hole] is None
    assert max(hole, ipv6_index) < index

    agent = mesh.agent()

    assert (port_of(agent)["gid"], port_of(agent)["gid_index"]) == ("::ffff:192.0.2.1", index)
    assert_round_trip(agent, mesh.target())


def test_the_environment_sets_the_gid_priority_and_timeout(mesh, network, monkeypatch):
    index = network.add_address("rxe0", "192.0.2.11/24")
    owner = mesh.target()
    expected = owner.register("data", KIB)
    monkeypatch.setenv("MESHRDMA_GID_INDEX", str(index))
    monkeypatch.setenv("MESHRDMA_SERVICE_LEVEL", "3")
    monkeypatch.setenv("MESHRDMA_TRAFFIC_CLASS", "106")
    monkeypatch.setenv("MESHRDMA_ACK_TIMEOUT", "18")
    reader = mesh.target(device="rxe0", prepare=shim.install())

    assert np.array_equal(read_from(reader, owner, "data", KIB), expected)

    port, seen = reader.run(lambda it: (port_of(it.agent), it.shim.seen()))
    assert (port["gid"], port["gid_index"]) == ("::ffff:192.0.2.11", index)
    assert (seen.gid_index, seen.service_level, seen.traffic_class) == (index, 3, 106)
    assert seen.ack_timeout == 18


def test_an_override_that_names_a_hole_is_refused_by_name(mesh, monkeypatch):
    hole = gid_table("rxe0").index(None)
    monkeypatch.setenv("MESHRDMA_GID_INDEX", str(hole))
    with pytest.raises(meshrdma.TransportUnavailable, match=f"rxe0.*MESHRDMA_GID_INDEX={hole}"):
        mesh.agent()


@pytest.mark.parametrize("narrow", ["rxe0", "rxe1"])
def test_ports_with_unequal_mtus_both_use_the_smaller(mesh, network, narrow):
    network.set_mtu(narrow, 1500)  # The cable now drops larger packets.
    agent, target = mesh.agent(), mesh.target(prepare=shim.install())

    assert_round_trip(agent, target)

    mtus = {"rxe0": port_of(agent)["mtu"], "rxe1": target.run(lambda it: port_of(it.agent)["mtu"])}
    assert mtus == {"rxe0": 4096, "rxe1": 4096, narrow: 1024}
    assert target.run(lambda it: it.shim.seen().path_mtu) == 1024


def test_a_path_narrower_than_its_ports_is_used_at_its_own_mtu_until_it_widens(mesh, network):
    network.narrow("rxe1", 1600)
    agent, target = mesh.agent(), mesh.target()
    connection = agent.connect_to(target.alias).wait(DEADLINE)

    assert "rxe0 to rxe1 uses an MTU of 1024 and not 4096" in connection.note
    assert_round_trip(agent, target, 16 * KIB)

    network.close()
    eventually(lambda: connection.is_connected() and not connection.note, "the full MTU")


def test_where_the_best_gids_do_not_answer_others_are_used(mesh, network):
    network.add_address("rxe0", "203.0.113.1/24")
    network.add_address("rxe1", "203.0.113.2/24")
    network.block("192.0.2.0/24")
    agent, target = mesh.agent(), mesh.target()
    connection = agent.connect_to(target.alias).wait(DEADLINE)

    assert connection.rails == [FIRST]
    assert "::ffff:203.0.113.1 and ::ffff:203.0.113.2 answer" in connection.note
    assert_round_trip(agent, target, 16 * KIB)
