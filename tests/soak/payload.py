"""Self-checking bytes, and the layout of the one region that each agent serves.

    | key | guard | source | guard | slot of agent 0 | guard | slot of agent 1 | ... | guard |

Every payload is a stretch of one random tape, so its key says what each of its bytes must be.
The tape holds neither GUARD nor POISON.
"""

import mmap

import numpy as np

GUARD = 0xFA
POISON = 0xFB  # This fills memory that no transfer may touch any more.
SPAN = 2 * 2**20  # the size of the source, and of each slot
KEYS = 2**20
KEY_BYTES = 8
GAP = 4096 + 24  # The odd size keeps everything unaligned.
SOURCE = KEY_BYTES + GAP

_TAPE = np.random.default_rng(0).integers(GUARD, size=KEYS + SPAN, dtype=np.uint8)


class Violation(Exception):
    """A guarantee did not hold."""


def tape(key):
    return _TAPE[key : key + SPAN]


def slot_offset(writer):
    return SOURCE + (1 + writer) * (SPAN + GAP)


def filled(size, value):
    """Return memory straight from the kernel, so that malloc's caching does not blur figures."""
    array = np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), np.uint8)
    array[:] = value
    return array


def expect(actual, expected, what):
    """Compare `actual` with an array, or with one value for every byte."""
    if (differs := actual != expected).any():
        wrong = np.flatnonzero(differs)
        wanted = np.broadcast_to(expected, actual.shape)
        raise Violation(
            f"{what}: {wrong.size} wrong bytes between {wrong[0]} and {wrong[-1]}; "
            f"the first is {actual[wrong[0]]:#x}, not {wanted[wrong[0]]:#x}"
        )


def random_pieces(rng, span):
    """Draw rows of (local offset, remote offset, length) in `span`, with no overlap on any side."""
    count = 1 if rng.random() < 0.4 else min(int(2 ** rng.uniform(1, 10)), span // 16)
    cell = span // count
    longest = cell if rng.random() < 0.3 else int(cell ** rng.random())
    lengths = rng.integers(longest // 2, longest + 1, count).clip(1)
    here, there = (
        rng.permutation(count) * cell + rng.integers(0, cell - lengths + 1) for _ in range(2)
    )
    return np.column_stack([here, there, lengths])
