"""No transfer has an undefined result, and a view gives no access to its gaps."""

import numpy as np
import pytest

from meshrdma import OutOfBounds
from tests.conformance.pair import assert_same, examples
from tests.support.mesh import random_bytes
from tests.support.waiting import DEADLINE


def as_pieces(op, pieces):
    """Convert rows of (destination, source, length) to (local offset, remote offset, length)."""
    return [(a, b, n) if op == "read" else (b, a, n) for a, b, n in pieces]


def has_conflict(pieces):
    sources = {}
    return any(
        sources.setdefault(target + i, source + i) != source + i
        for target, source, length in pieces
        for i in range(length)
    )


def test_a_batch_is_refused_if_and_only_if_a_byte_has_two_sources(pair, op):
    size, rng, refused = 2**20, np.random.default_rng(0), set()
    regions = pair.regions(size)
    for _ in range(examples(160)):
        count, unit = int(rng.choice([2, 9, 300])), int(rng.choice([1, 8, 24]))
        cell = unit * int(rng.choice([2, 100]))
        targets = rng.choice(min(size // cell - 2, 4 * count), count, replace=False) * cell
        lengths = rng.integers(1, 3, count) * unit
        pieces = np.column_stack([targets, rng.permutation(targets), lengths]).tolist()
        target, source, length = pieces[0]
        shift = int(rng.choice([0, 1, length - 1, length]))
        pieces.append([target + shift, source + shift + int(rng.integers(2)), unit])
        refused.add(is_refused := has_conflict(pieces))
        if is_refused:
            with pytest.raises(ValueError, match="overlap"):
                regions.submit_many(op, *np.array(as_pieces(op, pieces)).T)
        else:
            regions.move(op, as_pieces(op, pieces))
    assert refused == {False, True}
    regions.verify()


def test_two_names_for_the_same_bytes_overlap(pair, op):
    regions = pair.regions(100)
    name = regions.name

    def register_again(it):
        whole = it.tensors[name]
        it.agent.register_tensor("again", whole[(len(whole) - 100) // 2 + 10 :][:50])

    pair.target.run(register_again)
    pair.agent.register_tensor("again", regions.bytes_here[10:60])
    pieces = [(name, 15, 0, 8) if op == "read" else (name, 0, 15, 8), ("again", 0, 0, 8)]
    with pytest.raises(ValueError, match="overlap"):
        getattr(pair.agent, op)(pair.peer, pieces)
    regions.verify()


def register_at_target(pair, shapes):
    def register(it):
        for index, shape in enumerate(shapes):
            it.tensors[index] = random_bytes(int(np.prod(shape)), index).reshape(shape)
            it.agent.register_tensor(f"t{index}", it.tensors[index])

    pair.target.run(register)
    return pair.agent.remote(pair.peer, [f"t{index}" for index in range(len(shapes))])


def test_a_block_that_is_listed_twice_as_a_destination_is_refused(pair, op):
    (remote,), here = (
        register_at_target(pair, [(4, 8, 16)]),
        random_bytes(4 * 8 * 16, 9).reshape(4, 8, 16),
    )
    twice, distinct, call = [5, 1, 5], [0, 1, 2], getattr(remote, f"{op}_blocks")
    local, there = (twice, distinct) if op == "read" else (distinct, twice)
    with pytest.raises(ValueError, match="overlap"):
        call(here, local_blocks=local, remote_blocks=there, dim=1)
    assert_same(here.ravel(), random_bytes(here.size, 9))
    assert_same(remote.read().wait(DEADLINE).ravel(), random_bytes(here.size, 0))
    call(here, local_blocks=there, remote_blocks=local, dim=1).wait(DEADLINE)


def test_views_are_refused_if_and_only_if_they_share_bytes(pair):
    rng, refused = np.random.default_rng(1), set()
    remotes, memory = register_at_target(pair, [(3, 4), (3, 4)]), random_bytes(160, 9)
    places = np.arange(len(memory))
    for _ in range(examples(400)):
        strides = [rng.choice([1, 2, 3, 4, 8, 16, -8, -1], 2) for _ in range(2)]
        strides[1] = strides[rng.integers(2)]
        layouts = list(zip(rng.integers(48, 72, 2), strides, strict=True))
        outs, used = (
            [
                np.lib.stride_tricks.as_strided(row[start:], (3, 4), steps * row.itemsize)
                for start, steps in layouts
            ]
            for row in (memory, places)
        )
        refused.add(is_refused := len(np.unique(used)) < 24)
        if is_refused:
            with pytest.raises(ValueError, match="overlap"):
                remotes.read(outs)
        else:
            remotes.read(outs).wait(DEADLINE)
            assert np.array_equal(outs, [random_bytes(12, n).reshape(3, 4) for n in range(2)])
    assert refused == {False, True}


def test_tied_tensors_may_be_read_into_tied_tensors(pair):
    register_at_target(pair, [(5, 7)])
    pair.target.run(lambda it: it.agent.register_tensor("tied", it.tensors[0]) and None)
    out = random_bytes(35, 9).reshape(7, 5).T
    pair.agent.remote(pair.peer, ["t0", "tied"]).read([out, out]).wait(DEADLINE)
    assert_same(out.ravel(), random_bytes(35, 0))


VIEWS = {
    "columns": lambda row: row.reshape(6, 10)[:, 2:5],
    "reversed": lambda row: row.reshape(2, 6, 5)[::-1, 1::2, ::-2].T,
    "windows": lambda row: np.lib.stride_tricks.as_strided(row, (3, 4, 2), (14, 6, 1)),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("end", ["here", "there"])
def test_the_gaps_of_a_view_cannot_be_reached(pair, view, end):
    make, agent, peer = VIEWS[view], pair.agent, pair.peer
    elements = np.unique(make(np.lib.stride_tricks.as_strided(np.arange(60, dtype=np.uint8))))
    elements = set((elements - elements[0]).tolist())
    shapes = (make, np.asarray) if end == "here" else (np.asarray, make)
    agent.register_tensor("x", shapes[0](random_bytes(60, 1)))
    pair.target.run(lambda it: it.agent.register_tensor("x", shapes[1](random_bytes(60, 2))).name)
    for offset in range(max(elements)):
        for length in (1, 2, 4):
            piece = ("x", offset, 0, length) if end == "here" else ("x", 0, offset, length)
            call = agent.read if offset % 2 else agent.write
            if elements.issuperset(range(offset, offset + length)):
                call(peer, [piece]).wait(DEADLINE)
            else:
                with pytest.raises(OutOfBounds):
                    call(peer, [piece])
    assert agent.remote(peer, "x").read().wait(DEADLINE).size


def test_views_that_interleave_on_two_axes_are_cleared_without_listing_them(pair):
    side = 4098  # The overlap check would refuse to list this many elements.
    pair.target.run(
        lambda it: it.agent.register_tensor("tile", np.ones((side // 2,) * 2, "u1")).name
    )
    out, tiles = np.zeros((side, side), np.uint8), pair.agent.remote(pair.peer, ["tile"] * 4)
    views = [out[row::2, column::2] for row in (0, 1) for column in (0, 1)]
    (transfer := tiles.read(views)).cancel()
    transfer.exception(DEADLINE)
    with pytest.raises(ValueError, match="overlap"):
        tiles.read([*views[:3], out[: side // 2, : side // 2]])
    pair.target.run(lambda it: it.agent.unregister_memory_region("tile"))
