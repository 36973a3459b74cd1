"""What must be equal on two servers for one's KV cache to be right for the other."""

import hashlib
import os
from pathlib import Path
from typing import Self

import msgspec
import vllm
from vllm.config import VllmConfig

import meshrdma
from meshrdma.integrations.vllm._kv.errors import Refused
from meshrdma.integrations.vllm._loaded import Fingerprint

_SETTINGS = (
    "num_hidden_layers",
    "hidden_size",
    "sliding_window",
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
)
_SAMPLES_PER_FILE = 64
_SAMPLE_BYTES = 1024


class Identity(msgspec.Struct, frozen=True):
    facts: dict[str, str]
    model: str
    checkpoint: str | None  # a hash of samples of its weights, if they are in a local folder

    @classmethod
    def of(cls, config: VllmConfig) -> Self:
        model, text = config.model_config, config.model_config.hf_text_config
        draft = config.speculative_config  # Drafters like EAGLE have layers in the cache.
        facts = {
            "meshrdma version": meshrdma.__version__,
            "vLLM version": vllm.__version__,
            "architecture": model.architectures,
            "dtype": model.dtype,
            "quantization": model.quantization,
            "KV cache dtype": config.cache_config.cache_dtype,
            "number of KV heads": model.get_total_num_kv_heads(),
            "draft method": draft.method if draft and draft.use_eagle() else None,
            **{name: getattr(text, name, None) for name in _SETTINGS},
        }
        plain = {
            name: msgspec.json.encode(value, enc_hook=str, order="sorted").decode()
            for name, value in facts.items()
        }
        revision = getattr(model.hf_config, "_commit_hash", None)
        name = f"{model.model}@{revision}" if revision else model.model
        return cls(plain, name, _sample_weights(Path(model.model)))

    def check(self, theirs: Self) -> None:
        for name, here in self.facts.items():
            if (there := theirs.facts.get(name)) != here:
                raise Refused(f"the prefill server's {name} is {there}, but this one's is {here}")

    def check_weights(self, here: Fingerprint, theirs: Self, there: Fingerprint) -> None:
        if here.version or there.version:
            has_same_origin = here.version == there.version
        elif self.checkpoint and theirs.checkpoint:
            has_same_origin = self.checkpoint == theirs.checkpoint
        else:
            has_same_origin = self.model == theirs.model
        if here.is_original and there.is_original:
            is_same = has_same_origin
        elif here.loaded and there.loaded:
            needs_origin = here.needs_origin or there.needs_origin
            is_same = here.loaded == there.loaded and (has_same_origin or not needs_origin)
        else:
            is_same = here.resident is not None and here.resident == there.resident
        if not is_same:
            raise Refused(
                f"the prefill server has another model ({theirs._name(there)}) than this one "
                f"({self._name(here)}); to use its KV cache anyway, set "
                "enforce_handshake_compat to false in this server's kv_connector_extra_config"
            )

    def _name(self, weights: Fingerprint) -> str:
        origin = weights.version or self.model
        if weights.is_original:
            return origin
        if weights.loaded:
            return f"{origin}, updated to {weights.loaded[:8]}"
        return f"{origin}, changed in place, which is comparable only at equal parallelism"


def _sample_weights(folder: Path) -> str | None:
    """Tell checkpoints apart, wherever they are mounted, without reading them whole."""
    if not (files := sorted(folder.glob("*.safetensors"))):
        return None
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            size = path.stat().st_size
            for sample in range(_SAMPLES_PER_FILE):
                offset = size * sample // _SAMPLES_PER_FILE
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()
