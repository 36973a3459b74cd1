"""Slices and blocks of remote tensors, against numpy doing the same to a model."""

import gc
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

from meshrdma import AccessDenied, OutOfBounds, StaleRegion
from tests.conformance.pair import KIB, MIB, assert_same, examples
from tests.support.mesh import random_bytes
from tests.support.waiting import DEADLINE, IN_LAB, eventually


@dataclass(frozen=True)
class Placement:
    """A tensor among guard bytes, with its axes in any order, direction and spacing."""

    shape: tuple
    dtype: str
    steps: tuple = ()
    order: tuple = ()
    seed: int = 0

    def make(self):
        """Return the memory, and the tensor in it."""
        steps = self.steps or (1,) * len(self.shape)
        order = self.order or tuple(range(len(self.shape)))
        padded = [self.shape[axis] * abs(steps[axis]) for axis in order]
        size = int(np.prod(padded)) * np.dtype(self.dtype).itemsize
        memory = random_bytes(size + 32, self.seed)
        whole = memory[16 : 16 + size].view(self.dtype).reshape(padded).transpose(np.argsort(order))
        return memory, whole[(*(slice(None, None, step) for step in steps), ...)]


def placements(shape, dtype):
    return st.builds(
        Placement,
        st.just(shape),
        st.just(dtype),
        st.tuples(*(st.sampled_from([1, 1, 1, 2, -1, -2]) for _ in shape)),
        st.just(()) | st.permutations(range(len(shape))).map(tuple),
        st.integers(0, 999),
    )


def register_at_target(pair, placement, name="there", access="rw"):
    """Register a tensor. Returns a model of the target's memory, and of the tensor in it."""

    def register(it):
        it.tensors[name], tensor = placement.make()
        it.agent.register_tensor(name, tensor, access)

    pair.target.run(register)
    return placement.make()


def view(array, key):
    """Indexes without turning a single element into a scalar."""
    key = key if isinstance(key, tuple) else (key,)
    return array[key if any(item is ... for item in key) else (*key, ...)]


shapes = st.lists(st.integers(0, 5) | st.sampled_from([9, 33]), max_size=4).map(tuple)
dtypes = st.sampled_from(["u1", "u2", "i4", "i8", "S3", "S700"])
random_examples = settings(
    max_examples=examples(100),
    derandomize=True,
    deadline=None,
    phases=[Phase.generate] if IN_LAB else [Phase.generate, Phase.shrink],
    suppress_health_check=list(HealthCheck),
)


def small_enough(shape):
    return np.prod(shape) <= (300 if IN_LAB else 3000)


def test_random_slices_match_numpy(pair):
    @random_examples
    @given(st.data(), shapes.filter(small_enough), dtypes, st.booleans())
    def check(data, shape, dtype, is_registered):
        model_there, there = register_at_target(pair, data.draw(placements(shape, dtype)))
        remote = pair.agent.remote(pair.peer, "there")
        for _ in range(data.draw(st.integers(0, 2))):
            key = data.draw(basic_indices(there.shape, allow_newaxis=True, max_dims=5))
            there, remote = view(there, key), remote[key]
        assert (remote.shape, remote.dtype, remote.nbytes) == (there.shape, dtype, there.nbytes)
        assert remote.read().wait(DEADLINE).tobytes() == there.tobytes()

        for op in ("write", "read"):
            placement = data.draw(placements(there.shape, dtype))
            (memory, here), (model_here, expected) = placement.make(), placement.make()
            if is_registered:
                pair.agent.register_tensor("here", memory)
            getattr(remote, op)(here).wait(DEADLINE)
            np.copyto(*((there, expected) if op == "write" else (expected, there)))
            assert_same(memory, model_here, "local memory")
        assert_same(pair.target.contents("there"), model_there, "the target's memory")

    check()


def test_random_blocks_match_numpy(pair):
    @random_examples
    @given(st.data(), shapes.filter(len).filter(small_enough), dtypes, st.booleans())
    def check(data, shape, dtype, writes):
        dim = data.draw(st.integers(-len(shape), len(shape) - 1))
        local_shape = list(shape)
        local_shape[dim] = data.draw(st.integers(1, 9))
        count = data.draw(st.integers(0, min(shape[dim], local_shape[dim])))
        far, near = (
            data.draw(st.permutations(range(size)))[:count]
            for size in (shape[dim], local_shape[dim])
        )
        names = ["layer-0", "layer-1"]
        layers = [
            register_at_target(pair, data.draw(placements(shape, dtype)), name) for name in names
        ]
        locals_ = [data.draw(placements(tuple(local_shape), dtype)) for _ in names]
        actual, models = ([each.make() for each in locals_] for _ in range(2))

        remote = pair.agent.remote(pair.peer, names)
        move = remote.write_blocks if writes else remote.read_blocks
        move([t for _, t in actual], remote_blocks=far, local_blocks=near, dim=dim).wait(DEADLINE)
        for index, name in enumerate(names):
            there, here = (np.moveaxis(side[index][1], dim, 0) for side in (layers, models))
            if writes:
                there[far] = here[near]
            else:
                here[near] = there[far]
            assert_same(actual[index][0], models[index][0], "local memory")
            assert_same(pair.target.contents(name), layers[index][0], "the target's memory")

    check()


