"""Many transfers can be in flight at once, from many threads and in both directions."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import meshrdma
from tests.conformance.pair import KIB, MIB
from tests.support.waiting import DEADLINE, IN_LAB


def test_thousands_of_transfers_may_be_in_flight(pair):
    regions = pair.regions(3000 * 40)
    transfers = []
    for index in range(3000):
        op, pieces = ("read", "write")[index % 2], [(40 * index, 40 * index + 1, 1 + index % 39)]
        transfers.append(regions.submit(op, pieces))
        regions.expect(op, pieces)
    for transfer in reversed(transfers):
        transfer.wait(DEADLINE)
    regions.verify()


def test_many_threads_share_one_connection(pair):
    threads, share = 8, 200 * KIB
    regions = pair.regions(threads * share)

    def work(thread):
        start = thread * share
        for turn in range(8 if IN_LAB else 100):
            size = (8, 3000, 40 * KIB, 90 * KIB)[(turn + thread) % 4]
            source, copy = (slice(at, at + size) for at in (start, start + share // 2))
            regions.bytes_here[source] += 1
            regions.model_here[source] += 1
            regions.move("write", [(source.start, start + turn, size)])
            regions.move("read", [(copy.start, start + turn, size)])
            assert regions.bytes_here[copy].tobytes() == regions.model_here[source].tobytes()

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))
    regions.verify()


def test_several_threads_may_wait_for_one_transfer(pair, op):
    regions = pair.regions(4 * MIB)
    with ThreadPoolExecutor(4) as pool:
        transfer = regions.submit(op, [(0, 0, 4 * MIB)])
        assert list(pool.map(transfer.exception, [DEADLINE] * 4)) == [None] * 4
    regions.expect(op, [(0, 0, 4 * MIB)])
    regions.verify()


def test_both_ends_read_and_write_at_once(pair):
    regions = pair.regions(4 * MIB)
    name, me, rounds = regions.name, pair.agent.alias, 2 if IN_LAB else 20

    def read_and_write(agent, peer, start):
        for _ in range(rounds):
            reading = agent.read(peer, [(name, start, start, MIB)])
            agent.write(peer, [(name, start + MIB, start + MIB, MIB)]).wait(DEADLINE)
            reading.wait(DEADLINE)

    pair.target.begin(lambda it: read_and_write(it.agent, me, 2 * MIB))
    try:
        read_and_write(pair.agent, pair.peer, 0)
    finally:
        pair.target.finish()
    regions.expect("read", [(0, 0, MIB), (3 * MIB, 3 * MIB, MIB)])
    regions.expect("write", [(MIB, MIB, MIB), (2 * MIB, 2 * MIB, MIB)])
    regions.verify()


@pytest.mark.parametrize("size", [8, 64 * KIB, MIB])
def test_a_small_transfer_overtakes_a_large_one(pair, op, size):
    large, small = pair.regions(MIB), pair.regions(size)
    endless = large.submit_endless(op)
    small.move(op, [(0, 0, size)])
    assert endless.cancel()
    small.verify()


def test_four_lanes_carry_large_and_small_transfers(mesh, op):
    regions = mesh.pair(qp_num=4).regions(6 * MIB)
    batches = [
        [(1, 2, 5 * MIB - 7)],
        [(5 * MIB + 500 * i, 5 * MIB + 500 * i + 1, 499) for i in range(1000)],
        *([(6 * MIB - 10 * i, 6 * MIB - 10 * i, 9)] for i in range(1, 50)),
    ]
    done, pending = meshrdma.wait([regions.submit(op, batch) for batch in batches], DEADLINE)
    assert not pending
    assert {transfer.exception() for transfer in done} == {None}
    for batch in batches:
        regions.expect(op, batch)
    regions.verify()
