"""Staging under pressure: many peers, large messages, and no room for its own buffers."""

import numpy as np
import pytest

import meshrdma
from tests.rdma import shim
from tests.rdma.guest.accounts import as_nobody
from tests.rdma.guest.traffic import KIB, MIB, assert_round_trip, read_whole
from tests.support.mesh import random_bytes
from tests.support.waiting import DEADLINE


def test_many_peers_stage_from_an_owner_that_has_pinned_all_that_it_may(mesh):
    owner = mesh.target(prepare=as_nobody(mesh.url, 8 * MIB))
    readers = [mesh.agent() for _ in range(8)]
    for index in range(8):
        owner.register(str(index), MIB - 16 * KIB)
        readers[0].get_handle(str(index), owner.alias)
    expected = owner.register("large", 9 * MIB)[: 64 * KIB]

    reads = [it.remote(owner.alias, "large")[: 64 * KIB].read() for it in readers]

    assert np.array_equal([it.wait(DEADLINE) for it in reads], [expected] * len(readers))


def test_under_dockers_limit_the_queues_of_eight_nics_leave_room_for_the_pipes(mesh):
    become_nobody = as_nobody(mesh.url, 8 * MIB)

    def prepare(it):
        shim.install()(it)
        become_nobody(it)

    agent, target = mesh.agent(), mesh.target(prepare=prepare)

    assert_round_trip(agent, target)

    queue_pairs = 8 * (4 + 2)  # At 400 Gb/s, set-up makes four lanes and two pipes on each rail.
    assert 0 < queue_pairs * target.run(lambda it: it.shim.seen().queue_bytes) <= 2 * MIB


def test_a_large_message_survives_the_change_of_link(mesh):
    receiver, sender = mesh.agent(), mesh.target(prepare=as_nobody(mesh.url, 2 * MIB))
    landing = np.zeros(MIB + KIB, np.uint8)
    receiving = receiver.recv(sender.alias, landing)

    def send(it, peer):
        it.agent.send(peer, random_bytes(MIB + KIB, 0)).wait(DEADLINE)

    sender.run(send, receiver.alias)

    receiving.wait(DEADLINE)
    assert np.array_equal(landing, random_bytes(MIB + KIB, 0))


def test_without_room_for_the_pipes_the_next_transport_is_used(mesh):
    both = ["rdma", "tcp"]
    agent = mesh.agent(transports=both)
    target = mesh.target(transports=both, prepare=as_nobody(mesh.url, 16 * KIB))
    connection = agent.connect_to(target.alias).wait(DEADLINE)
    assert connection.transport == "rdma"

    assert_round_trip(agent, target)

    assert connection.transport == "tcp"
    assert "ulimit -l" in connection.passed_over["rdma"]


def test_with_no_other_transport_only_the_transfer_that_needs_the_pipes_fails(mesh):
    agent, target = mesh.agent(), mesh.target(prepare=as_nobody(mesh.url, 16 * KIB))
    target.register("large", MIB)
    with pytest.raises(meshrdma.TransportUnavailable, match="ulimit -l"):
        read_whole(agent, target.alias, "large", MIB)
    target.run(lambda it: it.agent.unregister_memory_region("large"))

    expected = target.register("small", 8)
    assert np.array_equal(read_whole(agent, target.alias, "small", 8), expected)
