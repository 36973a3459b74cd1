"""A Transfer behaves as a future: it can be waited for, awaited, cancelled and given callbacks."""

import asyncio
import queue

import pytest

import meshrdma
from meshrdma import TransferCancelled
from tests.conformance.pair import MIB
from tests.support.waiting import DEADLINE, eventually


def test_a_finished_transfer_stays_finished(pair, op):
    regions = pair.regions(MIB)
    transfer = regions.submit(op, [(0, 0, MIB)])
    eventually(transfer.done, "the transfer's end")
    regions.expect(op, [(0, 0, MIB)])
    regions.verify()
    assert transfer.cancel() is False
    assert transfer.exception(0) is None
    assert transfer.wait(0) is None


def test_a_wait_that_runs_out_leaves_the_transfer_going(pair, op):
    regions = pair.regions(MIB)
    transfer = regions.submit_endless(op)
    with pytest.raises(TimeoutError, match="it goes on"):
        transfer.wait(timeout=0.01)
    with pytest.raises(TimeoutError):
        transfer.exception(timeout=0)
    regions.await_whole_copy(op)
    assert not transfer.done()
    assert transfer.cancel()


def test_no_byte_lands_after_a_cancelled_transfer_is_done(pair, op):
    regions = pair.regions(MIB)
    transfer = regions.submit_endless(op)
    regions.await_whole_copy(op)
    assert transfer.cancel()
    with pytest.raises(TransferCancelled, match=pair.peer):
        transfer.wait(DEADLINE)
    regions.refill_here()
    regions.refill_there()
    pair.check_usable()
    regions.verify()
    assert isinstance(transfer.exception(), TransferCancelled)


def test_cancelling_one_transfer_spares_those_queued_with_it(pair, op):
    doomed, spared = pair.regions(MIB), pair.regions(MIB)
    first, second = doomed.submit_endless(op), doomed.submit_endless(op)
    survivor = spared.submit(op, [(0, 0, MIB)])
    for transfer in (second, first):
        assert transfer.cancel()
        assert isinstance(transfer.exception(DEADLINE), TransferCancelled)
    survivor.wait(DEADLINE)
    spared.expect(op, [(0, 0, MIB)])
    spared.verify()


def test_each_callback_runs_once_with_the_bytes_in_place(pair):
    regions = pair.regions(200 * 1000)
    calls = queue.SimpleQueue()
    for start in range(0, 200 * 1000, 1000):
        regions.submit("read", [(start, start, 1000)]).add_done_callback(
            lambda transfer, start=start: calls.put(
                (start, transfer.done(), regions.bytes_here[start : start + 1000].tobytes())
            )
        )
    assert sorted(calls.get(timeout=DEADLINE) for _ in range(200)) == [
        (start, True, regions.model_there[start : start + 1000].tobytes())
        for start in range(0, 200 * 1000, 1000)
    ]
    pair.check_usable()
    assert calls.empty()


def test_a_callback_added_after_the_end_runs_at_once(pair):
    transfer = pair.regions(8).submit("read", [(0, 0, 8)])
    transfer.wait(DEADLINE)
    calls = []
    transfer.add_done_callback(calls.append)
    assert calls == [transfer]


def test_a_callback_may_block_on_a_transfer_even_after_another_has_raised(pair):
    large, small = pair.regions(MIB), pair.regions(8)
    transfer, calls = large.submit_endless("read"), queue.SimpleQueue()

    def carry_on(ended):
        small.move("read", [(0, 0, 8)])
        calls.put(ended.exception())

    transfer.add_done_callback(lambda _: 1 / 0)
    transfer.add_done_callback(carry_on)
    assert calls.empty()
    transfer.cancel()
    assert isinstance(calls.get(timeout=DEADLINE), TransferCancelled)
    small.verify()


def test_transfers_can_be_awaited_together(pair, op):
    regions = pair.regions(MIB)
    pieces = [(start, start, 100_000) for start in range(0, 1_000_000, 100_001)]

    async def main():
        async with asyncio.timeout(DEADLINE):
            await asyncio.gather(*(regions.submit(op, [piece]) for piece in pieces))

    asyncio.run(main())
    regions.expect(op, pieces)
    regions.verify()


def test_cancelling_the_awaiting_task_cancels_the_transfer(pair):
    transfer = pair.regions(MIB).submit_endless("read")

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(transfer, 0.02)
        with pytest.raises(TransferCancelled):
            await asyncio.wait_for(transfer, DEADLINE)

    asyncio.run(main())


def test_wait_tells_the_done_from_the_pending(pair):
    endless = pair.regions(MIB).submit_endless("read")
    quick = pair.regions(8).submit("read", [(0, 0, 8)])
    both = [endless, quick]
    assert meshrdma.wait(both, DEADLINE, return_when="first") == ({quick}, {endless})
    assert meshrdma.wait(both, 0.01) == ({quick}, {endless})
    endless.cancel()
    assert meshrdma.wait(both, DEADLINE) == (set(both), set())
    assert meshrdma.wait([], return_when="first") == (set(), set())
