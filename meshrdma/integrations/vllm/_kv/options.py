"""The connector's options, and the configurations that it refuses at start-up."""

from typing import Annotated

import msgspec
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1 import kv_cache_interface as specs

_log = init_logger("vllm.meshrdma")

# These only tune NIXL, or a feature that is off, so a command that has them still works.
_NIXL_ONLY = {
    "backends",
    "decoder_kv_blocks_ttl",
    "engine_ttl",
    "kv_recompute_threshold",
    "num_threads",
}
# A subclass may manage its blocks differently, so only these exact types are accepted.
_CACHE_TYPES = (
    specs.FullAttentionSpec,
    specs.MLAAttentionSpec,
    specs.SlidingWindowSpec,
    specs.ChunkedLocalAttentionSpec,
    specs.MambaSpec,
)


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    kv_lease_duration: Annotated[float, msgspec.Meta(gt=0, le=86_400)] = 30.0
    enforce_handshake_compat: bool = True
    bidirectional_kv_xfer: bool = False


def options_of(config: VllmConfig) -> Options:
    extra = config.kv_transfer_config.kv_connector_extra_config
    if ignored := sorted(extra.keys() & _NIXL_ONLY):
        _log.info("MeshConnector has no use for %s", ", ".join(ignored))
    try:
        options = msgspec.convert(
            {key: value for key, value in extra.items() if key not in _NIXL_ONLY},
            Options,
            strict=False,
        )
    except msgspec.ValidationError as error:
        raise ValueError(
            f"MeshConnector's kv_connector_extra_config is wrong: {error}; "
            "it takes kv_lease_duration and enforce_handshake_compat"
        ) from error
    if options.bidirectional_kv_xfer:
        raise _unsupported("bidirectional_kv_xfer")
    return options


def check_supported(config: VllmConfig, cache: specs.KVCacheConfig) -> None:
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size > 1:
        raise _unsupported("--decode-context-parallel-size above 1")
    if parallel.prefill_context_parallel_size > 1:
        raise _unsupported("--prefill-context-parallel-size above 1")
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        raise _unsupported("--distributed-executor-backend external_launcher on several ranks")
    for group in cache.kv_cache_groups:
        if group.host_resident or not group.enable_kv_transfer:
            raise _unsupported(f"the {group.role.value} cache group, which vLLM does not transfer")
        for spec in specs.iter_layer_specs(group.kv_cache_spec):
            if type(spec) not in _CACHE_TYPES:
                raise _unsupported(f"a KV cache of the type {type(spec).__name__}")
            if isinstance(spec, specs.AttentionSpec) and spec.tokens_per_state != 1:
                raise _unsupported("a KV cache that compresses several tokens into one state")


def tokens_left_to_decoder(config: VllmConfig, cache: specs.KVCacheConfig) -> int:
    """Return how many of a prompt's last tokens a hand-off must leave out.

    A decoder computes the last token itself. A state must not include that token yet, and a window
    must not have moved past what it attends to. Some drafters need more tokens.
    """
    keeps_all = all(specs.is_full_attention_spec(it.kv_cache_spec) for it in cache.kv_cache_groups)
    return max(int(not keeps_all), int(config.num_prefill_lookahead_tokens) - 1)


def _unsupported(what: str) -> ValueError:
    return ValueError(f"MeshConnector does not support {what}")
