"""The forms that a state takes, on either side."""

import numpy as np
import pytest
import torch

from meshrdma import MeshError, VersionUnavailable, weights
from tests.weights.support import assert_same, bytes_served, publish, state_of


def tied_model(seed, *, tied=True):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(
        torch.nn.Embedding(50, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 50, bias=False)
    )
    if tied:
        model[2].weight = model[0].weight
    return model


def distinct_bytes(model):
    return sum({it.data_ptr(): it.nbytes for it in model.state_dict().values()}.values())


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize(
    "form", [lambda m: m, lambda m: m.state_dict(), lambda m: list(m.state_dict().items())]
)
def test_tied_weights_move_once_whether_or_not_the_reader_ties_them(trainer, reader, form, copy):
    publish(trainer, 1, form(model := tied_model(0)), copy=copy)
    for into in (tied_model(1), tied_model(2, tied=False), None):
        pulled = weights.pull(reader, "model", into=into, verify=True)
        assert 0 < pulled.sources["trainer"] <= distinct_bytes(model)
        weights.unpublish(reader, "model")  # This also drops its copy.
        state = pulled.state if into is None else into.state_dict()
        torch.testing.assert_close(dict(state), dict(model.state_dict()), rtol=0, atol=0)
    assert state["0.weight"] is state["2.weight"]


