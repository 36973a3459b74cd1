"""A peer that takes long to pin its memory is not frozen, and nothing may treat it so."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import meshrdma
from meshrdma._testing import Hooks
from tests.rdma import shim
from tests.rdma.guest.traffic import KIB
from tests.support.mesh import random_bytes
from tests.support.waiting import DEADLINE, eventually

SIZE = 96 * KIB
SHORT_TIMEOUT = 4


def start_write(it, peer):
    """Leave another thread in the middle of pinning the source of a write."""
    source = it.agent.register_tensor("source", random_bytes(SIZE, 0))
    inbox = it.agent.get_handle("inbox", peer)
    it.shim.hold_pinning(SIZE)
    it.pool = ThreadPoolExecutor()
    it.write = it.pool.submit(it.agent.write, peer, [(source, inbox, 0, 0, SIZE)])
    eventually(lambda: it.shim.seen().pinnings_held or it.write.done(), "the pinning")
    assert not it.write.done(), it.write.result()


def amid_pinning(mesh, **options):
    owner, writer = mesh.agent(), mesh.target(prepare=shim.install(), **options)
    owner.register_tensor("inbox", inbox := np.zeros(SIZE, np.uint8))
    writer.run(start_write, owner.alias)
    return owner, writer, inbox


def link_of(agent, peer):
    return Hooks(agent).peers()[peer.alias].link


def test_a_peer_lets_go_of_a_region_while_it_pins(mesh):
    owner, writer, inbox = amid_pinning(mesh)
    link = link_of(owner, writer)

    owner.unregister_memory_region("inbox")

    assert link_of(owner, writer) == link
    writer.run(lambda it: it.shim.resume_pinning())
    with pytest.raises(meshrdma.StaleRegion):
        writer.run(lambda it: it.write.result(DEADLINE).wait(DEADLINE))
    assert not inbox.any()


def test_a_transfer_starts_by_itself_on_a_link_that_came_while_it_pinned(mesh):
    owner, writer, inbox = amid_pinning(mesh)
    old, peer = link_of(owner, writer).id, owner.alias
    Hooks(owner).replace_link(writer.alias)
    eventually(lambda: (it := link_of(owner, writer)) and it.id != old, "the new link")
    writer.run(lambda it: it.agent.notify(peer, b"linked").wait(DEADLINE))

    writer.run(lambda it: it.shim.resume_pinning())

    eventually(lambda: np.array_equal(inbox, random_bytes(SIZE, 0)), "the write", DEADLINE / 4)


def outlast_the_timeouts(it, call):
    """Make the call, and let the pinning end only after the call's own limit has passed."""
    called, until = it.pool.submit(call, it.agent), time.monotonic() + 2 * SHORT_TIMEOUT + 1
    eventually(lambda: called.done() or time.monotonic() > until, "the end of the limit")
    it.shim.resume_pinning()
    called.result(DEADLINE)


@pytest.mark.slow_in_guest
def test_unregistering_waits_for_the_regions_own_pinning(mesh):
    _, writer, _ = amid_pinning(mesh, timeout=SHORT_TIMEOUT)

    writer.run(outlast_the_timeouts, lambda agent: agent.unregister_memory_region("source"))

    assert writer.run(lambda it: Hooks(it.agent).regions()) == []


@pytest.mark.slow_in_guest
def test_a_shutdown_delivers_a_write_that_is_still_pinning(mesh):
    _, writer, inbox = amid_pinning(mesh, timeout=SHORT_TIMEOUT)

    writer.run(outlast_the_timeouts, lambda agent: agent.shutdown())

    assert np.array_equal(inbox, random_bytes(SIZE, 0))


@pytest.mark.slow_in_guest
def test_a_wait_for_a_link_says_that_the_peer_is_pinning(mesh):
    both = ["rdma", "tcp"]
    agent = mesh.agent(transports=both)
    owner = mesh.target(prepare=shim.install(), transports=both)
    owner.register("data", SIZE)
    agent.connect_to(owner.alias, transport="tcp").wait(DEADLINE)
    agent.get_handle("data", owner.alias)
    owner.run(lambda it: it.shim.hold_pinning(SIZE))
    connection = agent.connect_to(owner.alias, transport="rdma")

    def blames_pinning():
        with pytest.raises(meshrdma.ConnectTimeout) as raised:
            connection.wait(0.1)
        return "pinning" in str(raised.value)

    eventually(blames_pinning, "the true cause")
    owner.run(lambda it: it.shim.resume_pinning())
    assert connection.wait(DEADLINE).transport == "rdma"
