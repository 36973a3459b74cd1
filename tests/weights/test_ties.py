"""Keys that share memory, at the publisher or at the reader."""

import numpy as np
import pytest
import torch

from meshrdma import VersionUnavailable, weights
from tests.weights.support import assert_same, publish


def test_a_generators_equal_tensors_are_not_tied(trainer, reader):
    buffer = np.zeros(100)
    publish(trainer, 1, ((key, buffer) for key in ("mean", "bias")))
    state = weights.pull(reader, "model", verify=True).state
    assert_same(state, {"mean": buffer, "bias": buffer})
    assert not np.shares_memory(state["mean"], state["bias"])


@pytest.mark.parametrize("copy", [True, False])
def test_views_whose_strides_are_equal_only_in_number_are_not_tied(trainer, reader, copy):
    row = np.arange(16, dtype=np.float32)
    state = {"bytes": row[:4], "elements": torch.from_numpy(row)[::4]}
    publish(trainer, 1, state, copy=copy)
    assert_same(weights.pull(reader, "model").state, state)


def test_a_tie_on_one_rank_binds_the_others(mesh, reader):
    ones, first, second = np.ones(4), mesh.agent(), mesh.agent()
    for version, value in enumerate((1.0, 0.0)):
        publish(first, version, {"a": np.full(4, value)}, rank=0, world_size=2)
        publish(second, version, {"a": ones, "b": ones}, rank=1, world_size=2)
    assert_same(weights.pull(reader, "model", version=0).state, {"a": ones, "b": ones})
    with pytest.raises(VersionUnavailable, match="different values"):
        weights.pull(reader, "model")


def test_an_offer_refuses_to_tie_weights_that_differ(trainer, reader):
    publish(trainer, 1, {"a": np.ones(4), "b": np.full(4, 2.0)})
    both = np.zeros(4)
    with pytest.raises(ValueError, match="'a' and 'b' are tied here"):
        weights.pull(reader, "model", into={"a": both, "b": both}, offer=True)
    assert not both.any()


def test_tensors_that_would_overwrite_each_other_are_refused(trainer, reader):
    size = 2**18
    publish(trainer, 1, state := {key: np.full(size, ord(key)) for key in "abcd"})
    row, columns = np.zeros(size + 9, np.int64), np.zeros((size, 2), np.int64)
    into = {"a": row[:-9], "b": row[9:], "c": columns[:, 0], "d": columns[:, 1]}
    with pytest.raises(ValueError, match=r"'a' overlaps.*\n.*'b' overlaps another tensor here$"):
        weights.pull(reader, "model", into=into)
    assert not row.any()
    assert not columns.any()
    into["b"] = np.zeros(size, np.int64)
    assert_same(weights.pull(reader, "model", into=into).state, state)
