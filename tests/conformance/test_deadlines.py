"""Cancelling is prompt, and a transfer with a `timeout` ends by it, whatever the peer does."""

import asyncio
import os
import signal
import time

import numpy as np
import pytest

from meshrdma import MeshError, PeerUnavailable, TransferCancelled, TransferTimeout
from meshrdma._testing import Hooks
from tests.conformance.pair import KIB, MIB, assert_same
from tests.support.mesh import random_bytes
from tests.support.waiting import DEADLINE, IN_LAB, eventually

# The link outlasts every wait of a test, so only the cancel or the deadline can end a transfer.
LONG_TIMEOUT = 10 * DEADLINE
SHORT = 1.0 if IN_LAB else 0.05


def needs_target_threads(pair):
    """Return whether the target's own threads move the bytes, so that freezing it stops them."""
    return (
        pair.mesh.mode.startswith(("tcp", "local-ring", "local-gpu_"))
        or pair.mesh.mode == "rdma-gpu"
    )


@pytest.mark.parametrize("size", [8, 8 * MIB])
def test_a_cancelled_read_ends_though_the_peer_is_frozen(mesh, size):
    pair = mesh.pair(timeout=LONG_TIMEOUT)
    regions = pair.regions(size)
    transfer = regions.submit_endless("read")
    regions.await_whole_copy("read")
    pair.target.freeze()
    is_in_time = transfer.cancel()  # A transfer of 8 bytes may have finished.
    assert isinstance(transfer.exception(DEADLINE), TransferCancelled) == is_in_time
    regions.refill_here()
    pair.target.thaw()
    pair.check_usable()
    regions.verify()


def test_a_transfer_ends_by_its_deadline_and_the_link_stays(mesh, op):
    pair = mesh.pair(timeout=LONG_TIMEOUT)
    regions, link = pair.regions(MIB), pair.link_id()
    regions.move(op, [(0, 0, MIB)])
    pair.target.freeze()
    began = time.monotonic()
    error = regions.submit_endless(op, timeout=SHORT).exception(DEADLINE)
    assert all(isinstance(error, kind) for kind in (TransferTimeout, MeshError, TimeoutError))
    assert pair.peer in str(error)
    assert time.monotonic() - began >= SHORT
    regions.refill_here()
    pair.target.thaw()
    pair.check_usable()
    regions.verify()
    assert pair.link_id() == link


@pytest.mark.parametrize("size", [8, 12 * MIB])
def test_a_write_that_timed_out_never_lands(mesh, size):
    pair = mesh.pair(timeout=LONG_TIMEOUT)
    regions = pair.regions(size)
    pair.target.freeze()
    pieces = regions.assignments([(0, 0, size)])
    timeout = SHORT if needs_target_threads(pair) else DEADLINE
    if pair.agent.write(pair.peer, pieces, timeout=timeout).exception(DEADLINE) is None:
        regions.expect("write", [(0, 0, size)])
        assert not needs_target_threads(pair)
    regions.refill_here()
    pair.target.thaw()
    pair.check_usable()
    # This queues behind the first write on the lane for small transfers.
    regions.move("write", [(0, 0, 1)])
    regions.verify()


def test_a_write_that_failed_with_a_frozen_peer_never_lands(mesh):
    pair = mesh.pair(timeout=8 if IN_LAB else 1)
    regions = pair.regions(16 * KIB)
    pair.target.freeze()
    error = regions.submit("write", [(0, 0, 16 * KIB)]).exception(DEADLINE)
    if error is None:
        regions.expect("write", [(0, 0, 16 * KIB)])
    assert isinstance(error, PeerUnavailable) or not needs_target_threads(pair)
    pair.target.thaw()
    pair.connect()
    pair.check_usable()
    regions.verify()


