"""A link gives back all the verbs objects that it takes from the kernel."""

import os

import pytest

from meshrdma._transports.rdma import tuning
from tests.rdma.guest import resources
from tests.rdma.guest.network import FIRST
from tests.rdma.guest.traffic import KIB, MIB, assert_round_trip, read_whole
from tests.support.waiting import DEADLINE


@pytest.mark.parametrize("qp_num", [1, 5])
def test_qp_num_makes_that_many_queue_pairs_and_shutdown_leaves_nothing(mesh, qp_num):
    before = {device: resources.count(device) for device in FIRST}
    descriptors = resources.verbs_descriptors(os.getpid())
    agent, target = mesh.agent(), mesh.target()
    agent.connect_to(target.alias, qp_num=qp_num).wait(DEADLINE)
    assert_round_trip(agent, target, 2 * MIB)
    for device in FIRST:
        assert resources.count(device)["qp"] == before[device]["qp"] + qp_num
    assert resources.verbs_descriptors(target.pid)

    agent.shutdown()
    target.run(lambda it: it.agent.shutdown())

    assert {device: resources.count(device) for device in FIRST} == before
    assert resources.verbs_descriptors(os.getpid()) == descriptors
    assert resources.verbs_descriptors(target.pid) == []


@pytest.mark.parametrize(("variable", "qp_num", "expected"), [("", 1, 4), ("", 2, 2), ("1", 1, 1)])
def test_the_faster_nic_sets_the_number_of_queue_pairs_unless_one_is_given(
    mesh, monkeypatch, variable, qp_num, expected
):
    monkeypatch.setattr(tuning, "width_to_fill", lambda device, _: 4 if device == "rxe0" else 1)
    monkeypatch.setenv("MESHRDMA_QP_NUM", variable)
    before = resources.count("rxe0")["qp"]
    mesh.agent().connect_to(mesh.agent(device="rxe1").alias, qp_num=qp_num).wait(DEADLINE)
    assert resources.count("rxe0")["qp"] == before + expected


def test_a_region_has_an_mr_only_from_its_first_use_until_it_is_unregistered(mesh):
    agent, target = mesh.agent(), mesh.target()
    agent.connect_to(target.alias).wait(DEADLINE)
    idle = resources.count("rxe1")["mr"]

    target.register("data", KIB)
    assert resources.count("rxe1")["mr"] == idle
    read_whole(agent, target.alias, "data", KIB)
    assert resources.count("rxe1")["mr"] == idle + 1
    target.run(lambda it: it.agent.unregister_memory_region("data"))
    assert resources.count("rxe1")["mr"] == idle


def test_the_queue_pairs_to_a_killed_peer_are_destroyed(mesh):
    agent, target = mesh.agent(), mesh.target()
    unlinked = resources.count("rxe0")
    agent.connect_to(target.alias, qp_num=2).wait(DEADLINE)
    assert resources.count("rxe0") != unlinked

    target.kill()

    resources.await_count("rxe0", unlinked)
