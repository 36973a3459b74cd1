"""However a transfer ends, nothing touches its buffer afterwards, and no message changes place."""

import asyncio
import itertools
import os

import numpy as np
import pytest

from meshrdma import MeshError, TransferCancelled
from tests.conformance.pair import MIB, assert_same
from tests.support.mesh import random_bytes
from tests.support.waiting import DEADLINE, IN_LAB, eventually


@pytest.mark.parametrize("cancels", [[0], [1], [1, 2, 3]], ids=["unstarted", "once", "thrice"])
def test_a_cancelled_task_ends_only_with_its_transfer(pair, op, cancels):
    regions = pair.regions(4 * MIB)
    transfer = regions.submit_endless(op)
    regions.await_whole_copy(op)

    async def main():
        task = asyncio.ensure_future(transfer)
        for turn in range(4):
            if turn in cancels:
                task.cancel()
            await asyncio.sleep(0)
        await asyncio.wait([task], timeout=DEADLINE)
        assert task.cancelled()
        assert transfer.done()
        regions.refill_here()

    asyncio.run(main())
    pair.check_usable()
    regions.verify()


def test_a_recv_that_shutdown_has_ended_writes_no_more(mesh):
    pair = mesh.pair()
    me, rows = pair.agent.alias, 256 if IN_LAB else 4096
    out = np.zeros((rows, 8192), np.uint8)
    pair.target.run(lambda it: it.agent.send(me, np.ones(rows * 8192, np.uint8)) and None)
    arrival = pair.agent.recv(pair.peer, out.T)  # Unpacking into this layout takes a long time.
    eventually(lambda: out[0, 0], "the first byte")
    pair.agent.shutdown()
    assert arrival.done()
    after_the_end = out.copy()
    mesh.agent()  # This only lets some time pass.
    assert_same(out.ravel(), after_the_end.ravel())


def send_numbers(pair, sizes):
    me = pair.agent.alias

    def send(it):
        it.sends = [it.agent.send(me, bytes([n]) * size) for n, size in enumerate(sizes)]
        it.agent.send(me, b"\xff").wait(DEADLINE)

    pair.target.run(send)


def receive_rest(pair, size):
    numbers, buffer = [], bytearray(size)
    while pair.agent.recv(pair.peer, buffer).wait(DEADLINE) and buffer[0] != 0xFF:
        numbers.append(buffer[0])
    return numbers


@pytest.mark.parametrize("size", [1, MIB + 1])
@pytest.mark.parametrize("sees_second", [False, True])
def test_a_cancelled_recv_keeps_the_order_of_messages(pair, size, sees_second):
    buffers = [bytearray(size), bytearray(size)]
    first, second = (pair.agent.recv(pair.peer, buffer) for buffer in buffers)
    send_numbers(pair, [size] * 3)
    if sees_second:
        second.wait(DEADLINE)
    if first.cancel():
        assert isinstance(first.exception(DEADLINE), TransferCancelled)
        del buffers[0]
    else:
        first.wait(DEADLINE)
    second.wait(DEADLINE)
    assert [buffer[0] for buffer in buffers] + receive_rest(pair, size) == [0, 1, 2]


def test_a_message_that_moves_up_to_a_smaller_buffer_is_kept(pair):
    first = pair.agent.recv(pair.peer, bytearray(9))
    second = pair.agent.recv(pair.peer, bytearray(1))
    send_numbers(pair, [9, 1])
    assert first.cancel()
    assert "has 9 bytes" in str(second.exception(DEADLINE))
    assert receive_rest(pair, 9) == [0, 1]


def test_a_receiver_that_moves_up_shows_nothing_of_the_message_it_had(pair):
    buffer = bytearray(b"....")
    first, second = pair.agent.recv(pair.peer, bytearray(4)), pair.agent.recv(pair.peer, buffer)
    send_numbers(pair, [1, 4])
    assert first.cancel()
    assert (second.wait(DEADLINE), buffer) == (1, b"\0...")
    assert receive_rest(pair, 4) == [1]


def test_a_receiver_that_moves_up_does_so_before_the_shutdown(mesh):
    pair, buffer = mesh.pair(), bytearray(1)
    first, second = pair.agent.recv(pair.peer, bytearray(1)), pair.agent.recv(pair.peer, buffer)
    send_numbers(pair, [1, 1])
    assert first.cancel()
    pair.agent.shutdown()
    assert buffer == b"\0"
    buffer[0] = 9
    assert (second.wait(0), buffer) == (1, b"\x09")


@pytest.mark.parametrize(("size", "step"), [(MIB + 1, 1), (MIB + 1, 2), (9, 2)])
def test_a_recv_that_has_finished_unseen_is_cancelled_without_loss(pair, size, step):
    me, message = pair.agent.alias, random_bytes(size, 0)
    pair.target.run(lambda it: [it.agent.send(me, each) for each in (message, b"\xff")] and None)
    for _ in range(2):
        buffer = np.zeros(size * step, np.uint8)[::step]
        arrival = pair.agent.recv(pair.peer, buffer)
        eventually(lambda it=arrival: repr(it) == "<Transfer done>")
        assert arrival.cancel()
        assert isinstance(arrival.exception(0), TransferCancelled)
        buffer[:] = 0
    assert pair.agent.recv(pair.peer, buffer).wait(DEADLINE) == size
    assert_same(buffer, message)
    assert receive_rest(pair, 1) == []


def test_a_forked_child_cannot_take_its_parents_message(pair):
    me = pair.agent.alias

    def fork(it):
        arrival = it.agent.recv(me, bytearray(1))
        eventually(lambda: repr(arrival) == "<Transfer done>")
        if not (child := os.fork()):
            try:
                arrival.wait()
            except MeshError:
                os._exit(0)
            os._exit(1)
        return os.waitpid(child, 0)[1], arrival.wait()

    pair.agent.send(pair.peer, b"x").wait(DEADLINE)
    assert pair.target.run(fork) == (0, 1)


def test_a_task_that_is_cancelled_too_late_gets_its_message_and_then_the_cancel(pair):
    async def collect():
        seen.append(await first)
        await asyncio.sleep(DEADLINE)

    async def main():
        task = asyncio.create_task(collect())
        await asyncio.sleep(0)
        send_numbers(pair, [3, 4])
        assert second.wait(DEADLINE) == 4
        task.cancel()
        await asyncio.wait([task], timeout=DEADLINE / 2)
        assert task.cancelled()

    first, second = (pair.agent.recv(pair.peer, bytearray(4)) for _ in range(2))
    seen = []
    asyncio.run(main())
    assert (seen, receive_rest(pair, 4)) == ([3], [])


def test_large_recvs_that_keep_timing_out_lose_and_reorder_nothing(pair):
    count, buffer = 4 if IN_LAB else 40, random_bytes(MIB + 1, 0)

    async def collect():
        seen, seconds = [], itertools.cycle([0, 1e-4, 3e-4, 1e-3, 3e-3, DEADLINE])
        while len(seen) < count:
            try:
                await asyncio.wait_for(pair.agent.recv(pair.peer, buffer), next(seconds))
            except TimeoutError:
                continue
            seen.append((buffer.min(), buffer.max()))
        return seen

    send_numbers(pair, [MIB + 1] * count)
    assert asyncio.run(collect()) == [(n, n) for n in range(count)]
    assert receive_rest(pair, 1) == []
