"""An ordinary user with a low RLIMIT_MEMLOCK gets an error that explains the limit."""

import numpy as np
import pytest

import meshrdma
from tests.rdma.guest import resources
from tests.rdma.guest.accounts import as_nobody
from tests.rdma.guest.network import FAR_ENDS, NEAR_ENDS
from tests.rdma.guest.traffic import KIB, MIB, assert_round_trip, read_from
from tests.support.waiting import DEADLINE


def assert_explains(error, limit, size):
    for fact in (f"RLIMIT_MEMLOCK is {limit} bytes", f"{size} bytes", "ulimit -l"):
        assert fact in str(error)


@pytest.mark.parametrize("limit", [64 * KIB, 8 * MIB])
def test_a_region_that_fits_one_rail_but_not_two_is_refused_and_registered_on_neither(mesh, limit):
    agent = mesh.agent(device=NEAR_ENDS)
    target = mesh.target(device=FAR_ENDS, prepare=as_nobody(mesh.url, limit))
    assert len(agent.connect_to(target.alias).wait(DEADLINE).rails) == 2
    before = [resources.count(device) for device in FAR_ENDS]
    size = limit * 5 // 8
    target.register("large", size)

    with pytest.raises(meshrdma.RegistrationError) as refusal:
        agent.get_handle("large", target.alias)

    assert_explains(refusal.value, limit, size)
    assert [resources.count(device) for device in FAR_ENDS] == before
    assert_round_trip(agent, target, limit // 4)


def test_a_local_buffer_beyond_the_limit_fails_its_transfer_and_no_other(mesh):
    owner = mesh.target()
    expected = owner.register("data", MIB)
    reader = mesh.target(device="rxe0", prepare=as_nobody(mesh.url, 64 * KIB))

    with pytest.raises(meshrdma.RegistrationError) as refusal:
        read_from(reader, owner, "data", MIB)

    assert_explains(refusal.value, 64 * KIB, MIB)
    assert np.array_equal(read_from(reader, owner, "data", KIB), expected[:KIB])


def test_a_limit_too_low_to_use_a_device_is_named_at_start_up(mesh):
    with pytest.raises(meshrdma.TransportUnavailable, match=r"RLIMIT_MEMLOCK is 0 .*ulimit -l"):
        mesh.target(prepare=as_nobody(mesh.url, 0))
