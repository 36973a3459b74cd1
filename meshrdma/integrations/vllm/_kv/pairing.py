"""Pairs a decoder's share of each layer with the prefill workers that hold it."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from meshrdma.integrations.vllm._kv.errors import Refused
from meshrdma.integrations.vllm._kv.messages import Shard
from meshrdma.integrations.vllm._kv.pages import HEAD_AXIS, TOKEN_AXIS, Layer, View


class Side(NamedTuple):
    """How one side finds a token's page."""

    group: int
    block_size: int
    kernel_block_size: int


class Channel(NamedTuple):
    """Views that agree in all of this move in one transfer."""

    source: int  # an index into the prefill server's shards
    is_state: bool
    local: Side
    remote: Side


def pair(own: Shard, sources: Sequence[Shard]) -> dict[Channel, list[tuple[View, View]]]:
    """Return local and remote views that hold the same heads, and together cover `own`."""
    found: dict[Channel, list[tuple[View, View]]] = {}
    for name, local in own.layers.items():
        holders = {it.tp_rank: index for index, it in enumerate(sources) if name in it.layers}
        if not holders:
            raise Refused(f"the prefill server has no KV cache for {name}")
        their_size, remote = len(holders), sources[holders[0]].layers[name]
        _check(name, local, remote)
        by_part = local.page.shape[TOKEN_AXIS] != remote.page.shape[TOKEN_AXIS] or (
            their_size != own.tp_size and not local.page_has_heads
        )
        if by_part and not local.parts:
            raise Refused(
                f"{name} is packed as {local.packing}, which needs the same block size and tensor "
                f"parallelism on both sides; the prefill server has {remote.block_size} and "
                f"{their_size}, and this one has {local.block_size} and {own.tp_size}"
            )
        for index, here in enumerate(_views(local, by_part)):
            there = _views(remote, by_part)[index]
            if here.shape[TOKEN_AXIS + 1 :] != there.shape[TOKEN_AXIS + 1 :]:
                raise Refused(_other_shape(name, here, there))
            for rank, at, their_at, count in _heads(name, own, here, their_size, there):
                theirs = sources[holders[rank]].layers[name]
                channel = Channel(holders[rank], local.kind == "state", _side(local), _side(theirs))
                found.setdefault(channel, []).append(
                    (
                        here.narrow(HEAD_AXIS, at, count),
                        _views(theirs, by_part)[index].narrow(HEAD_AXIS, their_at, count),
                    )
                )
    return found


def _check(name: str, local: Layer, remote: Layer) -> None:
    if local.packing != remote.packing:
        raise Refused(
            f"the prefill server packs {name} as {remote.packing}, but this one as {local.packing}"
        )
    if remote.kind != local.kind:
        raise Refused(
            f"the prefill server has a {remote.kind} cache for {name}, and this one a {local.kind} "
            "cache; --disable-hybrid-kv-cache-manager must be the same on both"
        )
    # A larger block would begin with tokens that the prefill server has dropped, and would then
    # enter the prefix cache half empty.
    if remote.kind == "window" and remote.block_size % local.block_size:
        raise Refused(
            f"{name} keeps a window, so this server's block size ({local.block_size}) must divide "
            f"the prefill server's ({remote.block_size})"
        )


def _heads(
    name: str, own: Shard, here: View, their_size: int, there: View
) -> Iterator[tuple[int, int, int, int]]:
    """Yield a source's rank, the first head here, the first head there, and how many follow."""
    mine, theirs = here.shape[HEAD_AXIS], there.shape[HEAD_AXIS]
    # A rank with several heads shares none of them. Ranks with one head may be replicas, and if
    # both sides have one, the true number of heads divides both sizes.
    if mine > 1 or theirs > 1:
        total = mine * own.tp_size if mine > 1 else theirs * their_size
    else:
        total = math.gcd(own.tp_size, their_size)
    for count, size in (mine, own.tp_size), (theirs, their_size):
        if count * size != total and (count > 1 or size % total):
            raise Refused(_other_shape(name, here, there))
    first, at = own.tp_rank * total // own.tp_size, 0
    replicas = their_size * theirs // total
    while at < mine:
        holder, their_at = divmod(first + at, theirs)
        count = min(mine - at, theirs - their_at)
        yield holder * replicas + own.tp_rank % replicas, at, their_at, count
        at += count


def _views(layer: Layer, by_part: bool) -> list[View]:
    return layer.parts if by_part else [layer.page]


def _side(layer: Layer) -> Side:
    return Side(layer.group, layer.block_size, layer.kernel_block_size)


def _other_shape(name: str, here: View, there: View) -> str:
    return (
        f"a page of {name} has the shape {there.shape[1:]} on the prefill server, which does not "
        f"fit {here.shape[1:]} here"
    )