def calls_with_a_peer(pair, timeout):
    agent, peer, regions = pair.agent, pair.peer, pair.regions(64)
    one, several = agent.remote(peer, regions.name), agent.remote(peer, [regions.name])
    here, pieces = regions.bytes_here, regions.assignments([(0, 0, 64)])
    many = {"local_offsets": [0], "remote_offsets": [0], "lengths": 64, "notify": b""}
    blocks = {"local_blocks": [0], "remote_blocks": [1], "dim": 0, "notify": b""}
    return [
        lambda: agent.read_many(regions.local, regions.remote, **many, timeout=timeout),
        lambda: agent.write_many(regions.local, regions.remote, **many, timeout=timeout),
        lambda: agent.write_with_imm(peer, pieces, 1, timeout=timeout),
        lambda: agent.write_with_imm(peer, [], 1, timeout=timeout),
        lambda: agent.read(peer, [(regions.name, "unresolved", 0, 0, 1)], timeout=timeout),
        lambda: agent.write(peer, [(regions.name, "unresolved", 0, 0, 1)], timeout=timeout),
        lambda: agent.remote_async(peer, "unresolved", timeout=timeout),
        lambda: agent.notify(peer, b"", timeout=timeout),
        lambda: agent.notify("absent", b"", timeout=timeout),
        lambda: agent.next_notification(timeout=timeout),
        lambda: agent.imm_recv(peer, timeout=timeout),
        lambda: agent.send(peer, here, timeout=timeout),
        lambda: agent.send(peer, random_bytes(2 * MIB, 0), timeout=timeout),
        lambda: agent.recv(peer, here, timeout=timeout),
        lambda: agent.recv(peer, random_bytes(2 * MIB, 0), timeout=timeout),
        lambda: one.read(notify=b"", timeout=timeout),
        lambda: one.write(here, notify=b"", timeout=timeout),
        lambda: one.read_blocks(here, **blocks, timeout=timeout),
        lambda: one.write_blocks(here, **blocks, timeout=timeout),
        lambda: several.read(notify=b"", timeout=timeout),
        lambda: several.write([here], notify=b"", timeout=timeout),
        lambda: several.read_blocks([here], **blocks, timeout=timeout),
        lambda: several.write_blocks([here], **blocks, timeout=timeout),
    ]


def test_every_call_takes_a_timeout_and_nothing_arrives_after_it(mesh):
    pair = mesh.pair(timeout=LONG_TIMEOUT)
    calls, me = calls_with_a_peer(pair, SHORT / 5), pair.agent.alias
    pair.target.freeze()
    for call in calls:
        with pytest.raises(TransferTimeout):
            call().wait(DEADLINE)
    pair.target.thaw()
    pair.agent.notify(pair.peer, b"later", timeout=DEADLINE).wait()
    pair.agent.write_with_imm(pair.peer, [], 2, timeout=DEADLINE).wait()
    pair.agent.send(pair.peer, b"later", timeout=DEADLINE).wait()

    def take(it):
        size = it.agent.recv(me, bytearray(2 * MIB)).wait(DEADLINE)
        return it.agent.poll_notifications(), it.agent.imm_recv(me).wait(DEADLINE), size

    assert pair.target.run(take) == ([(me, b"later")], 2, 5)


@pytest.mark.parametrize(("timeout", "error"), [(-1, ValueError), ("1", TypeError)])
def test_a_bad_timeout_is_refused(pair, timeout, error):
    for call in calls_with_a_peer(pair, timeout):
        with pytest.raises(error, match="timeout"):
            call()


def test_a_large_recv_that_times_out_keeps_its_message(mesh):
    pair = mesh.pair(timeout=LONG_TIMEOUT)
    me, buffer = pair.agent.alias, np.zeros(2 * MIB, np.uint8)
    pair.target.run(lambda it: it.agent.send(me, random_bytes(2 * MIB, 0)) and None)
    pair.target.run(lambda it: it.agent.send(me, b"next").wait(DEADLINE))
    pair.target.freeze()
    first = pair.agent.recv(pair.peer, np.zeros(2 * MIB, np.uint8), timeout=SHORT)
    second = pair.agent.recv(pair.peer, buffer)
    assert isinstance(first.exception(DEADLINE), TransferTimeout)
    pair.target.thaw()
    assert second.wait(DEADLINE) == 2 * MIB
    assert_same(buffer, random_bytes(2 * MIB, 0))


def test_a_large_send_ends_by_its_deadline_though_its_receiver_froze_in_mid_read(mesh):
    pair = mesh.pair(timeout=LONG_TIMEOUT)
    me, link, size = pair.agent.alias, pair.link_id(), (8 if IN_LAB else 128) * MIB

    def receive_and_freeze(it):
        it.buffer = np.zeros(size, np.uint8)
        it.arrival = it.agent.recv(me, it.buffer)
        eventually(
            lambda: Hooks(it.agent).peers()[me].handles,
            "the start of the read",
        )
        os.kill(os.getpid(), signal.SIGSTOP)
        return it.arrival.wait(DEADLINE), it.buffer.max()

    message = np.ones(size, np.uint8)
    pair.target.begin(receive_and_freeze)
    error = pair.agent.send(pair.peer, message, timeout=20 * SHORT).exception(DEADLINE)
    message[:] = 2
    pair.agent.send(pair.peer, b"\0")
    pair.target.thaw()
    received, largest = pair.target.finish()
    assert error is None or isinstance(error, TransferTimeout)
    assert (received, largest) == (size, 1) or (error and received == 1)
    assert pair.link_id() == link


def test_a_cancelled_task_does_not_wait_for_a_frozen_peer_to_take_a_notification(mesh):
    pair = mesh.pair(timeout=LONG_TIMEOUT)
    pair.target.freeze()

    async def main():
        async with asyncio.timeout(DEADLINE):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(transfer, SHORT)

    transfer = pair.agent.notify(pair.peer, b"")
    asyncio.run(main())
    pair.target.thaw()
    eventually(transfer.done)
