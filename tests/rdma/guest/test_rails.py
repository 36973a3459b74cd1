"""A link spreads its transfers over the two cables."""

import numpy as np
import pytest

import meshrdma
from meshrdma._transports.rdma import devices
from tests.rdma.guest.network import FAR_ENDS, FIRST, NEAR_ENDS, SECOND, bytes_carried
from tests.rdma.guest.traffic import KIB, MIB, assert_round_trip, read_whole
from tests.support.waiting import DEADLINE, eventually


def shares_of_a_read(agent, target, size):
    """Return the fraction of a verified read that each cable carried."""
    expected = target.register("data", size)
    agent.get_handle("data", target.alias)
    before = {cable: bytes_carried(cable) for cable in (FIRST, SECOND)}
    assert np.array_equal(read_whole(agent, target.alias, "data", size), expected)
    return {cable: (bytes_carried(cable) - before[cable]) / size for cable in before}


def test_both_cables_carry_a_large_transfer(mesh):
    agent, target = mesh.agent(device=NEAR_ENDS), mesh.target(device=FAR_ENDS)
    shares = shares_of_a_read(agent, target, 12 * MIB)
    assert sorted(agent.query_connection(target.alias).rails) == [FIRST, SECOND]
    assert min(shares.values()) > 0.1


def test_both_cables_carry_a_transfer_of_many_pieces_that_is_less_than_a_slice(mesh):
    agent, target = mesh.agent(device=NEAR_ENDS), mesh.target(device=FAR_ENDS)
    expected = target.register("data", 256 * KIB).reshape(64, -1)[:, : 2 * KIB]
    remote = agent.remote(target.alias, "data").view(64, -1)[:, : 2 * KIB]
    landing = np.zeros(expected.shape, np.uint8)
    agent.register_tensor("landing", landing)

    def was_shared():  # A lane that is quick may take the other's share too.
        before = {cable: bytes_carried(cable) for cable in (FIRST, SECOND)}
        remote.read(landing).wait(DEADLINE)
        return all(bytes_carried(cable) - before[cable] > 32 * KIB for cable in before)

    eventually(was_shared, "a read that uses both cables")
    assert np.array_equal(landing, expected)


def test_nics_are_paired_by_subnet_whatever_their_order(mesh):
    agent, target = mesh.agent(device=NEAR_ENDS), mesh.target(device=FAR_ENDS[::-1])
    connection = agent.connect_to(target.alias).wait(DEADLINE)
    assert (sorted(connection.rails), connection.note) == ([FIRST, SECOND], None)


@pytest.mark.parametrize(("near", "far"), [(FIRST, SECOND), (SECOND, FIRST)], ids=NEAR_ENDS)
def test_the_nic_on_the_memorys_numa_node_is_preferred(mesh, monkeypatch, near, far):
    # All of the guest's memory is on node 0.
    monkeypatch.setattr(devices, "_numa_node", lambda name: 0 if name in near else 1)
    agent, target = mesh.agent(device=NEAR_ENDS), mesh.target(device=FAR_ENDS)
    shares = shares_of_a_read(agent, target, 4 * MIB)
    assert len(agent.query_connection(target.alias).rails) == 2
    assert shares[near] >= 1
    assert shares[far] < 0.01


def test_a_pair_that_fails_its_probe_carries_no_data_and_is_named(mesh, network):
    network.lose(FIRST, 100)
    agent, target = mesh.agent(device=NEAR_ENDS), mesh.target(device=FAR_ENDS)

    connection = agent.connect_to(target.alias).wait(DEADLINE)

    assert connection.rails == [SECOND]
    assert "rxe0 to rxe1" in connection.note
    assert_round_trip(agent, target, 2 * MIB + KIB)


def test_with_no_working_pair_the_error_names_both_nics(mesh, network):
    network.lose(FIRST, 100)
    agent, target = mesh.agent(), mesh.target()
    with pytest.raises(meshrdma.TransportUnavailable, match="rxe0 to rxe1"):
        agent.connect_to(target.alias).wait(DEADLINE)
