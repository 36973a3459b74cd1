"""The paged KV cache case, in the terms of meshrdma's tensor API."""

from collections.abc import Callable
from typing import Any

import meshrdma

from .cases import PAGED_KV
from .memory import Bytes

_NAMES = [f"kv.{layer}" for layer in range(PAGED_KV.LAYERS)]


def register(agent: meshrdma.PeerAgent, buffer: Bytes) -> None:
    agent.register_tensors(dict(zip(_NAMES, _layers(buffer, PAGED_KV.HEADS), strict=True)))


def submitter(
    agent: meshrdma.PeerAgent, peer: str, buffer: Bytes
) -> Callable[[], meshrdma.Transfer]:
    """Return a function that submits the read.

    Each call slices the heads, and passes the blocks in lists, as a scheduler has them.
    """
    kv, heads = agent.remote(peer, _NAMES), PAGED_KV.HEADS_READ
    outs = _layers(buffer, heads)
    here, there = (blocks.tolist() for blocks in PAGED_KV.blocks())
    return lambda: kv[:, :, :, :heads].read_blocks(
        outs, remote_blocks=there, local_blocks=here, dim=1
    )


def _layers(buffer: Bytes, heads: int) -> list[Any]:
    import torch

    shape = torch.Size([PAGED_KV.LAYERS, 2, PAGED_KV.BLOCKS, PAGED_KV.TOKENS, heads, 128])
    return list(torch.from_numpy(buffer[: 2 * shape.numel()]).view(torch.bfloat16).view(shape))
