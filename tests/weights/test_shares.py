"""Ranks of an engine that each fetch, check and offer the parts that their loader takes."""

import pytest
import torch

from meshrdma import ChecksumMismatch, VersionUnavailable, weights
from tests.support.waiting import DEADLINE
from tests.weights.support import publish

MIB = 2**20
STATE = {"experts": torch.rand(2, 4, 256, 1024), "norm": torch.rand(8), "unused": torch.rand(8)}


def load(pairs, rank, world_size):
    """Take some of the chunks of each expert, which do not lie together."""
    experts, norm = torch.zeros(2, 4 // world_size, 256, 1024), None
    for name, tensor in pairs:
        if name == "experts":
            for target, expert in zip(experts, tensor.unsqueeze(0)[0].unbind(), strict=True):
                target.copy_(expert.chunk(world_size)[rank])
        elif name == "norm":
            norm = tensor + 1
    return experts, norm


def parts_for(agent, rank, world_size):
    parts = []
    with weights.open(agent, "model") as snapshot:
        load(snapshot.lazy(record=parts.append), rank, world_size)
    return parts


def fetch_share(agent, rank, world_size):
    parts = parts_for(agent, rank, world_size)
    fetching = weights.fetch(
        agent, "model", like=parts, offer=True, rank=rank, world_size=world_size
    )
    fetched = fetching.wait(DEADLINE)
    loaded = load(fetched.lazy(), rank, world_size)
    torch.testing.assert_close(loaded, load(STATE.items(), rank, world_size), rtol=0, atol=0)
    return fetched


def test_recording_lists_the_parts_and_reads_nothing(trainer, reader):
    publish(trainer, 1, STATE)
    parts = []
    with weights.open(reader, "model") as snapshot:
        before = reader.stats()["bytes_read"]
        experts, norm = load(snapshot.lazy(record=parts.append), 1, 2)
        assert reader.stats()["bytes_read"] == before
    assert (experts.any().item(), norm.tolist()) == (False, [1] * 8)
    assert [(it.key, it.ranges[:2]) for it in parts] == [
        ("experts", (range(0, 1), range(2, 4))),
        ("experts", (range(1, 2), range(2, 4))),
        ("norm", (range(8),)),
    ]


def test_a_fetch_of_parts_reads_no_chunk_between_them(trainer, reader):
    publish(trainer, 1, STATE)
    assert fetch_share(reader, 1, 2).sources == {"trainer": 4 * MIB + 32}


def test_a_tensor_with_a_gap_cannot_be_applied_whole(trainer, reader):
    publish(trainer, 1, STATE)
    experts = weights.open(reader, "model")["experts"]
    fetching = weights.fetch(reader, "model", like=[experts[0, 0], experts[1, 3]], verify=True)
    with pytest.raises(ValueError, match="was not fetched"):
        fetching.wait(DEADLINE).apply({"experts": torch.zeros(2, 4, 256, 1024)})


def test_parts_must_fit_the_version(trainer, reader):
    publish(trainer, 1, STATE)
    parts = parts_for(reader, 0, 2)
    publish(trainer, 2, STATE | {"norm": torch.rand(9)})
    with pytest.raises(ValueError, match=r"version 2 of 'model' has no tensor 'norm' of shape"):
        weights.fetch(reader, "model", like=parts).wait(DEADLINE)
    with pytest.raises(TypeError, match="must hold ShardedTensor objects"):
        weights.fetch(reader, "model", like=[STATE["norm"]])
    with pytest.raises(ValueError, match="rank"):
        weights.fetch(reader, "model", rank=2, world_size=2)


def test_the_offers_of_all_ranks_together_keep_a_version(mesh, trainer, reader):
    publish(trainer, 1, STATE)
    first, second = mesh.agent("first"), mesh.agent("second")
    fetch_share(first, 0, 2)
    fetch_share(second, 1, 2)
    trainer.shutdown()
    assert fetch_share(reader, 0, 1).sources.keys() == {"first", "second"}
    with pytest.raises(VersionUnavailable, match="lack or have withdrawn some of 'unused'"):
        weights.pull(mesh.agent(), "model")

    reader.shutdown()
    second.shutdown()
    with pytest.raises(VersionUnavailable, match="has not been published"):
        weights.latest(mesh.agent(), "model", timeout=0)


def test_a_copy_is_offered_again_after_a_later_fetch_has_failed(mesh, trainer, reader):
    publish(trainer, 1, STATE)
    fetched = weights.fetch(reader, "model", offer=True).wait(DEADLINE)
    publish(trainer, 2, changing := {"w": torch.ones(4)}, copy=False)
    changing["w"][0] = 2
    with pytest.raises(ChecksumMismatch):
        weights.fetch(reader, "model", offer=True).wait(DEADLINE)
    trainer.shutdown()
    for _ in range(2):
        fetched.offer()
        torch.testing.assert_close(weights.pull(mesh.agent(), "model").state, STATE, rtol=0, atol=0)
    with pytest.raises(ValueError, match="never offered"):
        weights.fetch(mesh.agent(), "model").wait(DEADLINE).offer()


def test_digests_are_equal_for_equal_values(trainer, reader):
    state = {"a": torch.ones(4), "b": torch.ones(4), "c": torch.zeros(4)}
    snapshots = []
    for version, each in enumerate([state, state, state | {"c": torch.ones(4)}]):
        publish(trainer, version, each)
        snapshots.append(weights.open(reader, "model"))
    first, same, other = snapshots
    assert first.digest() == same.digest() != other.digest()
    assert first.digest("a") == first.digest("b") == other.digest("c") != first.digest("c")


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_a_reader_of_columns_fetches_only_their_bands(mesh, trainer, reader, dtype):
    state = {"a.down": (tied := torch.rand(64, 100)), "b.down": tied, "bias.down": torch.rand(9)}
    state |= {"array.down": torch.rand(2, 3, 10).numpy(), "up": torch.rand(64, 100)}
    publish(trainer, 1, state, bands={"*.down": 4}, dtype=dtype)
    expected = {key: torch.as_tensor(it).to(dtype) for key, it in state.items()}
    snapshot = weights.open(reader, "model")
    parts = [snapshot[key][:, 50:] for key in ("a.down", "b.down", "up")]
    fetched = weights.fetch(reader, "model", like=parts, offer=True).wait(DEADLINE)
    assert fetched.sources == {"trainer": expected["a.down"].nbytes // 2 + expected["up"].nbytes}
    assert fetched["b.down"][:, 50:].read().wait().equal(expected["b.down"][:, 50:])
    pulled = weights.pull(mesh.agent(), "model").state
    pulled = {key: torch.as_tensor(it) for key, it in pulled.items()}
    torch.testing.assert_close(pulled, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("options", "share"), [({}, 4), ({"bands": {}}, 1), ({"copy": False}, 1)])
def test_the_usual_matrices_have_bands_by_default(trainer, reader, options, share):
    matrix, key = torch.rand(512, 1024), "layers.0.mlp.down_proj.weight"
    publish(trainer, 1, {key: matrix}, **options)
    part = weights.open(reader, "model")[key][:, 256:512]
    fetched = weights.fetch(reader, "model", like=[part], verify=True).wait(DEADLINE)
    assert fetched.sources == {"trainer": matrix.nbytes // share}
    assert fetched[key][:, 256:512].read().wait().equal(matrix[:, 256:512])


def test_bad_bands_are_refused(trainer):
    for options, error in [
        ({"bands": 8}, TypeError),
        ({"bands": {"*": 0}}, ValueError),
        ({"bands": {"*": 2}, "copy": False}, ValueError),
    ]:
        with pytest.raises(error, match="bands"):
            publish(trainer, 1, STATE, **options)
