"""Tiny random float32 models, and what transformers generates from them."""

import random
from typing import NamedTuple

import pytest
import torch
import transformers

VOCABULARY = 512
HEAD_SIZE = 64  # The CPU kernels are built for 64 and 128.

# Rounding moves a logprob by about 1e-5, and a wrong block or weight by far more than this.
_TOLERANCE = 1e-3
# Attention is sharp enough that keys matter, and strong enough to outweigh the last token.
_GAINS = {"q_proj": 2.0, "o_proj": 4.0, "lm_head": 3.0}


class Completion(NamedTuple):
    tokens: list
    logprobs: list  # It has the logprob of each of the tokens.
    reply: dict | None = None  # It is the server's whole reply.

    def matches(self, other):
        close = pytest.approx(other.logprobs, abs=_TOLERANCE)
        return self.tokens == other.tokens and self.logprobs == close


def config(kind="llama", *, heads=4, kv_heads=2, layers=2, tied=False, **fields):
    """Return a small configuration of a `model_type`. `fields` add to it or override it."""
    defaults = {
        "vocab_size": VOCABULARY,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": HEAD_SIZE,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": tied,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    return transformers.AutoConfig.for_model(kind, **defaults | fields)


def build(config, seed=0):
    """Return a transformers model in which every weight depends on the seed."""
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    model.requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.add_(torch.randn_like(weight), alpha=0.1)
        else:
            weight.normal_(std=_GAINS.get(name.split(".")[-2], 1.0) * weight.shape[-1] ** -0.5)
    return model


def make(folder, config, seed=0):
    """Build a model, save it for `vllm serve`, and return it."""
    model = build(config, seed)
    model.save_pretrained(folder)
    return model


def prompt(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def generate(model, prompt, count=8):
    """Return the greedy completion, which is refused if rounding could change it."""
    tokens, logprobs = [], []
    for _ in range(count):
        logits = model(torch.tensor([prompt + tokens]), use_cache=False).logits[0, -1]
        (best, second), (token, _) = (it.tolist() for it in logits.log_softmax(-1).topk(2))
        assert best - second > _TOLERANCE / 5, "two tokens nearly tie; choose another seed"
        tokens.append(token)
        logprobs.append(best)
    return Completion(tokens, logprobs)