@pytest.mark.parametrize(
    ("shape", "key"),
    [
        pytest.param((3, 5 * MIB // 2), np.s_[:, 1:-2], id="pieces-longer-than-a-slice"),
        pytest.param((1500, 3000), np.s_[::-1, 7:], id="slices-that-end-within-a-piece"),
        pytest.param((1200, 4, 4), np.s_[:, ::3, ::3], id="short-stride-runs"),
    ],
)
def test_views_that_span_many_slices(pair, op, shape, key):
    model_there, there = register_at_target(pair, Placement(shape, "u1"))
    placement = Placement(shape, "u1", seed=1)
    (memory, here), (model_here, expected) = placement.make(), placement.make()
    getattr(pair.agent.remote(pair.peer, "there")[key], op)(here[key]).wait(DEADLINE)
    np.copyto(*((there[key], expected[key]) if op == "write" else (expected[key], there[key])))
    assert_same(memory, model_here, "local memory")
    assert_same(pair.target.contents("there"), model_there, "the target's memory")


def test_some_heads_of_chosen_blocks_of_every_layer(pair):
    names, shape = [f"kv-{layer}" for layer in range(3)], (2, 40, 4, 8, 32)

    def allocate(it):
        for seed, name in enumerate(names):
            it.tensors[name] = it.agent.empty(name, shape, np.uint16)
            it.tensors[name][...] = Placement(shape, "u2", seed=seed).make()[1]

    pair.target.run(allocate)
    far, near = [*range(10, 20), 39, 0, 5], [*range(3, 13), 0, 14, 1]
    for heads in (np.s_[:, :, :, 4:], np.s_[...]):
        kv = pair.agent.remote(pair.peer, names)[heads]
        outs = [np.zeros((2, 15, *kv.shape[2:]), np.uint16) for _ in names]
        moved = kv.read_blocks(outs, remote_blocks=far, local_blocks=near, dim=1)
        assert moved.wait(DEADLINE) is outs
        for name, out in zip(names, outs, strict=True):
            assert np.array_equal(out[:, near], pair.target.contents(name)[heads][:, far])
            assert not out[:, [2, 13]].any()


def test_many_small_reads_into_unregistered_tensors_at_once(pair):
    _, there = register_at_target(pair, Placement((100, 3 * KIB), "u1"))
    transfers = [row.read() for row in pair.agent.remote(pair.peer, "there")]
    assert np.array_equal([transfer.wait(DEADLINE) for transfer in transfers], there)


def test_one_bad_layer_moves_no_byte_of_the_others(pair):
    model, _ = register_at_target(pair, Placement((4, 8), "u1"), "large")
    register_at_target(pair, Placement((3, 8), "u1"), "small")
    register_at_target(pair, Placement((4, 8), "u1"), "locked", access="r")
    sources = [np.zeros((4, 8), np.uint8)] * 2
    for second, error in [("small", OutOfBounds), ("locked", AccessDenied)]:
        with pytest.raises(error, match=second):
            pair.agent.remote(pair.peer, ["large", second]).write_blocks(
                sources, remote_blocks=[0, 3], local_blocks=[0, 1], dim=0
            )
    pair.check_usable()
    assert_same(pair.target.contents("large"), model)


def test_a_remote_tensor_goes_stale_with_its_registration(pair):
    register_at_target(pair, Placement((4,), "u1"))
    old = pair.agent.remote(pair.peer, "there")
    _, there = register_at_target(pair, Placement((2, 3), "i4"))
    with pytest.raises(StaleRegion):
        old[1:].read().wait(DEADLINE)
    assert np.array_equal(pair.agent.remote(pair.peer, "there").read().wait(DEADLINE), there)


def test_a_dropped_write_keeps_its_source_until_it_is_done_and_no_longer(pair):
    register_at_target(pair, Placement((4 * MIB,), "u1"))
    source = random_bytes(4 * MIB, 1).copy()
    is_alive = weakref.ref(source)
    pair.agent.remote(pair.peer, "there").write(source, notify=b"landed")
    del source
    gc.collect()
    pair.target.run(lambda it: it.agent.next_notification().wait(DEADLINE).payload)
    assert_same(pair.target.contents("there")[16:-16], random_bytes(4 * MIB, 1))
    eventually(lambda: is_alive() is None, "the release of the source")


@pytest.mark.parametrize("is_view", [False, True])
@pytest.mark.parametrize(("kept", "row"), [(512, 1024), (1024, 2048), (1000, 1003), (3000, 5048)])
def test_most_of_each_row_is_read_and_nothing_else_is_written(pair, kept, row, is_view):
    """On one host, such rows are read together with their gaps."""
    shape = (3, 300, row)

    def register(it):
        it.tensors["rows"] = rows = random_bytes(int(np.prod(shape)), 1).reshape(shape)
        it.agent.register_tensor("rows", rows[..., row - kept :] if is_view else rows)

    pair.target.run(register)
    memory, out = Placement((2, 300, kept), "uint8", steps=(1, 2, 1)).make()
    model, expected = Placement((2, 300, kept), "uint8", steps=(1, 2, 1)).make()
    expected[:] = random_bytes(int(np.prod(shape)), 1).reshape(shape)[::2, :, row - kept :]
    pair.agent.remote(pair.peer, "rows")[::2, :, -kept:].read(out).wait(DEADLINE)
    assert_same(memory, model)
