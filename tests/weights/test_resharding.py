"""Real DTensors. torch's fake process group lets one process play each rank in turn."""

import contextlib
import itertools
import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis.extra.numpy import basic_indices
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

from meshrdma import VersionUnavailable, weights
from tests.support.mesh import Mesh
from tests.support.waiting import DEADLINE
from tests.weights.support import publish

STATE = {
    "uneven": torch.arange(7 * 5, dtype=torch.float32).view(7, 5),
    "short": torch.arange(2 * 9, dtype=torch.int16).view(2, 9),  # some ranks get none of it
    "even": torch.arange(12 * 4 * 3, dtype=torch.bfloat16).view(12, 4, 3),
}
LAYOUTS = {
    "rows": ((3,), [Shard(0)]),
    "columns": ((2,), [Shard(1)]),
    "replicated": ((2,), [Replicate()]),
    "grid": ((2, 2), [Shard(0), Shard(1)]),
    "nested": ((2, 2), [Shard(0), Shard(0)]),
    "hybrid": ((2, 2), [Replicate(), Shard(0)]),
    "fsdp-over-tp": ((2, 2), [_StridedShard(0, split_factor=2), Shard(0)]),
}


@contextlib.contextmanager
def device_mesh(shape, rank):
    dist.init_process_group("fake", rank=rank, world_size=math.prod(shape), store=FakeStore())
    try:
        yield init_device_mesh("cpu", shape)
    finally:
        dist.destroy_process_group()


def shards_of(layout):
    """Yield each rank's state, while that rank's process group is up."""
    shape, placements = LAYOUTS[layout]
    for rank in range(math.prod(shape)):
        with device_mesh(shape, rank) as ranks:
            yield {
                key: distribute_tensor(tensor.clone(), ranks, placements, src_data_rank=None)
                for key, tensor in STATE.items()
            }


def publish_sharded(mesh, layout, **options):
    size = math.prod(LAYOUTS[layout][0])
    for rank, state in enumerate(shards_of(layout)):
        publish(mesh.agent(f"trainer-{rank}"), 1, state, rank=rank, world_size=size, **options)


@pytest.mark.parametrize("source", LAYOUTS)
def test_any_placement_is_pulled_into_any_other_moving_only_what_is_kept(mesh, reader, source):
    publish_sharded(mesh, source, copy=source != "grid")
    torch.testing.assert_close(weights.pull(reader, "model", verify=True).state, STATE)
    for target, verify, in_place in itertools.product(LAYOUTS, (False, True), (False, True)):
        for state in shards_of(target):
            expected = {key: it.to_local().clone() for key, it in state.items()}
            for tensor in state.values():
                tensor.to_local().fill_(-1)
            pulled = weights.pull(reader, "model", into=state, verify=verify, in_place=in_place)
            torch.testing.assert_close({k: it.to_local() for k, it in state.items()}, expected)
            kept = sum(tensor.nbytes for tensor in expected.values())
            assert verify or source == "grid" or sum(pulled.sources.values()) == kept
            weights.unpublish(reader, "model")  # This also drops its copy.


def test_sharded_replicas_serve_the_shards_that_they_have(mesh):
    publish_sharded(mesh, "columns")
    for rank, state in enumerate(shards_of("columns")):
        weights.pull(mesh.agent(f"replica-{rank}"), "model", into=zeroed(state), offer=True)
    for rank, state in enumerate(shards_of("columns")):
        expected = {key: it.to_local().clone() for key, it in state.items()}
        sources = weights.pull(mesh.agent(), "model", into=zeroed(state)).sources
        torch.testing.assert_close({k: it.to_local() for k, it in state.items()}, expected)
        assert sources.keys() == {f"replica-{rank}"}


def zeroed(state):
    for tensor in state.values():
        tensor.to_local().zero_()
    return state


@pytest.mark.parametrize("target", ["rows", "columns", "grid"])
def test_a_module_of_dtensors_fetches_only_its_share(mesh, target):
    publish_sharded(mesh, "columns")
    for state in shards_of(target):
        expected = {key: it.to_local().clone() for key, it in state.items()}
        module = torch.nn.Module()
        for key, tensor in zeroed(state).items():
            module.register_buffer(key, tensor)
        fetched = weights.fetch(mesh.agent(), "model", like=module).wait(DEADLINE)
        assert sum(fetched.sources.values()) == sum(it.nbytes for it in expected.values())
        fetched.apply(module)
        torch.testing.assert_close({k: it.to_local() for k, it in state.items()}, expected)
        with pytest.raises(ValueError, match="was not fetched"):
            fetched.apply({"uneven": torch.zeros(7, 5)})


def test_a_snapshot_indexes_across_shards_as_numpy_does(ctrl_url):
    whole = STATE["uneven"].numpy()
    with Mesh(ctrl_url) as mesh:
        publish_sharded(mesh, "grid")
        snapshot = weights.open(mesh.agent(), "model")

        @settings(derandomize=True, deadline=None, max_examples=150)
        @given(basic_indices(whole.shape, allow_newaxis=True))
        def check(key):
            expected, view = np.asarray(whole[key]), snapshot["uneven"][key]
            assert np.array_equal(view.read().wait(DEADLINE), expected)
            if expected.ndim:
                assert np.array_equal(view[::-2].read().wait(DEADLINE), expected[::-2])

        check()
        fused = torch.full((9, 8), -1.0)
        snapshot["uneven"][2:6].read(out=fused[1:5, 2:7]).wait(DEADLINE)
        assert torch.equal(fused[1:5, 2:7], STATE["uneven"][2:6])
        assert (fused == -1).sum() == 72 - 20
        with pytest.raises(ValueError, match=r"float32 \(7, 5\).*float32 \(9, 8\)"):
            snapshot["uneven"].read(out=fused)


def test_what_is_not_a_whole_tensor_is_refused(mesh, trainer, reader):
    with device_mesh((3,), 0) as ranks:
        sharded = {"w": distribute_tensor(torch.ones(6), ranks, [Shard(0)], src_data_rank=None)}
        with pytest.raises(ValueError, match="world_size"):
            publish(trainer, 1, sharded)
        with pytest.raises(ValueError, match=r"'w': .*Partial"):
            publish(trainer, 1, {"w": DTensor.from_local(torch.ones(2), ranks, [Partial()])})
        strided = [_StridedShard(0, split_factor=2)]
        with pytest.raises(ValueError, match="not one box"):
            publish(trainer, 1, {"w": DTensor.from_local(torch.ones(2), ranks, strided)})
        for rank, agent in enumerate((trainer, mesh.agent())):
            publish(agent, 1, sharded, rank=rank, world_size=2)
    with pytest.raises(VersionUnavailable, match="do not cover it"):
        weights.pull(reader, "model")
