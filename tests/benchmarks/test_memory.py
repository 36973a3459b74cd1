"""The bytes that the comparison moves, and its check that they arrived."""

import tracemalloc

import numpy as np
import pytest

from benchmarks.compare import memory
from benchmarks.compare.cases import LONG_READ, MIB_READ, TINY_READ, TRANSFERS

BATCH = TRANSFERS["blocks-256B"]


def moved(case):
    source, destination = np.zeros((2, case.span), np.uint8)
    memory.fill(source, case)
    for here, there in zip(*case.offsets(), strict=True):
        destination[here : here + case.size] = source[there : there + case.size]
    return destination


@pytest.mark.parametrize("case", [TINY_READ, MIB_READ, BATCH], ids=lambda case: case.name)
def test_one_wrong_bit_is_noticed(case):
    destination = moved(case)
    assert memory.arrived(destination, case)
    destination[case.offsets()[0][-1] + case.size - 1] ^= 1
    assert not memory.arrived(destination, case)


def test_pieces_in_each_others_places_are_noticed():
    slots = moved(BATCH).reshape(-1, BATCH.size)
    slots[[0, 2]] = slots[[2, 0]]
    assert not memory.arrived(slots.ravel(), BATCH)


def test_filling_and_checking_need_no_second_copy():
    buffer = np.zeros(LONG_READ.span, np.uint8)
    tracemalloc.start()
    try:
        memory.fill(buffer, LONG_READ)
        assert memory.arrived(buffer, LONG_READ)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < LONG_READ.span / 16
