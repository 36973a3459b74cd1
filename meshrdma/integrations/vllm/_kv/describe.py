"""Describes vLLM's KV cache tensors as layers of pages. All knowledge of kernels is here."""

import math
from collections.abc import Mapping

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout
from vllm.v1 import kv_cache_interface as specs

from meshrdma.integrations.vllm._kv.pages import HEAD_AXIS, Kind, Layer, View

# These backends store each head and token where the tensor's strides say. Others may repack pages.
_PLAIN_BACKENDS = {
    "CPU_MLA",
    "CUTLASS_MLA",
    "FLASHINFER",
    "FLASHINFER_MLA",
    "FLASHMLA",
    "FLASH_ATTN",
    "FLASH_ATTN_MLA",
    "FLEX_ATTENTION",
    "TRITON_ATTN",
    "TRITON_FLASHINFER",
    "TRITON_FLASH_ATTN",
    "TRITON_MLA",
}
_PLAIN_QUANTIZATIONS = {specs.KVQuantMode.NONE, specs.KVQuantMode.FP8_PER_TENSOR}

LayerSpecs = dict[str, tuple[int, specs.KVCacheSpec]]


def layer_specs(cache: specs.KVCacheConfig) -> LayerSpecs:
    """Return each layer's cache group and specification."""
    found: LayerSpecs = {}
    for index, group in enumerate(cache.kv_cache_groups):
        own = getattr(group.kv_cache_spec, "kv_cache_specs", {})
        found |= {name: (index, own.get(name, group.kv_cache_spec)) for name in group.layer_names}
    return found


def describe(
    config: VllmConfig, by_name: LayerSpecs, caches: Mapping[str, torch.Tensor]
) -> tuple[dict[str, Layer], dict[str, torch.Tensor]]:
    """Return the layers, and by region name the allocations that hold them, as bytes.

    Layers interleave within an allocation, so a NIC must register it once and not for each layer.
    """
    layers, regions, names = {}, {}, dict[int, str]()
    for name, (group, spec) in by_name.items():
        tensor, storage = caches[name], caches[name].untyped_storage()
        region = names.setdefault(storage.data_ptr(), f"kv/{len(names)}")
        if region not in regions:
            regions[region] = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
        size = tensor.element_size()
        strides = (*(it * size for it in tensor.stride()), 1)
        page = View(region, int(tensor.storage_offset()) * size, (*tensor.shape, size), strides)
        if isinstance(spec, specs.MambaSpec):
            layers[name] = _state_layer(group, spec, page)
        else:
            module = config.compilation_config.static_forward_context[name]
            layers[name] = _attention_layer(group, spec, page, module.get_attn_backend().get_name())
    return layers, regions


def _attention_layer(group: int, spec: specs.AttentionSpec, page: View, backend: str) -> Layer:
    kind: Kind = "full" if isinstance(spec, specs.FullAttentionSpec) else "window"
    packing = f"{backend} {spec.dtype} {spec.kv_quant_mode.name}"
    is_dense = spec.num_head_slots is None and spec.state_content_bytes is None
    is_dense = is_dense and spec.kv_quant_mode in _PLAIN_QUANTIZATIONS
    if is_dense and backend in _PLAIN_BACKENDS:
        return Layer(group, kind, spec.block_size, packing, page, True, [page])
    if is_dense and backend == "CPU_ATTN":
        from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

        isa = _get_attn_isa(spec.dtype, spec.block_size, spec.head_size)
        is_known = isa == "vec" and spec.kv_quant_mode == specs.KVQuantMode.NONE
        parts = _cpu_keys_and_values(page) if is_known else []
        return Layer(group, kind, spec.block_size, f"{packing} {isa}", page, True, parts)
    # The strides of an unknown packing say nothing, so both sides must have the same.
    packing += f" with the strides {page.strides[HEAD_AXIS:]}"
    return Layer(group, kind, spec.block_size, packing, page, spec.max_tp_shards == 1, [])


def _cpu_keys_and_values(page: View) -> list[View]:
    """A head's page holds its keys, transposed, and then its values."""
    blocks, heads, tokens, both, size = page.shape
    width, outer = both // 2, page.strides[:2]
    shape = (blocks, heads, tokens, width, size)
    return [
        View(page.region, page.offset, shape, (*outer, size, tokens * size, 1)),
        View(
            page.region, page.offset + tokens * width * size, shape, (*outer, width * size, size, 1)
        ),
    ]


def _state_layer(group: int, spec: specs.MambaSpec, page: View) -> Layer:
    packing = f"{spec.mamba_type.name} {spec.dtypes} {get_conv_state_layout()}"
    parts = [] if spec.tp_replicated else _state_parts(spec, page)
    return Layer(group, "state", spec.block_size, packing, page, spec.tp_replicated, parts)


def _state_parts(spec: specs.MambaSpec, page: View) -> list[View]:
    """A page holds a convolution's state, a recurrent state, or the one and then the other."""
    blocks, block_stride = page.shape[0], page.strides[0]

    def view(offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> View:
        whole = (blocks, shape[0], 1, *shape[1:]), (block_stride, strides[0], 1, *strides[1:])
        return View(page.region, page.offset + offset, *whole)

    def recurrent(offset: int) -> View:
        head_bytes = math.prod(spec.shapes[-1][1:]) * spec.dtypes[-1].itemsize
        return view(offset, (spec.shapes[-1][0], head_bytes), (head_bytes, 1))

    match spec.mamba_type.name, spec.shapes:
        case "LINEAR", [_]:
            return [recurrent(0)]
        case "SHORT_CONV", [conv]:
            rest = []
        case "MAMBA1" | "MAMBA2" | "GDN_ATTN", [conv, _]:
            rest = [recurrent(math.prod(conv) * spec.dtypes[0].itemsize)]
        case _:
            return []
    size = spec.dtypes[0].itemsize
    if get_conv_state_layout() == "DS":
        channels, steps = conv
        channel_stride, step_stride = steps * size, size
    else:
        steps, channels = conv
        channel_stride, step_stride = size, channels * size
    parts, first = [], 0
    for count, width in _projections(spec, channels):
        strides = (width * channel_stride, channel_stride, step_stride, 1)
        parts.append(view(first * channel_stride, (count // width, width, steps, size), strides))
        first += count
    return parts + rest


def _projections(spec: specs.MambaSpec, channels: int) -> list[tuple[int, int]]:
    """Return, for each projection that feeds the convolution, its channels and those of a head.

    Each projection is divided among the ranks on its own.
    """
    if spec.mamba_type.name not in ("MAMBA2", "GDN_ATTN"):
        return [(channels, 1)]
    heads, value_width, key_width = spec.shapes[1]
    values = (heads * value_width, value_width)
    keys = ((channels - heads * value_width) // 2, key_width)
    return [values, keys, keys] if spec.mamba_type.name == "MAMBA2" else [keys, keys, values]
