"""A tiny model for each kind of KV cache."""

from tests.integrations.vllm.models import config

WINDOW = 65  # The first token that it reaches is sometimes the last of a block.

CONFIGS = {
    "grouped": lambda: config(heads=8, kv_heads=4),
    "one-kv-head": lambda: config(kv_heads=1),
    "mla": lambda: config(
        "deepseek_v2",
        kv_heads=4,
        kv_lora_rank=512,
        q_lora_rank=None,
        qk_rope_head_dim=64,
        qk_nope_head_dim=128,
        v_head_dim=128,
        first_k_dense_replace=2,
        n_routed_experts=2,
        num_experts_per_tok=1,
        moe_intermediate_size=64,
    ),
    "sliding": lambda: config(
        "gemma3_text",
        layers=3,
        sliding_window=WINDOW,
        query_pre_attn_scalar=64,
        layer_types=["sliding_attention", "full_attention", "sliding_attention"],
    ),
    "mamba2": lambda: config(
        "granitemoehybrid",
        heads=2,
        layer_types=["mamba", "attention"],
        num_local_experts=0,
        shared_intermediate_size=256,
        position_embedding_type="rope",
        mamba_n_heads=4,
        mamba_d_head=64,
        mamba_d_state=32,
        mamba_n_groups=1,
        mamba_chunk_size=32,
    ),
    "gated-delta": lambda: config(
        "qwen3_next",
        num_experts=2,
        num_experts_per_tok=1,
        moe_intermediate_size=64,
        shared_expert_intermediate_size=64,
        layer_types=["linear_attention", "full_attention"],
        linear_key_head_dim=64,
        linear_value_head_dim=64,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
    ),
    "short-conv": lambda: config(
        "lfm2",
        heads=2,
        tied=True,
        layer_types=["conv", "full_attention"],
        block_auto_adjust_ff_dim=False,
        conv_dim=128,
        block_dim=128,
    ),
}
