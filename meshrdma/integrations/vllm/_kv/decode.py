"""The scheduler of a decoder, which claims hand-offs and has its workers load them."""

import collections
import dataclasses
import re
import time
from typing import Literal

import msgspec
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from meshrdma import MeshError, PeerAgent, Transfer
from meshrdma.integrations.vllm._kv.errors import Refused
from meshrdma.integrations.vllm._kv.hand_off import PARAMETER, HandOff, Prompt, asks_for
from meshrdma.integrations.vllm._kv.messages import LoadOrder, Notice, Orders
from meshrdma.integrations.vllm._kv.metrics import Stats
from meshrdma.integrations.vllm._kv.options import Options, tokens_left_to_decoder

_log = init_logger("vllm.meshrdma")

_RENEWALS_PER_LEASE = 6
_LEAST_RENEWAL_SECONDS = 0.05
_REMEMBERED_RELEASES = 4096
_HAND_OFFS_PER_NOTICE = 4096  # A notification holds 1 MiB.


@dataclasses.dataclass
class _Claim:
    """A hand-off that requests still need. The samples of a request with `n > 1` share one."""

    id: str
    peer: str
    interval: float
    requests: int = 0
    renew_at: float = 0.0


@dataclasses.dataclass
class _Offer:
    """What a request that has no blocks yet may load, or why it may not."""

    tokens: int
    outcome: HandOff | Exception  # the hand-off, or the cause of its refusal


class Decode:
    def __init__(
        self,
        agent: PeerAgent,
        config: VllmConfig,
        cache: KVCacheConfig,
        options: Options,
        stats: Stats,
    ) -> None:
        self._agent, self._config, self._options, self._stats = agent, config, options, stats
        self._left_to_decoder = tokens_left_to_decoder(config, cache)
        # Only the id tells an engine of a dense model that it is one of several.
        self._has_siblings = bool(re.search(r"_dp\d+$", config.kv_transfer_config.engine_id))
        self._claims: dict[str, _Claim] = {}  # by sealed hand-off
        self._claimed: dict[str, str] = {}  # the sealed hand-off of each request
        self._released = collections.OrderedDict[int, None]()  # hashes of sealed hand-offs
        self._offers: dict[str, _Offer] = {}
        self._orders = Orders()

    def accept(self, request: Request) -> None:
        if not asks_for(request, "do_remote_prefill"):
            return
        sealed = request.kv_transfer_params.get(PARAMETER)
        try:
            hand_off = HandOff.unseal(sealed)
            # Another sample of the request has loaded it already, so this one computes whatever
            # the prefix cache lacks.
            if _is_sample(request.request_id) and hash(sealed) in self._released:
                return
            self._claim(request.request_id, sealed, hand_off)
            tokens = hand_off.prompt.tokens
            Prompt.of(request, min(tokens, request.num_prompt_tokens), self._config).check(
                hand_off.prompt, compares_checkpoints=self._options.enforce_handshake_compat
            )
            if tokens > request.num_prompt_tokens - self._left_to_decoder:
                raise Refused(
                    "the hand-off includes the prompt's last token, which this server must "
                    "compute; is --disable-hybrid-kv-cache-manager the same on both servers?"
                )
            self._offers[request.request_id] = _Offer(tokens, hand_off)
        except (ValueError, MeshError) as error:
            self._offers[request.request_id] = _Offer(request.num_prompt_tokens, error)

    def loadable_tokens(self, request: Request, computed: int) -> int:
        offer = self._offers.get(request.request_id)
        return 0 if offer is None else max(offer.tokens - computed, 0)

    def allocated(self, request: Request, tables: tuple[list[int], ...], tokens: int) -> None:
        """Order the load of the last `tokens` that were offered. vLLM may want none of them."""
        request_id, offer = request.request_id, self._offers.pop(request.request_id)
        if tokens == 0:
            self.release(request_id)
        elif isinstance(offer.outcome, Exception):
            _log.error("MeshConnector could not load request %s: %s", request_id, offer.outcome)
            self._stats.add("num_failed_transfers", 1)
            self._orders.refused.append(request_id)
        else:
            stop, sealed = offer.tokens, self._claimed[request_id]
            self._orders.loads.append(
                LoadOrder(request_id, offer.outcome, sealed, tables, stop - tokens, stop)
            )

    def awaits_blocks(self, request: Request) -> bool:
        return request.request_id in self._offers

    def release(self, request_id: str) -> None:
        """The request needs its hand-off no more. Calling it again does nothing."""
        self._offers.pop(request_id, None)
        if (sealed := self._claimed.pop(request_id, None)) is None:
            return
        claim = self._claims[sealed]
        claim.requests -= 1
        if claim.requests == 0:
            del self._claims[sealed]
            self._released[hash(sealed)] = None
            if len(self._released) > _REMEMBERED_RELEASES:
                self._released.popitem(last=False)
            # Other engines may hold other samples, so such a hand-off is left to expire.
            if not (self._has_siblings and _is_sample(request_id)):
                self._tell(claim.peer, "release", [claim.id])

    def take_orders(self) -> Orders:
        """Renewals go out only here, so a decoder that has stopped stepping holds nothing."""
        now, due = time.monotonic(), collections.defaultdict(list)
        for claim in self._claims.values():
            if claim.renew_at <= now:
                claim.renew_at = now + claim.interval
                due[claim.peer].append(claim.id)
        for peer, hand_offs in due.items():
            for first in range(0, len(hand_offs), _HAND_OFFS_PER_NOTICE):
                self._tell(peer, "renew", hand_offs[first : first + _HAND_OFFS_PER_NOTICE])
        orders, self._orders = self._orders, Orders()
        return orders

    def _claim(self, request_id: str, sealed: str, hand_off: HandOff) -> None:
        if sealed not in self._claims:
            peer = self._agent.connect_to(hand_off.contact).peer_alias
            interval = max(hand_off.seconds / _RENEWALS_PER_LEASE, _LEAST_RENEWAL_SECONDS)
            self._claims[sealed] = _Claim(hand_off.id, peer, interval)
        self._claims[sealed].requests += 1
        self._claimed[request_id] = sealed

    def _tell(self, peer: str, action: Literal["renew", "release"], hand_offs: list[str]) -> None:
        """A notice that is lost costs no correctness, because the hand-off then expires."""

        def report(error: Exception | None) -> None:
            if error is not None:
                _log.warning("MeshConnector could not %s a hand-off: %s", action, error)

        def on_done(transfer: Transfer) -> None:
            report(transfer.exception())

        payload = msgspec.msgpack.encode(Notice(action, hand_offs))
        try:
            self._agent.notify(peer, payload, timeout=self._agent.timeout).add_done_callback(
                on_done
            )
        except MeshError as error:
            report(error)


def _is_sample(request_id: str) -> bool:
    """vLLM splits a request with `n > 1` into requests whose ids begin with their index."""
    return bool(re.match(r"\d+_", request_id))
