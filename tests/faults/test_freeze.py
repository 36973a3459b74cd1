"""Either end is frozen by SIGSTOP, or never releases its GIL."""

import ctypes
import gc
import logging
import time
import weakref

import numpy as np
import pytest

import meshrdma
from tests.faults.hammer import INITIAL, POISON, Hammer, register_data
from tests.faults.pair import (
    PROMPTLY,
    SIZE,
    TIMEOUT,
    Pair,
    all_unavailable,
    connect,
    errors_of,
    local_and_tcp,
    once_healed,
    only_local,
    only_tcp,
    within,
)
from tests.support.waiting import DEADLINE, eventually


@local_and_tcp
def test_a_frozen_target_fails_every_pending_transfer_once_after_the_timeout(mesh):
    pair, target, _ = connect(mesh, timeout=TIMEOUT)
    transfers = [pair.scattered(op, times=32) for op in ("read", "write") * 4]
    frozen_at = time.monotonic()  # The silence begins with the signal, and not after `freeze`.
    target.freeze()
    transfers.append(pair.scattered("read"))
    errors = errors_of(transfers)
    assert TIMEOUT / 2 < time.monotonic() - frozen_at < TIMEOUT + PROMPTLY
    assert errors[-1] is not None
    assert all_unavailable(filter(None, errors))


def test_a_link_to_a_frozen_target_ends_and_heals_with_the_same_handles(mesh):
    pair, target, expected = connect(mesh, timeout=TIMEOUT)
    target.freeze()
    connection = pair.agent.query_connection("target")
    eventually(lambda: not connection.is_connected(), "the link's end", TIMEOUT + PROMPTLY)
    with within(TIMEOUT + PROMPTLY), pytest.raises(meshrdma.PeerUnavailable):
        pair.submit("read").wait(DEADLINE)
    target.thaw()
    assert np.array_equal(once_healed(pair.fetch), expected)


@only_tcp
@pytest.mark.parametrize("length", [1, SIZE])
def test_a_write_to_a_suspended_receiver_stays_pending(mesh, length):
    pair, target, _ = connect(mesh)
    pair.buffer[:] = 7
    target.freeze()
    transfer = pair.submit("write", length=length)
    with pytest.raises(TimeoutError):
        transfer.wait(0.3)
    target.thaw()
    transfer.wait(DEADLINE)
    assert (target.contents("data")[:length] == 7).all()


@local_and_tcp
def test_a_stalled_peer_does_not_stop_traffic_to_others(mesh):
    stalled, target, _ = connect(mesh)
    target.freeze()
    stuck = [stalled.scattered(op, times=8) for op in ("write", "read")]
    expected = mesh.target("other").register("data", SIZE, seed=1)
    other = Pair(stalled.agent, "other")
    with within(PROMPTLY):
        for _ in range(200):
            other.submit("read", length=4096).wait(DEADLINE)
        other.scattered("read").wait(DEADLINE)
    assert np.array_equal(other.buffer, expected)
    assert not any(transfer.done() for transfer in stuck)
    target.thaw()
    assert errors_of(stuck) == [None, None]


def test_an_initiator_that_was_frozen_for_too_long_carries_on_afterwards(mesh):
    owner = mesh.agent("owner", timeout=TIMEOUT)
    register_data(owner)
    hammer = Hammer(mesh, "owner", "write", timeout=TIMEOUT)
    connection = owner.query_connection("hammer")
    hammer.process.freeze()
    eventually(lambda: not connection.is_connected(), "the link's end", TIMEOUT + PROMPTLY)
    hammer.process.thaw()
    hammer.await_more("successes")


def test_unregistering_outlasts_an_idle_frozen_peer_and_shuts_it_out(mesh):
    owner = mesh.agent("owner", timeout=TIMEOUT)
    memory = register_data(owner, shared=True)
    frozen = mesh.target("frozen")
    frozen.run(lambda it: setattr(it, "pair", Pair(it.agent, "owner")))
    frozen.freeze()
    # This write is the first thing that it does when it thaws.
    frozen.begin(lambda it: once_healed(lambda: it.pair.store(1)))
    with within(TIMEOUT + PROMPTLY):
        owner.unregister_memory_region("data")
    frozen.thaw()
    with pytest.raises(meshrdma.StaleRegion):
        frozen.finish()
    assert (memory == INITIAL).all()


@only_local
@pytest.mark.parametrize("shared", [False, True], ids=["plain", "mapped"])
def test_unregistering_under_a_peer_frozen_in_mid_copy_raises_and_keeps_the_memory(mesh, shared):
    owner = mesh.agent("owner", timeout=TIMEOUT / 2)
    for attempt in range(8):  # Nearly every freeze finds the writer in the middle of a copy.
        memory = weakref.ref(register_data(owner, shared=shared))
        writer = mesh.target(f"writer-{attempt}")
        writer.run(_write_for_minutes)
        eventually(lambda: memory()[0] != INITIAL, "the first write")  # noqa: B023
        writer.freeze()
        try:
            owner.unregister_memory_region("data")
        except meshrdma.PeerUnavailable as error:
            message = str(error)
            break
        writer.kill()
    else:
        pytest.fail("unregistering never waited for a frozen peer")

    assert writer.alias in message
    gc.collect()
    held = memory()
    assert held is not None
    writer.thaw()
    once_healed(lambda: owner.unregister_memory_region("data"))
    held[:] = POISON
    assert isinstance(writer.run(lambda it: it.write.exception(DEADLINE)), meshrdma.MeshError)
    assert (held == POISON).all()
    del held
    gc.collect()
    assert memory() is None


def _write_for_minutes(it):
    it.write = Pair(it.agent, "owner").endless("write")


@local_and_tcp
def test_a_write_that_timed_out_never_lands_after_a_later_one(mesh):
    # Its timeout is long, so that it still has the old link when it thaws.
    target = mesh.target("target")
    target.register("data", SIZE)
    pair = Pair(mesh.agent("initiator", timeout=TIMEOUT), "target")
    target.freeze()
    pair.buffer[:] = 1
    assert all_unavailable(errors_of([pair.scattered("write")]))
    pair.buffer[:] = 2
    later = pair.submit("write")
    target.thaw()
    if later.exception(DEADLINE):
        once_healed(lambda: pair.store(2))
    assert (pair.fetch() == 2).all()
    target.run(lambda it: it.agent.shutdown())
    assert (target.contents("data") == 2).all()


def test_holding_the_gil_for_longer_than_the_timeout_is_not_death(mesh, caplog):
    pair, target, expected = connect(mesh, timeout=TIMEOUT)
    caplog.set_level(logging.INFO, "meshrdma")
    caplog.clear()
    # PyDLL keeps the GIL during a call.
    target.begin(lambda it: ctypes.PyDLL(None).usleep(int(2.2 * TIMEOUT * 1e6)))
    end = time.monotonic() + 2 * TIMEOUT
    while time.monotonic() < end:
        pair.scattered("read").wait(TIMEOUT)
        time.sleep(0.1)
    assert target.finish() == 0
    assert np.array_equal(pair.buffer, expected)
    assert not caplog.messages  # The end of a link would have been logged.
