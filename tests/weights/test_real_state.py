"""Nested states, metadata and safetensors files."""

import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from meshrdma import weights
from tests.support.waiting import DEADLINE
from tests.weights.support import publish


def nested(value):
    return {
        "state": {0: {"step": torch.tensor(value), "moments": [np.full(3, value), np.ones(2)]}},
        "groups": [{"lr": value / 10, "betas": (0.9, value), "name": str(value), "on": None}],
        "raw": bytes([value]),
        "empty": {},
        "infinite": math.inf,
    }


@pytest.mark.parametrize("options", [{}, {"offer": True}, {"in_place": True}])
def test_a_nested_state_comes_back_as_it_was(trainer, reader, options):
    publish(trainer, 1, nested(7))
    assert repr(weights.pull(reader, "model", **options).state) == repr(nested(7))
    moment = (into := nested(1))["state"][0]["moments"][0]
    weights.pull(reader, "model", into=into, **options)
    assert repr(into) == repr(nested(7))
    assert into["state"][0]["moments"][0] is moment


def test_an_empty_part_of_a_mapping_is_given_new_tensors(trainer, reader):
    publish(trainer, 1, nested(7))
    into = {"state": {}, "raw": None}
    weights.fetch(reader, "model", like=into).wait(DEADLINE).apply(into)
    assert repr(into) == repr({key: nested(7)[key] for key in into})
    with pytest.raises(ValueError, match=r"into\['epoch'\] is not in it"):
        weights.pull(reader, "model", into={"epoch": 3})


def test_the_ranks_nested_states_are_joined(mesh, reader):
    for rank in range(2):
        state = {"layers": {rank: np.full(1, rank)}, "lr": math.nan}
        publish(mesh.agent(), 1, state, rank=rank, world_size=2, metadata={f"host{rank}": rank})
    pulled = weights.pull(reader, "model")
    assert repr(pulled.state) == repr(
        {"layers": {0: np.full(1, 0), 1: np.full(1, 1)}, "lr": math.nan}
    )
    assert pulled.metadata == {"host0": 0, "host1": 1}


def test_metadata_arrives_as_it_was_when_it_was_published(mesh, trainer, reader):
    metadata = {"step": np.int64(3), "tags": ["a"]}
    publishing = weights.publish(trainer, "model", {"w": np.ones(1)}, version=1, metadata=metadata)
    metadata["tags"].append("b")
    publishing.wait(DEADLINE)
    assert weights.pull(reader, "model", offer=True).metadata == {"step": 3, "tags": ["a"]}
    trainer.shutdown()
    assert weights.open(mesh.agent(), "model").metadata == {"step": 3, "tags": ["a"]}


TENSORS = {
    str(dtype): torch.arange(6).view(2, 3).to(dtype)
    for dtype in (torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float8_e4m3fn)
} | {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 2)}


@pytest.mark.parametrize("copy", [True, False])
def test_a_safetensors_file(trainer, reader, tmp_path, copy):
    save_file(TENSORS, file := tmp_path / "é model.safetensors", {"format": "pt"})
    publish(trainer, 1, str(file), copy=copy)
    file.write_bytes(b"")
    torch.testing.assert_close(weights.pull(reader, "model").state, TENSORS, rtol=0, atol=0)


def test_a_folders_index_chooses_its_files(trainer, reader, tmp_path):
    for name, value in (("consolidated", 1), ("model-1", 2)):
        save_file({"w": torch.tensor(value)}, tmp_path / f"{name}.safetensors")
    (tmp_path / "._model-1.safetensors").write_bytes(b"\0\5\26\7")
    with pytest.raises(ValueError, match=r"'w' is in .* and in another file"):
        publish(trainer, 1, tmp_path)
    index = {"weight_map": {"w": "model-1.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    publish(trainer, 1, tmp_path)
    assert weights.pull(reader, "model").state["w"] == 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda it: it[:-1], "are not all there"),
        (lambda it: it[:20], "header is cut short"),
        (lambda it: b"", "not a whole safetensors file"),
        (lambda it: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (lambda it: it.replace(b"BOOL", b"F4  "), "not supported"),
    ],
)
def test_a_damaged_file_is_named_with_the_cause(trainer, tmp_path, damage, message):
    with pytest.raises(ValueError, match=r"holds no \.safetensors"):
        publish(trainer, 1, tmp_path)
    save_file(TENSORS, file := tmp_path / "model.safetensors")
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ValueError, match=message) as caught:
        publish(trainer, 1, tmp_path)
    assert str(file) in str(caught.value)
