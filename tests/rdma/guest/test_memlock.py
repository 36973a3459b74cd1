"""Memory that a NIC cannot pin is staged, and the connection says why."""

import tempfile

import numpy as np
import pytest

import meshrdma
from tests.rdma.guest import resources
from tests.rdma.guest.accounts import as_nobody
from tests.rdma.guest.network import FAR_ENDS, NEAR_ENDS
from tests.rdma.guest.traffic import KIB, MIB, assert_round_trip, read_whole
from tests.support.mesh import random_bytes
from tests.support.waiting import DEADLINE


def note_of(agent, peer):
    return agent.connect_to(peer).wait(DEADLINE).note


def assert_explains(note, limit, size):
    for fact in (f"RLIMIT_MEMLOCK is {limit} bytes", f"{size} bytes", "ulimit -l"):
        assert fact in note


def test_a_region_that_fits_one_rail_but_not_two_is_pinned_on_neither_and_staged(mesh):
    limit, size = MIB, 384 * KIB
    agent = mesh.agent(device=NEAR_ENDS)
    target = mesh.target(device=FAR_ENDS, prepare=as_nobody(mesh.url, limit))
    assert len(agent.connect_to(target.alias).wait(DEADLINE).rails) == 2
    before = [resources.count(device) for device in FAR_ENDS]
    target.register("large", size)
    agent.get_handle("large", target.alias)
    assert [resources.count(device) for device in FAR_ENDS] == before

    assert_round_trip(agent, target, size)

    assert_explains(note_of(agent, target.alias), limit, size)
    assert_explains(target.run(lambda it, peer: note_of(it.agent, peer), agent.alias), limit, size)


def test_local_memory_beyond_the_limit_is_staged_whether_registered_or_not(mesh):
    owner, size = mesh.agent(), 96 * KIB
    owner.register_tensor("data", data := random_bytes(size, 0))
    reader = mesh.target(prepare=as_nobody(mesh.url, 64 * KIB))

    def use(it, peer):
        remote = it.agent.remote(peer, "data")
        # The first of these would use the bounce buffer, which does not fit either.
        found = [remote[:KIB].read().wait(DEADLINE), remote.read().wait(DEADLINE)]
        found.append(read_whole(it.agent, peer, "data", size))
        remote.write(random_bytes(size, 1)).wait(DEADLINE)
        return found, note_of(it.agent, peer)

    (small, *whole), note = reader.run(use, owner.alias)

    assert np.array_equal(small, random_bytes(size, 0)[:KIB])
    assert np.array_equal(whole, [random_bytes(size, 0)] * 2)
    assert np.array_equal(data, random_bytes(size, 1))
    assert "ulimit -l" in note


def test_a_read_only_mapping_is_served(mesh):
    owner, reader, expected = mesh.agent(), mesh.agent(device="rxe1"), random_bytes(96 * KIB, 0)
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        expected.tofile(file.name)
        owner.register_tensor("file", np.memmap(file.name, np.uint8, "r"), access="r")
        assert np.array_equal(reader.remote(owner.alias, "file").read().wait(DEADLINE), expected)


def test_a_limit_too_low_to_use_a_device_is_named_at_start_up(mesh):
    with pytest.raises(meshrdma.TransportUnavailable, match=r"RLIMIT_MEMLOCK is 0 .*ulimit -l"):
        mesh.target(prepare=as_nobody(mesh.url, 0))
