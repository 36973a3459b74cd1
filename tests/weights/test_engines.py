"""Lazy tensors and prefetching, for engines that have a layout of their own."""

import asyncio

import pytest
import torch

from meshrdma import ChecksumMismatch, weights
from tests.support.waiting import DEADLINE, eventually
from tests.weights.support import publish

STATE = {f"{part}_proj": torch.rand(512, 1024) for part in "qkv"}  # Each has two chunks.


@pytest.fixture(params=["snapshot", "verified", "offered", "fetched"])
def tensors(request, trainer, reader):
    publish(trainer, 1, STATE)
    if request.param == "fetched":
        return weights.fetch(reader, "model").wait(DEADLINE)
    options = {"verify": request.param == "verified", "offer": request.param == "offered"}
    return weights.open(reader, "model", **options)


def load_as_vllm_does(pairs, rank):
    """Fuse the projections, and keep one half of their rows, and of one's columns."""
    qkv, columns = torch.nn.Parameter(torch.zeros(768, 1024)), torch.zeros(512, 512)
    for name, tensor in pairs:
        part = "qkv".index(name[0])
        qkv.data.narrow(0, 256 * part, 256).copy_(tensor.narrow(0, 256 * rank, 256))
        if part == 0:
            columns.copy_(tensor.chunk(2, dim=-1)[rank])
    return qkv, columns


@pytest.mark.parametrize("rank", [0, 1])
def test_a_loader_slices_and_copies_lazy_tensors(tensors, rank):
    loaded = load_as_vllm_does(tensors.lazy(), rank)
    torch.testing.assert_close(loaded, load_as_vllm_does(STATE.items(), rank), rtol=0, atol=0)


def test_a_loader_reads_only_its_own_bytes(trainer, reader):
    publish(trainer, 1, STATE)
    with weights.open(reader, "model") as snapshot:
        before = reader.stats()["bytes_read"]
        qkv, columns = load_as_vllm_does(snapshot.lazy(), 1)
        torch.empty(512, 1024, device="meta").copy_(next(snapshot.lazy())[1])
        assert 0 <= reader.stats()["bytes_read"] - before - qkv.nbytes - columns.nbytes < 1000


@pytest.mark.parametrize(
    "use",
    [
        lambda it: it[3, 5:40:7] + 1,
        lambda it: it.t()[5],
        lambda it: it.reshape(4, -1)[1],
        lambda it: it.to(torch.bfloat16),
        lambda it: it.detach()[-2:].contiguous().clone(),
        lambda it: torch.cat(it.split([500, 12])[::-1]),
        lambda it: torch.zeros(512, 1024).half().copy_(it),
        lambda it: torch.zeros(2, 1024).copy_(it[7]),
        lambda it: torch.tensor([it[1, 2].item(), *it[0, :2].tolist(), *it[2, :2].numpy()]),
    ],
)
def test_any_other_use_of_a_lazy_tensor_reads_it(trainer, reader, use):
    publish(trainer, 1, STATE)
    _, lazy = next(weights.open(reader, "model").lazy())
    assert use(lazy).equal(use(STATE["q_proj"]))
    with pytest.raises(TypeError, match="cannot be changed"):
        lazy.mul_(2)


def test_prefetching_gives_every_tensor_with_for_and_with_async_for(tensors):
    async def gather():
        return {name: tensor async for name, tensor in tensors.prefetch(max_bytes=1)}

    torch.testing.assert_close(dict(tensors.prefetch()), STATE, rtol=0, atol=0)
    torch.testing.assert_close(asyncio.run(gather()), STATE, rtol=0, atol=0)


def test_prefetching_reads_ahead_and_keeps_to_its_budget(trainer, reader):
    publish(trainer, 1, STATE)
    snapshot = weights.open(reader, "model")
    pairs = iter(snapshot.prefetch(max_bytes=5 * 2**20))
    next(pairs)
    eventually(lambda: reader.stats()["bytes_read"] > 4 * 2**20, "the read ahead")
    snapshot["v_proj"][0, 0].read().wait(DEADLINE)  # It follows any read that was submitted.
    assert reader.stats()["bytes_read"] < 5 * 2**20


def test_lazy_reads_are_checked(trainer, reader):
    publish(trainer, 1, state := {"w": torch.ones(4, 4)}, copy=False)
    _, lazy = next(weights.open(reader, "model").lazy())
    state["w"][3, 3] = 0
    with pytest.raises(ChecksumMismatch):
        torch.zeros(4).copy_(lazy[0])


def test_what_a_snapshot_has_read_is_offered(mesh, trainer, reader):
    publish(trainer, 1, STATE)
    with weights.open(mesh.agent("engine"), "model", offer=True) as snapshot:
        load_as_vllm_does(snapshot.lazy(), 0)
        assert weights.pull(reader, "model").sources == {"engine": 4 * 2**20, "trainer": 2 * 2**20}
        dict(snapshot.prefetch())
    trainer.shutdown()
    torch.testing.assert_close(weights.pull(mesh.agent(), "model").state, STATE, rtol=0, atol=0)
