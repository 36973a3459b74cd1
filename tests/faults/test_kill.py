"""Either end is killed by SIGKILL, and perhaps restarts."""

import os
import signal
import socket
import time

import numpy as np
import pytest

import meshrdma
from tests.faults.hammer import POISON, Hammer, register_data
from tests.faults.pair import (
    PROMPTLY,
    SIZE,
    Pair,
    all_unavailable,
    both_ops,
    connect,
    errors_of,
    local_and_tcp,
    only_local,
    within,
)
from tests.support.waiting import DEADLINE, eventually


def test_killing_the_target_fails_every_pending_transfer_once_and_promptly(mesh):
    pair, target, _ = connect(mesh)
    transfers = [pair.endless(op) for op in ("read", "write", "read", "write")]
    pair.await_progress()
    with within(PROMPTLY):
        target.kill()
        assert all_unavailable(errors_of(transfers))


@local_and_tcp
def test_a_death_is_noticed_within_a_tenth_of_a_second(mesh):
    """The best of a few tries counts, because a busy machine can delay any one of them."""
    agent, delays = mesh.agent("initiator"), []
    while min(delays, default=1) > 0.1:
        assert len(delays) < 8, f"the delays were {delays}"
        target = mesh.target()
        target.register("data", SIZE)
        pair = Pair(agent, target.alias)
        transfer = pair.endless("read")
        pair.await_progress()
        start = time.monotonic()
        os.kill(target.pid, signal.SIGKILL)
        assert isinstance(transfer.exception(DEADLINE), meshrdma.PeerUnavailable)
        delays.append(time.monotonic() - start)


@only_local
@both_ops
def test_mapped_memory_does_not_hide_its_owners_death(mesh, op):
    pair, target, _ = connect(mesh, shared=True)
    transfer = pair.endless(op)
    target.kill()
    with within(PROMPTLY):
        assert all_unavailable(errors_of([transfer]))
        with pytest.raises(meshrdma.PeerUnavailable):
            pair.submit(op, length=8).wait(DEADLINE)


@only_local
@both_ops
def test_the_first_tiny_transfer_after_an_owners_death_fails(mesh, op):
    pair, target, _ = connect(mesh, shared=True)
    pair.submit(op, length=8).wait(DEADLINE)
    target.kill()
    with pytest.raises(meshrdma.PeerUnavailable):
        pair.submit(op, length=8).wait(DEADLINE)


@local_and_tcp
def test_a_transfer_to_a_peer_that_is_already_dead_fails_promptly(mesh):
    pair, target, _ = connect(mesh)
    target.kill()
    for _ in range(3):
        with within(PROMPTLY), pytest.raises(meshrdma.PeerUnavailable, match="target"):
            pair.submit("read").wait(DEADLINE)


def test_a_killed_writer_holds_up_neither_unregistering_nor_the_next_peer(mesh):
    owner = mesh.agent("owner")
    memory = register_data(owner)
    Hammer(mesh, "owner", "write").process.kill()
    with within(PROMPTLY):
        owner.unregister_memory_region("data")
    memory[:] = POISON

    register_data(owner)
    Hammer(mesh, "owner", "read", alias="next")
    assert (memory == POISON).all()


def test_after_a_restart_on_the_same_port_old_handles_are_stale_and_names_work(mesh):
    # This keeps other programs off the port during the restart.
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        port = reservation.getsockname()[1]
        first = mesh.target("target", port=port)
        first.register("data", SIZE, seed=1)
        pair = Pair(mesh.agent("initiator"), "target")
        pending = pair.endless("write")
        first.kill()
        second = mesh.target("target", port=port, replace=True)
    expected = second.register("data", SIZE, seed=2)

    assert isinstance(pending.exception(DEADLINE), meshrdma.PeerUnavailable)
    with pytest.raises(meshrdma.StaleRegion):
        pair.submit("write").wait(DEADLINE)
    pair.agent.read("target", [(pair.local.name, "data", 0, 0, SIZE)]).wait(DEADLINE)
    assert np.array_equal(pair.buffer, expected)
    with pytest.raises(meshrdma.StaleRegion):
        pair.submit("read").wait(DEADLINE)


@local_and_tcp
def test_a_declared_connection_follows_its_peer_through_restarts(mesh):
    connection = mesh.agent("survivor").connect_to("target")
    for _ in range(3):
        target = mesh.target("target", replace=True)
        assert connection.wait(DEADLINE).transport == mesh.transport
        target.kill()
        eventually(lambda: not connection.is_connected(), "the link's end")
