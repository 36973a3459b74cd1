"""The scheduler of a prefill server, which keeps a request's blocks until a decoder has them."""

import collections
import dataclasses
import secrets
import time
from typing import Any

import msgspec
import numpy as np
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request, RequestStatus

from meshrdma import PeerAgent
from meshrdma.integrations.vllm._kv.hand_off import PARAMETER, HandOff, Prompt, asks_for
from meshrdma.integrations.vllm._kv.identity import Identity
from meshrdma.integrations.vllm._kv.messages import (
    MANIFEST,
    Greeting,
    Manifest,
    NewLeases,
    Notice,
    Orders,
    Rank,
)
from meshrdma.integrations.vllm._kv.metrics import Stats
from meshrdma.integrations.vllm._kv.options import tokens_left_to_decoder

_log = init_logger("vllm.meshrdma")

_COMPLETE = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


@dataclasses.dataclass
class _Kept:
    request_id: str
    leases: dict[Rank, str]
    deadline: float


class Prefill:
    def __init__(
        self,
        agent: PeerAgent,
        config: VllmConfig,
        cache: KVCacheConfig,
        lease_seconds: float,
        stats: Stats,
    ) -> None:
        self._agent, self._config, self._seconds, self._stats = agent, config, lease_seconds, stats
        self._key = secrets.token_bytes(32)
        self._left_to_decoder = tokens_left_to_decoder(config, cache)
        self._accepted: dict[str, int] = {}  # the epoch in which each request began to run
        self._spare: dict[Rank, collections.deque[str]] = {}
        self._leases_taken = 0
        # The earliest deadline comes first, because each renewal moves a hand-off to the end.
        self._kept = collections.OrderedDict[str, _Kept]()
        self._ended: list[_Kept] = []

    def publish(self, greetings: dict[Rank, Greeting]) -> None:
        if not all(isinstance(it, Greeting) for it in greetings.values()):
            raise ValueError(
                "MeshConnector does not support a MultiConnector in which an earlier connector, "
                "such as NixlConnector, has a handshake too"
            )
        ranks = sorted(greetings)
        self._spare = {it: collections.deque(greetings[it].leases) for it in ranks}
        shards = [greetings[it].shard for it in ranks]
        manifest = msgspec.msgpack.encode(Manifest(Identity.of(self._config), shards, self._key))
        self._agent.register_tensor(MANIFEST, np.frombuffer(manifest, np.uint8), "r")

    def add_leases(self, new: NewLeases) -> None:
        for rank, leases in new.by_rank.items():
            self._spare[rank].extend(leases)

    def accept(self, request: Request) -> None:
        if not asks_for(request, "do_remote_decode") or asks_for(request, "do_remote_prefill"):
            return
        # A decoder would load nothing of such a short prompt, or of one whose logprobs are wanted.
        cut = self._left_to_decoder
        if request.num_prompt_tokens <= max(cut, 1) or request.skip_reading_prefix_cache:
            return
        if cut:
            _shorten(request, request.num_prompt_tokens - cut)
        self._accepted[request.request_id] = 0

    def begin(self, request: Request, epoch: int) -> None:
        """The request gets its blocks. After a preemption it is computed again from here."""
        if request.request_id in self._accepted:
            self._accepted[request.request_id] = epoch

    def finish(
        self, request: Request, tables: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        """Return whether the blocks are kept, and the `kv_transfer_params` for the decoder."""
        epoch = self._accepted.pop(request.request_id, None)
        if not asks_for(request, "do_remote_decode"):
            return False, None
        parameters: dict[str, Any] = {"do_remote_prefill": False, "do_remote_decode": False}
        if epoch is None or request.status not in _COMPLETE or not all(self._spare.values()):
            return False, parameters
        leases = {rank: spare.popleft() for rank, spare in self._spare.items()}
        self._leases_taken += 1
        hand_off = HandOff(
            id=secrets.token_urlsafe(16),
            contact=self._agent.contact,
            seconds=self._seconds,
            prompt=Prompt.of(request, request.num_prompt_tokens, self._config),
            epoch=epoch,
            tables=list(tables),
            leases=list(leases.values()),
        )
        deadline = time.monotonic() + self._seconds
        self._kept[hand_off.id] = _Kept(request.request_id, leases, deadline)
        return True, parameters | {
            "do_remote_prefill": True,
            "remote_engine_id": self._config.kv_transfer_config.engine_id,
            "remote_request_id": request.request_id,
            PARAMETER: hand_off.seal(self._key),
        }

    def end_all(self) -> None:
        self._ended += self._kept.values()
        self._kept.clear()

    def fill(self, orders: Orders) -> None:
        now = time.monotonic()
        # Renewals that arrived during a long step count before anything expires.
        for notification in self._agent.poll_notifications():
            try:
                self._heed(msgspec.msgpack.decode(notification.payload, type=Notice), now)
            except msgspec.DecodeError as error:
                _log.error("MeshConnector cannot read a notice of %s: %s", notification.peer, error)
        while self._kept and next(iter(self._kept.values())).deadline <= now:
            _, kept = self._kept.popitem(last=False)
            self._ended.append(kept)
            self._stats.add("num_kv_expired_reqs", 1)
            _log.warning(
                "MeshConnector frees the blocks of request %s, which no decoder has claimed "
                "for %g s",
                *(kept.request_id, self._seconds),
            )
        orders.revocations = {it.request_id: it.leases for it in self._ended}
        orders.new_leases = self._leases_taken
        self._ended, self._leases_taken = [], 0

    def _heed(self, notice: Notice, now: float) -> None:
        for name in filter(self._kept.__contains__, notice.hand_offs):
            if notice.action == "release":
                self._ended.append(self._kept.pop(name))
            else:
                self._kept[name].deadline = now + self._seconds
                self._kept.move_to_end(name)


def _shorten(request: Request, tokens: int) -> None:
    """End the prompt early, and the request as soon as the prompt has been computed."""
    if request.prompt_token_ids is not None:
        request.prompt_token_ids = request.prompt_token_ids[:tokens]
    if request.prompt_is_token_ids is not None:
        request.prompt_is_token_ids = request.prompt_is_token_ids[:tokens]
    if request.prompt_embeds is not None:
        request.prompt_embeds = request.prompt_embeds[:tokens]
    del request._all_token_ids[tokens:]
    request.num_prompt_tokens, request.max_tokens = tokens, 1
    # The last hash covers the tokens that were cut, and must not name a block without them.
    request.block_hashes.clear()
    request.update_block_hashes()