def test_tied_weights_from_a_generator_move_once_into_tied_ones(trainer, reader):
    publish(trainer, 1, iter((model := tied_model(0)).state_dict().items()))
    pulled = weights.pull(reader, "model", into=(into := tied_model(1)), verify=True)
    assert 0 < pulled.sources["trainer"] <= distinct_bytes(model)
    torch.testing.assert_close(into.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_pull_refuses_to_tie_weights_that_differ(trainer, reader):
    publish(trainer, 1, tied_model(0, tied=False))
    with pytest.raises(ValueError, match=r"'0.weight' and '2.weight' are tied here"):
        weights.pull(reader, "model", into=tied_model(1))


def test_a_generator_may_fill_one_buffer_again_and_again(trainer, reader):
    expected = state_of(1, 40, 20_000)

    def pairs():
        buffer = np.empty(20_000, np.int64)
        for key, tensor in expected.items():
            buffer[:] = tensor
            yield key, buffer

    publish(trainer, 1, pairs())
    assert_same(weights.pull(reader, "model", verify=True).state, expected)


@pytest.mark.parametrize("copy", [True, False])
def test_odd_layouts(trainer, reader, copy):
    matrix = np.arange(3_000_000, dtype=np.float32).reshape(1500, 2000)
    state = {
        "transposed": matrix.T,
        "reversed": matrix[::-3, 5:9],
        "scalar": np.array(7, np.int8),
        "empty": np.zeros((0, 3)),
        "expanded": np.broadcast_to(np.arange(3), (2, 3)),
        "complex": np.array([1j, 2]),
        "flags": np.array([True, False]),
    }
    publish(trainer, 1, state, copy=copy)
    assert_same(weights.pull(reader, "model", verify=True).state, state)


@pytest.mark.parametrize("dtype", [torch.bfloat16, np.float16, "bfloat16"])
def test_dtype_converts_floating_point_tensors_alone(trainer, reader, dtype):
    state = {"w": torch.randn(4, 3).t(), "steps": torch.tensor(2**40), "array": np.ones(2)}
    publish(trainer, 1, state, dtype=dtype)
    pulled = weights.pull(reader, "model", verify=True).state
    kind = torch.float16 if dtype is np.float16 else torch.bfloat16
    assert torch.equal(pulled["w"], state["w"].to(kind))
    assert (pulled["steps"].item(), pulled["array"].tolist()) == (2**40, [1, 1])
    assert pulled["array"].itemsize == 2


def test_every_mismatch_is_reported_together_before_a_byte_moves(trainer, reader):
    publish(trainer, 1, state_of(1, 4))
    into = {
        "w0": np.zeros(1000, np.int64),
        "w1": np.zeros(999, np.int64),
        "w2": np.zeros(1000, np.float64),
        "w3": np.broadcast_to(np.zeros(1, np.int64), 1000),
        "w9": np.zeros(1),
    }
    with pytest.raises(ValueError, match="nothing was changed") as caught:
        weights.pull(reader, "model", into=into)
    assert str(caught.value).splitlines()[1:] == [
        "  'w1' is int64 (1000,) there and int64 (999,) here",
        "  'w2' is int64 (1000,) there and float64 (1000,) here; pass cast=True to convert it",
        "  'w3' is read-only or expanded here",
        "  'w9' is not in it",
    ]
    assert not into["w0"].any()


def test_ranks_that_disagree_on_a_plain_tensor(mesh, reader):
    ranks = [mesh.agent() for _ in range(2)]
    for rank, agent in enumerate(ranks):
        publish(agent, 1, {"w": np.full(2**18, rank)}, rank=rank, world_size=2)
        publish(agent, 2, {"w": np.zeros(rank + 1)}, rank=rank, world_size=2)
    with pytest.raises(VersionUnavailable, match="different values for the same elements of 'w'"):
        weights.pull(reader, "model", version=1)
    with pytest.raises(VersionUnavailable, match="must be a DTensor"):
        weights.pull(reader, "model")


def test_progress_counts_every_byte(trainer, reader, capsys):
    publish(trainer, 1, state_of(1, 3, 2**20))
    steps = []
    weights.pull(reader, "model", progress=lambda *step: steps.append(step))
    assert steps == [(n * 2**23, 3 * 2**23) for n in (1, 2, 3)]
    weights.pull(reader, "model", progress=True)
    assert "model v1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("state", "options", "error", "message"),
    [
        ({"a": np.ones(1), "extra": {1}}, {}, TypeError, "'extra': a set is not a tensor"),
        ({1.5: np.ones(1)}, {}, TypeError, "keys"),
        ({"a.b": np.ones(1), "a": {"b": np.ones(1)}}, {}, ValueError, "two tensors at 'a.b'"),
        ({"a": np.ones(1), "n": 2**70}, {}, ValueError, "64 bits"),
        ({}, {}, ValueError, "empty"),
        (iter(()), {}, ValueError, "empty"),
        (torch.nn.ReLU(), {}, ValueError, "empty"),
        ({"a": np.ones(1)}, {"metadata": {"b": np.ones(1)}}, TypeError, "metadata"),
        ([("a", np.ones(1))] * 2, {}, ValueError, "twice"),
        ([np.ones(1)], {}, TypeError, "pairs"),
        (5, {}, TypeError, "mapping"),
        ({}, {"rank": 1}, ValueError, "rank"),
        ({}, {"keep": 0}, ValueError, "keep"),
        ({}, {"dtype": np.int8}, ValueError, "floating"),
        ({}, {"dtype": np.float16, "copy": False}, ValueError, "copy=False"),
    ],
)
def test_a_bad_publish_loses_nothing(trainer, reader, state, options, error, message):
    publish(trainer, 1, keep=1)
    before = bytes_served(trainer)
    with pytest.raises(error, match=message):
        weights.publish(trainer, "model", state, version=2, **{"keep": 1} | options)
    assert (weights.latest(reader, "model", timeout=0), bytes_served(trainer)) == (1, before)
    publish(trainer, 2)


def test_a_generator_may_free_each_tensor_once_it_has_been_taken(trainer, reader):
    def gather():  # as FSDP does
        for key in "ab":
            yield key, (tensor := torch.ones(4))
            tensor.untyped_storage().resize_(0)

    publish(trainer, 1, gather())
    into = {key: torch.zeros(4) for key in "ab"}
    assert weights.pull(reader, "model", into=into).state["b"].tolist() == [1] * 4
    publish(trainer, 2, into)
    for tensor in into.values():
        tensor.untyped_storage().resize_(0)


def test_a_generator_that_publishes_is_refused_and_does_not_deadlock(trainer):
    def nested():
        yield "a", np.ones(4)
        publish(trainer, 2, {"b": np.ones(4)})

    with pytest.raises(MeshError, match="in the middle of publishing"):
        publish(trainer, 1, nested())
