"""Cables that lose packets, or are pulled while transfers run."""

import numpy as np
import pytest

import meshrdma
from tests.rdma.guest.network import (
    FAR_ENDS,
    FIRST,
    NEAR_ENDS,
    SECOND,
    bytes_carried,
    packets_lost,
)
from tests.rdma.guest.traffic import KIB, MIB, assert_round_trip
from tests.support.mesh import random_bytes
from tests.support.waiting import DEADLINE, eventually

SLOTS = 12


@pytest.fixture(autouse=True)
def _short_ack_timeout(monkeypatch):
    """A lost packet is sent again after 0.27 s, and a dead path is given up after 2 s."""
    monkeypatch.setenv("MESHRDMA_ACK_TIMEOUT", "16")


def unplug_amid_transfers(agent, target, network):
    """Pull the first cable. Some reads or writes must fail, and all must end with no wrong byte."""
    theirs, ours = target.register("source", MIB, seed=3), random_bytes(MIB, seed=4)
    inbox = np.zeros((SLOTS, MIB), np.uint8)
    agent.register_tensors({"source": ours, "inbox": inbox})

    def open_inbox(it):
        it.tensors["inbox"] = np.zeros((SLOTS, MIB), np.uint8)
        it.agent.register_tensor("inbox", it.tensors["inbox"])

    target.run(open_inbox)
    reads, writes = [], []
    # The allowance is less than the cable's share of the writes, so that they cannot finish before
    # it is pulled.
    with network.throttle(FIRST[0], 3 * MIB):
        before = bytes_carried(FIRST)
        for at in range(0, SLOTS * MIB, MIB):
            reads.append(agent.read(target.alias, [("inbox", "source", at, 0, MIB)]))
            writes.append(agent.write(target.alias, [("source", "inbox", 0, at, MIB)]))
        eventually(lambda: bytes_carried(FIRST) - before > 2 * MIB, "traffic on the cable")
        network.unplug(FIRST)

    _, pending = meshrdma.wait(reads + writes, DEADLINE)
    assert not pending
    for transfers, source, slots in (
        (reads, theirs, inbox),
        (writes, ours, target.contents("inbox")),
    ):
        for transfer, slot in zip(transfers, slots, strict=True):
            if transfer.exception() is None:
                assert np.array_equal(slot, source)
            else:
                assert isinstance(transfer.exception(), meshrdma.PeerUnavailable)
                assert ((slot == source) | (slot == 0)).all()
    assert any(transfer.exception() for transfer in reads + writes)


def test_lost_packets_cost_no_byte(mesh, network):
    agent, target = mesh.agent(), mesh.target()
    agent.connect_to(target.alias).wait(DEADLINE)
    network.lose(FIRST, 1)

    def enough_were_lost():
        assert_round_trip(agent, target, 256 * KIB)
        return packets_lost(FIRST) >= 5

    eventually(enough_were_lost, "the loss of five packets")


def test_by_default_a_transfer_outlasts_seconds_of_congestion(mesh, network, monkeypatch):
    monkeypatch.delenv("MESHRDMA_ACK_TIMEOUT")
    agent, target = mesh.agent(), mesh.target()
    expected = target.register("data", 8)
    remote = agent.remote(target.alias, "data")
    network.delay("rxe0", 3)
    assert np.array_equal(remote.read().wait(DEADLINE), expected)


def test_a_link_carries_on_over_its_other_rail_and_takes_the_first_back(mesh, network):
    agent, target = mesh.agent(device=NEAR_ENDS), mesh.target(device=FAR_ENDS)
    connection = agent.connect_to(target.alias).wait(DEADLINE)

    unplug_amid_transfers(agent, target, network)

    eventually(lambda: connection.rails == [SECOND], "the move to the second rail")
    assert_round_trip(agent, target)

    network.plug_in(FIRST)

    eventually(lambda: sorted(connection.rails) == [FIRST, SECOND], "the first rail's return")
    before = bytes_carried(FIRST)
    assert_round_trip(agent, target, 4 * MIB)
    assert bytes_carried(FIRST) - before > 256 * KIB


def test_without_its_last_rail_a_link_moves_to_tcp_says_why_and_returns(mesh, network):
    agent, target = mesh.agent(transports=["rdma", "tcp"]), mesh.target(transports=["rdma", "tcp"])
    connection = agent.connect_to(target.alias).wait(DEADLINE)
    assert connection.transport == "rdma"

    unplug_amid_transfers(agent, target, network)

    eventually(lambda: connection.transport == "tcp", "the move to tcp")
    assert any(device in connection.passed_over["rdma"] for device in FIRST)
    assert_round_trip(agent, target)

    network.plug_in(FIRST)

    eventually(lambda: connection.transport == "rdma", "the return to rdma")
    assert "rdma" not in connection.passed_over
    assert_round_trip(agent, target)


def test_where_tcp_is_not_allowed_transfers_fail_until_the_cable_is_back(mesh, network):
    agent, target = mesh.agent(), mesh.target()
    connection = agent.connect_to(target.alias).wait(DEADLINE)

    unplug_amid_transfers(agent, target, network)

    assert not connection.is_connected()
    network.plug_in(FIRST)
    eventually(connection.is_connected, "the link's return")
    assert_round_trip(agent, target)


def test_a_silent_rail_whose_ports_stay_up_is_named_and_left_out_until_it_answers(mesh, network):
    agent, target = mesh.agent(device=NEAR_ENDS), mesh.target(device=FAR_ENDS)
    connection = agent.connect_to(target.alias).wait(DEADLINE)
    network.lose(SECOND, 100)

    with pytest.raises(meshrdma.PeerUnavailable, match=r"rxe2 to rxe3.*MESHRDMA_ACK_TIMEOUT"):
        assert_round_trip(agent, target, 8 * MIB)

    eventually(lambda: connection.rails == [FIRST], "the move to the first rail")
    assert_round_trip(agent, target)

    network.close()  # No event announces the end of the packet loss.

    eventually(lambda: sorted(connection.rails) == [FIRST, SECOND], "the second rail's return")
    assert_round_trip(agent, target, 2 * MIB)


def test_a_port_going_down_and_up_reaches_the_control_plane(mesh, network):
    alias, observer = mesh.agent().alias, mesh.agent(device="rxe2")

    def health():
        return {nic["name"]: nic["health"] for nic in observer.get_resource(alias)["nics"]}["rxe0"]

    network.unplug(FIRST)
    eventually(lambda: health() == "UNAVAILABLE", "the report of the dead port")
    network.plug_in(FIRST)
    eventually(lambda: health() == "AVAILABLE", "the report of the live port")


@pytest.mark.parametrize("op", ["read", "write"])
def test_a_repeated_request_does_not_outlive_its_region(mesh, network, op):
    """A request that is slow is sent again, and its copy arrives after the transfer is done."""
    agent, target = mesh.agent(), mesh.target()
    expected = target.register("lasting", 8)
    target.register("brief", 8)
    lasting, brief = agent.remote(target.alias, ["lasting", "brief"])
    network.delay("rxe0", 0.7)  # This is longer than two acknowledgement timeouts.
    getattr(brief, op)(np.zeros(8, np.uint8)).wait(DEADLINE)
    target.run(lambda it: it.agent.unregister_memory_region("brief"))
    assert np.array_equal(lasting.read().wait(DEADLINE), expected)
