"""One transfer moves many pieces exactly, however they are laid out."""

import numpy as np
import pytest

from tests.conformance.pair import KIB
from tests.support.waiting import DEADLINE

DEEP = 5003  # more pieces than any queue holds


def shuffled_slots(count, pitch, seed):
    return np.random.default_rng(seed).permutation(count) * pitch


def move_many(regions, op, here, there, lengths):
    regions.submit_many(op, here, there, lengths).wait(DEADLINE)
    columns = np.broadcast_arrays(here, there, lengths)
    regions.expect(op, zip(*(column.tolist() for column in columns), strict=True))
    regions.verify()


def test_one_batch_spans_regions_and_tuple_forms(pair, op):
    everything = [pair.regions(80 * KIB) for _ in range(3)]
    batch = []
    for here, there, length in [(0, 9, 100), (200, 300, 70 * KIB), (79 * KIB, 78 * KIB, 1)]:
        first, second, third = everything
        batch += first.assignments([(here, there, length)])
        batch.append((second.name, here, there, length))
        batch.append((third.name, third.name, here, there, length))
        for regions in everything:
            regions.expect(op, [(here, there, length)])
    getattr(pair.agent, op)(pair.peer, batch).wait(DEADLINE)
    for regions in everything:
        regions.verify()


def test_pieces_with_adjacent_offsets_in_different_regions_stay_apart(pair, op):
    everything = [pair.regions(4096) for _ in range(2)]
    batch = []
    for index in range(64):
        regions, piece = everything[index % 2], (64 * index, 64 * index, 64)
        batch += regions.assignments([piece])
        regions.expect(op, [piece])
    getattr(pair.agent, op)(pair.peer, batch).wait(DEADLINE)
    for regions in everything:
        regions.verify()


def test_a_list_of_tuples_may_be_deeper_than_any_queue(pair, op):
    regions = pair.regions(DEEP * 16)
    here, there = (shuffled_slots(DEEP, 16, seed).tolist() for seed in (1, 2))
    regions.move(op, [(one, other, 13) for one, other in zip(here, there, strict=True)])
    regions.verify()


def test_arrays_may_be_deeper_than_any_queue(pair, op):
    here, there = (shuffled_slots(DEEP, 64, seed) for seed in (1, 2))
    move_many(pair.regions(DEEP * 64), op, here, there, 61)


def test_scattered_pages_move_exactly(pair, op):
    here, there = (shuffled_slots(300, 4200, seed) for seed in (1, 2))
    move_many(pair.regions(300 * 4200), op, here, there, 4 * KIB)


@pytest.mark.parametrize(
    ("local_pitch", "remote_pitch"), [(100, 100), (100, 101), (101, 100)], ids=str
)
def test_pieces_adjacent_on_either_side_move_exactly(pair, op, local_pitch, remote_pitch):
    steps = np.arange(1500)
    move_many(pair.regions(1500 * 101), op, steps * local_pitch, steps * remote_pitch, 100)


def test_adjacent_pieces_may_add_up_to_more_than_the_largest_message(pair, op):
    offsets = np.arange(130) * 64 * KIB
    move_many(pair.regions(130 * 64 * KIB + 3), op, offsets + 3, offsets, 64 * KIB)


def test_lengths_may_mix_zero_tiny_and_large(pair, op):
    lengths = np.random.default_rng(3).choice([0, 0, 1, 7, 300, 5000], 600)
    lengths[[0, 100, 400, -1]] = 0, 70 * KIB, 300 * KIB, 0
    starts = np.cumsum(lengths + 2) - lengths
    size = int(starts[-1]) + 2
    move_many(pair.regions(size), op, starts, size - starts - lengths, lengths)


def test_batches_with_no_bytes_succeed(pair, op):
    regions = pair.regions(64)
    move_many(regions, op, [], [], [])
    move_many(regions, op, [0, 64], [64, 0], 0)


def test_any_integer_sequences_serve_as_arrays(pair, op):
    conversions = [
        np.ndarray.tolist,
        lambda array: array.astype(np.int32),
        lambda array: array.astype(np.uint64),
        lambda array: array.astype(">i8"),
        lambda array: np.repeat(array, 3)[::3],
        lambda array: array[::-1].copy()[::-1],
    ]
    regions = pair.regions(50 * 32)
    for seed, convert in enumerate(conversions):
        regions.refill_here()
        columns = shuffled_slots(50, 32, seed), shuffled_slots(50, 32, 99), np.arange(50) % 33
        move_many(regions, op, *map(convert, columns))


def test_the_arrays_may_be_reused_once_the_call_returns(pair, op):
    regions = pair.regions(1000 * 600)
    columns = shuffled_slots(1000, 600, 1), shuffled_slots(1000, 600, 2), np.full(1000, 599)
    regions.expect(op, zip(*columns, strict=True))
    transfer = regions.submit_many(op, *columns)
    for column in columns:
        column[:] = 1
    transfer.wait(DEADLINE)
    regions.verify()
