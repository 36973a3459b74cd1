"""What a server's scheduler and workers tell each other, and what one server tells another."""

import dataclasses
from typing import Literal

import msgspec
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from meshrdma.integrations.vllm._kv.hand_off import HandOff
from meshrdma.integrations.vllm._kv.identity import Identity
from meshrdma.integrations.vllm._kv.pages import Layer

# The name under which a scheduler's agent registers its server's manifest.
MANIFEST = "manifest"
# The name under which a worker's agent registers the stamp of its weights.
STAMP = "stamp"

# A worker's rank in its pipeline, and its rank in its tensor-parallel group.
Rank = tuple[int, int]


class Shard(msgspec.Struct, frozen=True):
    """One worker's share of the KV cache."""

    contact: str
    tp_rank: int
    tp_size: int
    layers: dict[str, Layer]


class Manifest(msgspec.Struct, frozen=True):
    """A server's KV cache. Only agents can read it, so clients never learn the key."""

    identity: Identity
    shards: list[Shard]
    key: bytes  # It signs the server's hand-offs.


class Notice(msgspec.Struct, frozen=True, array_like=True):
    """A notification from a decoder's scheduler to a prefill server's."""

    action: Literal["renew", "release"]
    hand_offs: list[str]


@dataclasses.dataclass
class Greeting(KVConnectorHandshakeMetadata):
    """What a worker tells its scheduler at start-up."""

    shard: Shard
    leases: list[str]


@dataclasses.dataclass
class LoadOrder:
    """Tokens `start` to `stop` of a request, which belong in the blocks of `tables`."""

    request_id: str
    hand_off: HandOff  # It must not be trusted until `sealed` has been verified.
    sealed: str  # the hand-off as the client gave it
    tables: tuple[list[int], ...]  # one for each cache group
    start: int
    stop: int


@dataclasses.dataclass
class Orders(KVConnectorMetadata):
    """What the scheduler asks of every worker in one step."""

    loads: list[LoadOrder] = dataclasses.field(default_factory=list)
    # Only workers can report a failed load, so they repeat these requests' ids.
    refused: list[str] = dataclasses.field(default_factory=list)
    # The requests whose blocks are wanted back, with each worker's lease.
    revocations: dict[str, dict[Rank, str]] = dataclasses.field(default_factory=dict)
    new_leases: int = 0
    epoch: int = 0  # It rises whenever the weights may have changed.
    runs_model: bool = False


@dataclasses.dataclass
class NewLeases(KVConnectorWorkerMetadata):
    """The workers' answer to `Orders.new_leases`."""

    by_rank: dict[Rank, list[str]]

    def aggregate(self, other: "NewLeases") -> "NewLeases":
        ranks = self.by_rank.keys() | other.by_rank.keys()
        return NewLeases({it: self.by_rank.get(it, []) + other.by_rank.get(it, []) for it in ranks})
