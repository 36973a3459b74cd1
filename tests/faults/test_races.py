"""Unregistering, disconnecting and cancelling while bytes are moving."""

import gc
import random
import time

import pytest

import meshrdma
from tests.faults.hammer import POISON, Hammer, register_data
from tests.faults.pair import PROMPTLY, both_ops, connect, errors_of, local_and_tcp, within
from tests.support.waiting import DEADLINE, IN_LAB

ROUNDS = 2 if IN_LAB else 10


@both_ops
def test_no_peer_touches_a_byte_once_unregistering_has_returned(mesh, op):
    owner = mesh.agent("owner")
    memory = register_data(owner)
    hammer = Hammer(mesh, "owner", op)
    for turn in range(ROUNDS):
        owner.unregister_memory_region("data")
        memory[:] = POISON
        hammer.await_more("failures")
        retired, memory = memory, register_data(owner, shared=turn % 2 == 0)
        hammer.await_more("successes")
        assert (retired == POISON).all()


@both_ops
def test_no_peer_touches_a_byte_once_disconnecting_has_returned(mesh, op):
    owner = mesh.agent("owner")
    memory = register_data(owner)
    hammer = Hammer(mesh, "owner", op)
    for _ in range(ROUNDS // 2):
        owner.disconnect("hammer")
        memory[:] = POISON
        hammer.await_more("failures")
        assert (memory == POISON).all()
        memory[:] = 0
        owner.connect_to("hammer")
        hammer.await_more("successes")


@local_and_tcp
def test_replacing_and_dropping_a_tensor_under_traffic_crashes_nobody(mesh):
    owner = mesh.agent("owner")
    register_data(owner)
    hammer = Hammer(mesh, "owner", "write")
    for turn in range(ROUNDS):
        register_data(owner, shared=turn % 2 == 0)
        gc.collect(0)
        hammer.await_more("successes")


def test_unregistering_the_local_buffer_ends_its_transfers_first(mesh):
    pair, _, _ = connect(mesh)
    transfer = pair.endless("read")
    pair.await_progress()
    with within(PROMPTLY):
        pair.agent.unregister_memory_region(pair.local.name)
    pair.buffer[:] = POISON
    assert isinstance(transfer.exception(DEADLINE), meshrdma.StaleRegion)
    pair.agent.shutdown()
    assert (pair.buffer == POISON).all()


def test_no_late_byte_of_a_cancelled_transfer_lands_at_either_end(mesh):
    pair, target, _ = connect(mesh)
    rng = random.Random(0)
    for turn in range(1, 2 * ROUNDS + 1):
        op = "write" if turn % 2 else "read"
        pair.buffer[:] = POISON
        transfer = pair.scattered(op, times=64) if turn % 4 > 1 else pair.endless(op)
        time.sleep(rng.uniform(0, 0.003))
        if transfer.cancel():
            assert isinstance(errors_of([transfer])[0], meshrdma.TransferCancelled)
        pair.store(turn)
        assert (pair.buffer == turn).all()
        assert (target.run(lambda it: (it.tensors["data"].min(), it.tensors["data"].max()))) == (
            turn,
            turn,
        )


@local_and_tcp
def test_cancelling_a_write_to_a_frozen_target_is_not_done_until_the_target_thaws(mesh):
    pair, target, _ = connect(mesh)
    target.freeze()
    pair.buffer[:] = 1
    transfer = pair.scattered("write")
    with pytest.raises(TimeoutError):
        transfer.wait(0.2)  # Its first bytes are on their way by now.
    transfer.cancel()
    with pytest.raises(TimeoutError):
        transfer.wait(0.2)
    target.thaw()
    assert isinstance(transfer.exception(DEADLINE), meshrdma.TransferCancelled)
    target.run(lambda it: it.tensors["data"].fill(2))
    assert (pair.fetch() == 2).all()
