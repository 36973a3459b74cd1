"""The caches of GPU backends and of recurrent layers, in host memory, byte for byte."""

import copy
import itertools
import math

import pytest
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.kv_cache_layout import KVCacheLayout

from meshrdma.integrations.vllm._kv.connector import MeshConnector
from tests.integrations.vllm import kv_engines
from tests.integrations.vllm.kv_engines import LAYERS, UNTOUCHED, Engine, attention, cache_config

pytestmark = pytest.mark.vllm_ci

config, log = kv_engines.config, kv_engines.log

LENGTH = 150
Shapes = mamba_utils.MambaStateShapeCalculator


def tokens_of(engine, rank, layer, table):
    """Return the index of each token of a table within the layer, as bytes `[B, N, H, C]`."""
    cache = engine.caches[rank][layer].view(torch.uint8).transpose(1, 2)
    block, kernel = engine.spec.block_size, cache.shape[1]
    slots = torch.tensor([it * block + at for it in table for at in range(block)])[:LENGTH]
    return cache, (slots // kernel, slots % kernel)


def share(whole, rank, tp, axis=0):
    """Return a rank's heads. With fewer heads than ranks, neighbouring ranks have the same."""
    heads = whole.shape[axis]
    return whole.narrow(axis, rank * heads // tp, max(heads // tp, 1))


def check_attention(source, target, heads, cached=0):
    content = source.spec.state_content_size_bytes
    whole = {it: torch.randint(256, (LENGTH, heads, content), dtype=torch.uint8) for it in LAYERS}
    theirs, mine = source.table(LENGTH), target.table(LENGTH)
    for rank, layer in itertools.product(range(source.tp), LAYERS):
        cache, index = tokens_of(source, rank, layer, theirs)
        cache[index] = share(whole[layer], rank, source.tp, 1).to(source.device)
    assert target.load(LENGTH, mine, source.lend(LENGTH, theirs), cached)
    written = mine[cached // target.spec.block_size :]
    for rank, layer in itertools.product(range(target.tp), LAYERS):
        cache, index = tokens_of(target, rank, layer, mine)
        cache = cache.cpu()
        assert torch.equal(cache[index][cached:], share(whole[layer], rank, target.tp, 1)[cached:])
        blocks = specs.group_kernel_blocks(cache, 24)
        assert (blocks[[it for it in range(24) if it not in written]] == UNTOUCHED).all()


@pytest.mark.parametrize("heads", [1, 2, 6, 12])
@pytest.mark.parametrize(("there", "here"), [(1, 2), (6, 1), (2, 6), (6, 2), (6, 6)])
def test_tensor_parallel_sizes(config, heads, there, here):
    with (
        Engine(config, attention(heads, there), tp=there) as source,
        Engine(config, attention(heads, here), tp=here) as target,
    ):
        check_attention(source, target, heads)


def test_tensor_parallel_sizes_that_do_not_divide_each_other(config):
    with (
        Engine(config, attention(6, 2), tp=2) as two,
        Engine(config, attention(6, 3), tp=3) as three,
    ):
        check_attention(two, three, 6)


@pytest.mark.parametrize(
    ("there", "here"), list(itertools.pairwise(["BHLNC", *KVCacheLayout.__members__]))
)
def test_physical_orders(config, there, here):
    with (
        Engine(config, attention(), layout=there) as source,
        Engine(config, attention(tp=2, block=32), tp=2, layout=here) as target,
    ):
        check_attention(source, target, 4, cached=32)


@pytest.mark.parametrize(
    ("there", "here"),
    [((16, 16), (64, 64)), ((64, 16), (32, 16)), ((96, 32), (80, 16)), ((48, 48), (64, 32))],
)
def test_blocks_and_kernel_blocks(config, there, here):
    with (
        Engine(config, attention(block=there[0]), kernel=there[1]) as source,
        Engine(config, attention(block=here[0]), kernel=here[1]) as target,
    ):
        check_attention(source, target, 4, cached=here[0])


def test_an_fp8_cache(config):
    fp8 = {"dtype": torch.uint8, "kv_quant_mode": specs.KVQuantMode.FP8_PER_TENSOR}
    with (
        Engine(config, attention(tp=2, **fp8), tp=2) as source,
        Engine(config, attention(block=32, **fp8)) as target,
    ):
        check_attention(source, target, 4)


@pytest.mark.parametrize(("backend", "block"), [("FLASHMLA", 32), ("DEEPSEEK_V32_INDEXER", 16)])
def test_mla(config, backend, block):
    mla = {"heads": 1, "kind": specs.MLAAttentionSpec, "max_tp_shards": 1}
    with (
        Engine(config, attention(**mla), tp=4, backend=backend) as source,
        Engine(config, attention(block=block, **mla), tp=2, backend=backend) as target,
    ):
        check_attention(source, target, 1)


def test_an_unknown_packing_moves_only_whole(config, log):
    with (
        Engine(config, attention(), backend="ROCM_ATTN") as source,
        Engine(config, attention(), backend="ROCM_ATTN") as same,
        Engine(config, attention(tp=2), tp=2, backend="ROCM_ATTN") as split,
    ):
        check_attention(source, same, 4)
        assert not split.load(LENGTH, split.table(LENGTH), source.lend(LENGTH, [1] * 10))
    assert "needs the same block size and tensor parallelism" in log.text


@pytest.mark.parametrize(
    ("spec", "backend", "cause"),
    [
        (attention(dtype=torch.float16), "FLASH_ATTN", "as FLASH_ATTN torch.float16"),
        (attention(), "FLASHINFER", "as FLASHINFER torch.bfloat16"),
        (attention(head_size=16), "FLASH_ATTN", "has the shape (4, 16, 32, 2)"),
        (attention(heads=2), "FLASH_ATTN", "has the shape (2, 16, 16, 2)"),
        (attention(kind=specs.SlidingWindowSpec, sliding_window=9), "FLASH_ATTN", "a window cache"),
    ],
)
def test_another_cache_on_the_far_side_is_refused_untouched(config, log, spec, backend, cause):
    with Engine(config, spec, backend=backend) as source, Engine(config, attention()) as target:
        source.caches[0][LAYERS[0]].zero_()
        assert not target.load(LENGTH, target.table(LENGTH), source.lend(LENGTH, [1] * 10))
        assert (target.caches[0][LAYERS[0]].view(torch.uint8) == UNTOUCHED).all()
    assert cause in log.text


def test_another_dtype_of_the_model_is_refused(config, log):
    other = copy.deepcopy(config)
    other.model_config.dtype = torch.float16
    with Engine(other, attention()) as source, Engine(config, attention()) as target:
        assert not target.load(LENGTH, target.table(LENGTH), source.lend(LENGTH, [1] * 10))
    assert 'dtype is "torch.float16", but this one\'s is "torch.float32"' in log.text


# Each kind has vLLM's shapes, the heads and width of each projection, and the recurrent heads.
RECURRENT = {
    "MAMBA1": (lambda tp: Shapes.mamba1_state_shape(tp, 16, 5, 4), [(16, 1)], 16),
    "MAMBA2": (
        lambda tp: Shapes.mamba2_state_shape(tp, 24, 4, 8, 3, 5, 4),
        [(8, 3), (4, 5), (4, 5)],
        8,
    ),
    "MAMBA2 with one group": (
        lambda tp: Shapes.mamba2_state_shape(tp, 24, 1, 8, 3, 5, 4),
        [(8, 3), (1, 5), (1, 5)],
        8,
    ),
    "GDN_ATTN": (
        lambda tp: Shapes.gated_delta_net_state_shape(tp, 4, 8, 5, 3, 4),
        [(4, 5), (4, 5), (8, 3)],
        8,
    ),
    "SHORT_CONV": (lambda tp: Shapes.short_conv_state_shape(tp, 16, 4), [(16, 1)], 0),
    "LINEAR": (lambda tp: Shapes.linear_attention_state_shape(8, tp, 3), [], 8),
}


@pytest.fixture(params=["SD", "DS"])
def conv_layout(request, monkeypatch):
    monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", request.param)
    mamba_utils.get_conv_state_layout.cache_clear()
    yield request.param
    mamba_utils.get_conv_state_layout.cache_clear()


@pytest.mark.parametrize("kind", RECURRENT)
@pytest.mark.parametrize(("there", "here"), [(4, 1), (2, 4)])
def test_recurrent_states(config, conv_layout, kind, there, here):
    shapes_of, projections, heads = RECURRENT[kind]
    inputs = [torch.randn(count, width, 3, dtype=torch.bfloat16) for count, width in projections]
    recurrent = torch.randn(heads, math.prod(shapes_of(1)[-1][1:]))

    def state(rank, tp):
        parts = [share(recurrent, rank, tp)] if heads else []
        if inputs:
            conv = torch.cat([share(it, rank, tp).flatten(0, 1) for it in inputs])
            parts.insert(0, conv if conv_layout == "DS" else conv.T)
        return torch.cat([it.flatten().view(torch.int8) for it in parts])

    def engine(tp, block):
        dtypes = (torch.bfloat16,) * bool(inputs) + (torch.float32,) * bool(heads)
        mamba_type = MambaAttentionBackendEnum[kind.split()[0]]
        spec = specs.MambaSpec(block, shapes_of(tp), dtypes, 4096, mamba_type, "align")
        return Engine(config, spec, tp=tp)

    with engine(there, 64) as source, engine(here, 100) as target:
        for rank, layer in itertools.product(range(there), LAYERS):
            source.caches[rank][layer][5] = state(rank, there)
        assert target.load(LENGTH, [0, 9], source.lend(LENGTH, [0, 0, 5]))
        for rank, layer in itertools.product(range(here), LAYERS):
            assert torch.equal(target.caches[rank][layer][9, 0, 0], state(rank, here))
            assert (target.caches[rank][layer][:9] == UNTOUCHED).all()


@pytest.mark.parametrize(
    ("spec", "parallel", "extra", "cause"),
    [
        (attention(), {"decode_context_parallel_size": 2}, {}, "--decode-context-parallel-size"),
        (attention(), {"prefill_context_parallel_size": 2}, {}, "--prefill-context-parallel-size"),
        (attention(kind=specs.CircularBufferSpec), {}, {}, "CircularBufferSpec"),
        (attention(tokens_per_state=4), {}, {}, "compresses several tokens"),
        (attention(), {}, {"kv_lease_duration": 0}, "kv_lease_duration"),
        (attention(), {}, {"kv_lease_time": 5}, "unknown field `kv_lease_time`"),
    ],
)
def test_what_cannot_be_right_is_refused_at_start_up(config, spec, parallel, extra, cause):
    config = copy.deepcopy(config)
    vars(config.parallel_config).update(parallel)
    config.kv_transfer_config.kv_connector_extra_config = extra
    with pytest.raises(ValueError, match=cause):
        MeshConnector(config, KVConnectorRole.SCHEDULER, cache_config(spec, KVCacheLayout.LBHNC))


def test_the_options_that_tune_nixl_are_accepted(config):
    config = copy.deepcopy(config)
    extra = {"backends": ["UCX"], "num_threads": 8, "kv_lease_duration": "60"}
    config.kv_transfer_config.kv_connector_extra_config = extra
    with Engine(config, attention()) as source, Engine(config, attention()) as target:
        check_attention(source, target, 4)
