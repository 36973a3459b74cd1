"""The configurations that are refused at start-up."""

from typing import Any


def check_for_loading(vllm_config: Any, model_config: Any, prefix: str) -> None:
    _refuse(
        "--load-format meshrdma",
        {
            _QUANTIZED: _is_quantized(vllm_config),
            "a draft model": model_config is not vllm_config.model_config
            or prefix == "draft_model",
        },
    )


def check_for_updates(vllm_config: Any, model: Any) -> None:
    parallel, offload = vllm_config.parallel_config, vllm_config.offload_config
    _refuse(
        "the weight-transfer backend meshrdma",
        {
            _QUANTIZED: _is_quantized(vllm_config),
            # Each engine would succeed or fail alone. Those of a dense model keep only their index.
            "data parallelism; run separate servers": (
                parallel.data_parallel_size > 1 or parallel.data_parallel_index > 0
            ),
            "--enable-eplb, which moves experts between ranks": parallel.enable_eplb,
            "--enable-lora": vllm_config.lora_config is not None,
            "weights that are offloaded to the CPU": (
                offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0
            ),
            f"{type(model).__name__}, whose processing after a load vLLM cannot repeat": hasattr(
                model, "process_weights_after_loading"
            ),
        },
    )


_QUANTIZED = "quantized models, for which it cannot tell whether a version is complete"


def _is_quantized(vllm_config: Any) -> bool:
    return vllm_config.quant_config is not None or vllm_config.model_config.quantization is not None


def _refuse(what: str, conditions: dict[str, bool]) -> None:
    if found := [name for name, holds in conditions.items() if holds]:
        raise ValueError(f"{what} does not support {'; nor '.join(found)}")
