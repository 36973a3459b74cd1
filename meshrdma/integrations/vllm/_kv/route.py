"""Turns two block tables into reads from one prefill server."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from meshrdma import RemoteTensor, RemoteTensors
from meshrdma.integrations.vllm._kv.errors import Refused
from meshrdma.integrations.vllm._kv.hand_off import verify
from meshrdma.integrations.vllm._kv.identity import Identity
from meshrdma.integrations.vllm._kv.messages import LoadOrder
from meshrdma.integrations.vllm._kv.pages import TOKEN_AXIS, View
from meshrdma.integrations.vllm._kv.pairing import Channel, Side

NULL_BLOCK = 0  # vLLM puts it in a table where a window or a state has moved on.

Indexes = npt.NDArray[np.int64]


class Read(NamedTuple):
    remote: RemoteTensors
    local: list[torch.Tensor]
    remote_blocks: Indexes
    local_blocks: Indexes
    lease: str


@dataclasses.dataclass
class Route:
    """All that one worker needs in order to read from one prefill server."""

    key: bytes
    identity: Identity
    stamps: list[RemoteTensor]  # They change with the weights, so each load reads them.
    channels: dict[Channel, list[tuple[View, View]]]
    local_regions: Mapping[str, torch.Tensor]
    remote_regions: dict[tuple[int, str], RemoteTensor]  # by source and name
    _tensors: dict[tuple[Channel, int, int], tuple[RemoteTensors, list[torch.Tensor]]] = (
        dataclasses.field(default_factory=dict)
    )

    def reads(self, order: LoadOrder) -> Iterator[Read]:
        verify(order.sealed, self.key)
        hand_off = order.hand_off
        for channel in self.channels:
            local, remote = channel.local, channel.remote
            # A run is the most tokens that lie within one kernel block on both sides.
            run = math.gcd(local.kernel_block_size, remote.kernel_block_size)
            if channel.is_state:
                tokens = np.array([order.stop - 1])
            else:
                tokens = np.arange(order.start, order.stop, run)
            table = np.asarray(order.tables[local.group])
            tokens = tokens[table[tokens // local.block_size] != NULL_BLOCK]
            their_table = np.asarray(hand_off.tables[remote.group])
            if (their_table[tokens // remote.block_size] == NULL_BLOCK).any():
                raise Refused("the prefill server has dropped tokens that this one needs")
            here, there = _pages(table, local, tokens), _pages(their_table, remote, tokens)
            lease = hand_off.leases[channel.source]
            if channel.is_state or local.kernel_block_size == remote.kernel_block_size:
                yield Read(*self._views(channel, 0, 0, None), there, here, lease)
                continue
            at, their_at = tokens % local.kernel_block_size, tokens % remote.kernel_block_size
            for mine, theirs in set(zip(at.tolist(), their_at.tolist(), strict=True)):
                chosen = (at == mine) & (their_at == theirs)
                views = self._views(channel, mine, theirs, run)
                yield Read(*views, there[chosen], here[chosen], lease)

    def _views(
        self, channel: Channel, at: int, their_at: int, run: int | None
    ) -> tuple[RemoteTensors, list[torch.Tensor]]:
        if (key := (channel, at, their_at)) not in self._tensors:
            remote, local = [], []
            for here, there in self.channels[channel]:
                if run is not None:
                    here = here.narrow(TOKEN_AXIS, at, run)
                    there = there.narrow(TOKEN_AXIS, their_at, run)
                region = self.remote_regions[channel.source, there.region]
                remote.append(region.view_bytes(there.shape, there.strides, there.offset))
                local.append(as_tensor(self.local_regions, here))
            self._tensors[key] = RemoteTensors.of(remote), local
        return self._tensors[key]


def as_tensor(regions: Mapping[str, torch.Tensor], view: View) -> torch.Tensor:
    return regions[view.region].as_strided(view.shape, view.strides, view.offset)


def _pages(table: Indexes, side: Side, tokens: Indexes) -> Indexes:
    """Return the kernel block of each token."""
    position, within = np.divmod(tokens, side.block_size)
    per_block = side.block_size // side.kernel_block_size
    pages: Indexes = table[position] * per_block + within // side.kernel_block_size
    return pages
