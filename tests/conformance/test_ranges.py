"""One piece moves exactly, at any size and offset and in each of the three tuple forms."""

import itertools

import numpy as np
import pytest

from meshrdma._testing import Hooks
from tests.conformance.pair import KIB, MIB
from tests.support.waiting import DEADLINE

PAGE = 4 * KIB


def move_each_to_its_own_place(pair, op, sizes):
    regions = pair.regions(sum(sizes) + 5 * len(sizes) + 8)
    start = 0
    for size in sizes:
        regions.move(op, [(start + 1, start + 6, size)])
        start += size + 5
    regions.verify()


def test_small_sizes_move_exactly(pair, op):
    sizes = [*range(18), *(2**power + step for power in range(5, 15) for step in (-1, 0, 1))]
    move_each_to_its_own_place(pair, op, sizes)


@pytest.mark.parametrize("kib", [32, 64, 256, 512, 1024])
def test_sizes_around_an_internal_edge_move_exactly(pair, op, kib):
    move_each_to_its_own_place(pair, op, [kib * KIB + step for step in (-1, 0, 1)])


def test_a_piece_beyond_the_largest_message_moves_exactly(pair, op):
    move_each_to_its_own_place(pair, op, [8 * MIB + 4099])


def test_every_pairing_of_misalignments_moves_exactly(pair, op):
    regions = pair.regions(64 * 256)
    for slot in range(64):
        regions.move(op, [(256 * slot + slot % 8, 256 * slot + slot // 8, 131)])
    regions.verify()


@pytest.mark.parametrize(("size", "count"), [(2 * KIB + 1, 16), (4 * KIB + 1, 130), (300 * KIB, 3)])
def test_pieces_with_nearly_equal_page_offsets_move_exactly(pair, op, size, count):
    """Some processors copy such pieces through a bounce buffer, alone or among other pieces."""
    stride = (size // PAGE + 2) * PAGE
    regions = pair.regions(count * stride + PAGE)
    name = regions.name
    address = pair.target.run(lambda it: Hooks(it.agent).region(name).address)
    alike = (address - Hooks(pair.agent).region(name).address) % PAGE
    distances = itertools.cycle([1, -16, 0, 31, -1, 32, 16, -31])
    starts = range(64, count * stride, stride)
    regions.move(op, [(at + alike + next(distances), at, size) for at in starts])
    regions.verify()


def test_the_first_and_last_bytes_are_reachable(pair, op):
    regions = pair.regions(4097, 8191)
    regions.move(op, [(0, 8190, 1)])
    regions.move(op, [(4096, 0, 1)])
    regions.verify()


@pytest.mark.parametrize("size", [0, 1, 4096])
def test_a_whole_region_moves(pair, op, size):
    regions = pair.regions(size)
    assert regions.local.nbytes == regions.remote.nbytes == size
    regions.move(op, [(0, 0, size)])
    regions.verify()


def test_an_empty_batch_and_an_empty_piece_at_the_end_succeed(pair, op):
    regions = pair.regions(100)
    regions.move(op, [])
    regions.move(op, [(100, 100, 0)])
    regions.verify()


def test_by_handle_the_remote_offset_comes_first(pair, op):
    regions = pair.regions(1000)
    getattr(pair.agent, op)(pair.peer, [(regions.local, regions.remote, 700, 10, 99)]).wait(
        DEADLINE
    )
    regions.expect(op, [(10, 700, 99)])
    regions.verify()


def test_by_one_name_the_local_offset_comes_first(pair, op):
    regions = pair.regions(1000)
    getattr(pair.agent, op)(pair.peer, [(regions.name, 10, 700, 99)]).wait(DEADLINE)
    regions.expect(op, [(10, 700, 99)])
    regions.verify()


def test_by_two_names_the_local_name_and_offset_come_first(pair, op):
    mine, theirs = pair.regions(1000), pair.regions(1000)
    getattr(pair.agent, op)(pair.peer, [(mine.name, theirs.name, 10, 700, 99)]).wait(DEADLINE)
    if op == "read":
        mine.model_here[10:109] = theirs.model_there[700:799]
    else:
        theirs.model_there[700:799] = mine.model_here[10:109]
    mine.verify()
    theirs.verify()


def test_lists_and_numpy_integers_serve_as_tuples_and_ints(pair, op):
    regions = pair.regions(1000)
    batch = (
        [regions.local, regions.remote, np.int64(500), np.uint8(1), np.int32(9)],
        [regions.name, np.int16(20), 600, 9],
    )
    getattr(pair.agent, op)(pair.peer, batch).wait(DEADLINE)
    regions.expect(op, [(1, 500, 9), (20, 600, 9)])
    regions.verify()


@pytest.mark.parametrize("size", [8, 300 * KIB])
def test_a_finished_write_is_seen_by_the_next_read(pair, size):
    regions = pair.regions(2 * size, size)
    for _ in range(10):
        regions.refill_here()
        regions.move("write", [(0, 0, size)])
        regions.move("read", [(size, 0, size)])
        regions.verify_here()
    regions.verify()
