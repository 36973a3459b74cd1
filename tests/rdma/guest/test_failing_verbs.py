"""Each verbs call fails in turn. That raises or the link heals, with no crash and no leak."""

import contextlib
import logging.handlers
import os
import re

import numpy as np
import pytest

import meshrdma
from tests.rdma import shim
from tests.rdma.guest import resources
from tests.rdma.guest.network import FIRST
from tests.rdma.guest.traffic import KIB, read_from, read_whole
from tests.support.mesh import Mesh, Target, random_bytes
from tests.support.waiting import DEADLINE, eventually

SIZE = 96 * KIB


@pytest.fixture(scope="module")
def shared_mesh(ctrl_url):
    with Mesh(ctrl_url, "rdma") as mesh:
        yield mesh


@pytest.fixture(scope="module")
def owner(shared_mesh):
    """A healthy peer, which must survive all that happens to the others."""
    owner = shared_mesh.target()
    owner.register("data", SIZE)
    return owner


@pytest.fixture
def victim(owner):
    """A process on rxe0 behind the shim. Afterwards nothing of it may be left at either end."""
    before = resources.count("rxe0")
    victim = Target()
    try:
        victim.run(shim.install(region_bytes=SIZE // 3))
        yield victim
        assert victim.run(lambda it: it.shim.seen().faults), "the call was never made"
        victim.run(lambda it: it.agent.shutdown())
        # A worker that was probing for the next link keeps its queue pairs until the probe ends.
        eventually(lambda: resources.count("rxe0") == before, "the victim's clean-up")
        eventually(lambda: not resources.verbs_descriptors(victim.pid), "the closing of its files")
        eventually(lambda: resources.count("rxe1")["qp"] == before["qp"], "the owner's clean-up")
    finally:
        victim.kill()


@pytest.fixture
def start(shared_mesh, victim):
    options = {"scope": shared_mesh.scope, "transports": ["rdma"], "device": "rxe0"}
    return lambda: victim.start(shared_mesh.url, None, options)


def assert_can_read(victim, owner):
    assert np.array_equal(read_from(victim, owner, "data", SIZE), random_bytes(SIZE, 0))


def connect(it, peer):
    it.agent.connect_to(peer).wait(DEADLINE)


@pytest.mark.parametrize(
    "call",
    [
        "ibv_get_device_list",
        "ibv_open_device",
        "ibv_query_device",
        "ibv_alloc_pd",
        "ibv_reg_mr",
        "ibv_query_port",
        "ibv_query_gid_ex",
    ],
)
def test_a_failure_in_opening_the_device_is_raised_at_start_up(victim, start, call):
    victim.run(lambda it: it.shim.fail(call))
    # Without a list there is no device to attribute the failure to.
    culprit = "libibverbs" if call == "ibv_get_device_list" else call
    with pytest.raises(meshrdma.TransportUnavailable, match=f"rxe0.*{culprit}"):
        start()
    assert resources.verbs_descriptors(victim.pid) == []

    victim.run(lambda it: it.shim.stop_failing())
    start()


@pytest.mark.parametrize(
    ("call", "after"),
    [
        ("ibv_create_comp_channel", 0),
        ("ibv_create_cq", 0),
        ("ibv_create_qp", 0),
        ("ibv_query_port", 0),
        ("ibv_query_gid", 0),
        pytest.param("ibv_modify_qp", 0, id="ibv_modify_qp-INIT"),
        pytest.param("ibv_modify_qp", 1, id="ibv_modify_qp-RTR"),
        pytest.param("ibv_modify_qp", 2, id="ibv_modify_qp-RTS"),
        ("ibv_post_send", 0),
        ("ibv_req_notify_cq", 0),
        ("ibv_poll_cq", 0),
    ],
)
def test_a_failure_in_making_a_link_is_raised_and_the_next_attempt_works(
    victim, start, owner, call, after
):
    start()
    victim.run(lambda it: it.shim.fail(call, after=after))
    with pytest.raises(meshrdma.TransportUnavailable, match=f"{call}.*Input/output error"):
        victim.run(connect, owner.alias)

    victim.run(lambda it: it.shim.stop_failing())
    victim.run(connect, owner.alias)
    assert_can_read(victim, owner)


def test_a_failure_in_registering_a_regions_last_chunk_releases_the_others(victim, start, owner):
    start()
    victim.run(connect, owner.alias)
    before = resources.count("rxe0")
    victim.run(lambda it: it.shim.fail("ibv_reg_mr", after=2, times=1))

    assert_can_read(victim, owner)

    note = victim.run(lambda it, peer: it.agent.connect_to(peer).wait(DEADLINE).note, owner.alias)
    assert f"ibv_reg_mr of the {SIZE} bytes of 'landing' on rxe0" in note
    assert resources.count("rxe0")["mr"] == before["mr"] + 2  # Each pipe has one.


@pytest.mark.parametrize(
    "call", ["ibv_post_send", "ibv_poll_cq", "ibv_req_notify_cq", "ibv_get_cq_event"]
)
def test_a_failure_under_traffic_gives_no_wrong_byte_and_the_link_heals(victim, start, owner, call):
    start()
    assert_can_read(victim, owner)

    def read_until_it_fails(it, peer):
        def has_failed():
            with contextlib.suppress(meshrdma.PeerUnavailable):
                landed = read_whole(it.agent, peer, "data", SIZE)
                assert np.array_equal(landed, random_bytes(SIZE, 0))
            return it.shim.seen().faults

        it.shim.fail(call, times=1)
        eventually(has_failed, f"a call of {call}")

    victim.run(read_until_it_fails, owner.alias)

    assert_can_read(victim, owner)


def test_a_flushed_transfer_gives_the_fault_of_its_queue_pair(victim, start, owner, network):
    start()
    assert_can_read(victim, owner)
    victim.run(lambda it: it.shim.fail("queue pair", times=1))
    network.add_address("rxe0", "203.0.113.9/32")  # This makes the agent read the device's events.
    eventually(lambda: victim.run(lambda it: it.shim.seen().faults), "the queue pair's fault")

    with pytest.raises(meshrdma.PeerUnavailable, match=r"flushed.*access violation"):
        assert_can_read(victim, owner)


def start_staging(victim, owner):
    """Return a function that reads through a pipe, as the NIC has refused the destination."""
    victim.run(connect, owner.alias)
    victim.run(lambda it: it.shim.fail("ibv_reg_mr", times=1))
    assert_can_read(victim, owner)
    pieces, peer = [("landing", "data", 0, 0, SIZE)], owner.alias
    return lambda: victim.run(lambda it: it.agent.read(peer, pieces).wait(DEADLINE))


def test_a_pipe_on_a_silent_path_names_the_rail_and_the_remedy(victim, start, owner, network):
    victim.run(lambda it: os.environ.update(MESHRDMA_ACK_TIMEOUT="16"))
    start()
    read = start_staging(victim, owner)
    network.lose(FIRST, 100)

    with pytest.raises(meshrdma.PeerUnavailable, match=r"rxe0 to rxe1.*MESHRDMA_ACK_TIMEOUT"):
        read()


def test_a_flushed_pipe_gives_the_fault_of_its_queue_pair(victim, start, owner, network):
    def record_log(it):
        it.log = logging.handlers.BufferingHandler(1000)
        logging.getLogger("meshrdma").addHandler(it.log)
        logging.getLogger("meshrdma").setLevel(logging.INFO)

    def losses(it):
        return [text for line in it.log.buffer if "lost the link" in (text := line.getMessage())]

    start()
    read = start_staging(victim, owner)
    victim.run(record_log)
    victim.run(lambda it: it.shim.fail("last queue pair", times=1))
    network.add_address("rxe0", "203.0.113.9/32")

    def has_lost_the_link():
        with contextlib.suppress(meshrdma.PeerUnavailable):
            read()  # Which of the two pipes was made last depends on who dialled.
        return victim.run(losses)

    eventually(has_lost_the_link, "the loss of the link")
    assert re.search("rxe0 to rxe1.*access violation", victim.run(losses)[0])


def test_failures_in_tearing_down_do_not_stop_the_rest(victim, start, owner):
    calls = ["ibv_modify_qp", "ibv_destroy_qp", "ibv_destroy_cq", "ibv_destroy_comp_channel"]
    for call in [*calls, "ibv_dereg_mr", "ibv_dealloc_pd", "ibv_close_device"]:
        start()
        assert_can_read(victim, owner)

        def shut_down(it, call=call):
            before = it.shim.seen().faults
            it.shim.fail(call)
            it.agent.shutdown()
            it.shim.stop_failing()
            return it.shim.seen().faults - before

        assert victim.run(shut_down), f"{call} was never called"
        assert resources.verbs_descriptors(victim.pid) == [], f"after {call} failed"
