"""`view` and `permute` of remote tensors, compared with torch's, and lookups of known names."""

import itertools
import math

import numpy as np
import pytest
import torch

from meshrdma import RegionNotFound
from tests.support.waiting import DEADLINE


@pytest.fixture
def both(owner, reader):
    tensor = torch.arange(48, dtype=torch.int32).reshape(2, 4, 6)
    owner.register_tensor("tensor", tensor)
    return tensor, reader.remote("owner", "tensor")


def shapes_of(count):
    sizes = [size for size in range(1, count + 1) if count % size == 0]
    every = (itertools.product(sizes, repeat=rank) for rank in range(5))
    return [shape for shape in itertools.chain(*every) if math.prod(shape) == count]


@pytest.mark.parametrize(
    "key", [..., np.s_[:, :2], np.s_[..., ::2], np.s_[:, 1:2, 1:5], np.s_[1, None], (0, 0, 0)]
)
def test_every_view_of_every_permutation_is_torchs(both, key):
    tensor, remote = (it[key] for it in both)
    for dims in itertools.permutations(range(tensor.ndim)):
        here, there = tensor.permute(dims), remote.permute(dims)
        for shape in shapes_of(tensor.numel()):
            try:
                expected = here.view(shape)
            except RuntimeError:
                with pytest.raises(ValueError, match="not contiguous"):
                    there.view(shape)
            else:
                assert torch.equal(there.view(shape).read().wait(DEADLINE), expected)


def test_the_forms_of_the_arguments(both):
    tensor, remote = both
    assert remote.view(-1).shape == remote.view(np.int64(48)).shape == (48,)
    assert remote.view(3, -1, 2).shape == remote.view([3, 8, 2]).shape == (3, 8, 2)
    assert remote.view(tensor.shape).shape == (2, 4, 6)
    assert remote.permute(-1, 0, 1).shape == (6, 2, 4)
    assert remote[:0].view(3, -1).read().wait(DEADLINE).shape == (3, 0)


def test_a_reversed_array_is_viewed_in_its_own_order(owner, reader):
    owner.register_tensor("tensor", array := np.arange(12)[::-1])
    viewed = reader.remote("owner", "tensor").view(3, 4)
    assert np.array_equal(viewed.read().wait(DEADLINE), array.reshape(3, 4))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float32])
def test_a_view_as_another_dtype_is_torchs(both, dtype):
    tensor, remote = both
    viewed = remote[:, 1:3].view(dtype).read().wait(DEADLINE)
    assert viewed.dtype == dtype
    assert torch.equal(viewed, tensor[:, 1:3].view(dtype))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda it: it.view(5, -1), ValueError, "does not fit the 48 elements"),
        (lambda it: it.view(49), ValueError, "does not fit"),
        (lambda it: it.view(-1, -1), ValueError, "does not determine"),
        (lambda it: it[:0].view(0, -1), ValueError, "does not determine"),
        (lambda it: it.view(-2, -24), ValueError, "each size"),
        (lambda it: it.view(48, *[1] * 64), ValueError, "at most 64"),
        (lambda it: it.view(48.0), TypeError, "each size"),
        (lambda it: it.view(), TypeError, "a shape or a dtype"),
        (lambda it: it.view(object), TypeError, "cannot have the dtype"),
        (lambda it: it[..., ::2].view(np.uint8), ValueError, "last axis"),
        (lambda it: it[..., :3].view(np.int64), ValueError, "multiple of 8"),
        (lambda it: it[0, 0, 0].view(np.uint8), ValueError, "last axis"),
        (lambda it: it.permute(0, 1), ValueError, "each axis"),
        (lambda it: it.permute(0, 1, -2), ValueError, "each axis"),
        (lambda it: it.permute(0, 1, 5), ValueError, "each axis"),
    ],
)
def test_what_is_refused(both, call, error, message):
    with pytest.raises(error, match=message):
        call(both[1])


def test_the_blocks_of_several_layers_are_split_before_they_are_read(owner, reader):
    layers = {name: torch.rand(2, 3, 8, 5) for name in ("one", "two")}
    owner.register_tensors(layers)
    halves = reader.remote("owner", list(layers)).view(2, 6, 4, 5).permute(1, 0, 2, 3)
    outs = [torch.zeros(1, 2, 4, 5) for _ in layers]
    halves.read_blocks(outs, remote_blocks=[3], local_blocks=[0], dim=0).wait(DEADLINE)
    for out, layer in zip(outs, layers.values(), strict=True):
        assert torch.equal(out[0], layer[:, 1, 4:])


def test_a_lookup_is_done_on_return_while_its_names_are_known(both, owner, reader):
    for names in ("tensor", ["tensor", "tensor"]):
        lookup = reader.remote_async("owner", names)
        assert lookup.done()
        assert not lookup.cancel()
        assert lookup.wait(0).shape == (2, 4, 6)
    owner.unregister_memory_region("tensor")
    with pytest.raises(RegionNotFound):
        reader.remote_async("owner", "tensor").wait(DEADLINE)
