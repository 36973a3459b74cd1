"""The connector in each of vLLM's workers, which owns a share of the KV cache."""

import os
import time
from collections.abc import Mapping

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.logger import init_logger
from vllm.v1.kv_cache_interface import KVCacheConfig

import meshrdma
from meshrdma.integrations.vllm._kv.describe import describe, layer_specs
from meshrdma.integrations.vllm._kv.errors import Refused
from meshrdma.integrations.vllm._kv.identity import Identity
from meshrdma.integrations.vllm._kv.loads import Load
from meshrdma.integrations.vllm._kv.messages import (
    STAMP,
    Greeting,
    LoadOrder,
    NewLeases,
    Orders,
    Rank,
    Shard,
)
from meshrdma.integrations.vllm._kv.metrics import Stats
from meshrdma.integrations.vllm._kv.options import Options
from meshrdma.integrations.vllm._kv.route import as_tensor
from meshrdma.integrations.vllm._kv.sources import Sources
from meshrdma.integrations.vllm._kv.stamp import STAMP_BYTES, Stamp
from meshrdma.integrations.vllm._loaded import Loaded

_log = init_logger("vllm.meshrdma")

# The scheduler decides when a hand-off has expired, so a worker's lease ends only by revocation.
_LEASE_SECONDS = 10 * 365 * 86_400


class Worker:
    def __init__(
        self,
        config: VllmConfig,
        cache: KVCacheConfig,
        options: Options,
        rank: Rank,
        stats: Stats,
        loaded: Loaded,
    ) -> None:
        self._config, self._options, self._rank, self._stats = config, options, rank, stats
        # vLLM later adds the layers that share another's cache, which need no transfer.
        self._specs = layer_specs(cache)
        self._zeroes_blocks = cache.needs_kv_cache_zeroing
        self._agent = meshrdma.start_direct_agent()
        self._loaded, self._epoch = loaded, 0
        self._stamp = np.zeros(STAMP_BYTES, np.uint8)
        self._agent.register_tensor(STAMP, self._stamp, "r")
        self._is_registered = False
        self._leases: dict[str, meshrdma.Lease] = {}
        self._unreported_leases: list[str] = []
        self._loads: dict[str, Load] = {}
        self._results = KVConnectorTransferResults()

    def adopt(self, caches: Mapping[str, torch.Tensor]) -> None:
        layers, self._regions = describe(self._config, self._specs, caches)
        tp_size = self._config.parallel_config.tensor_parallel_size
        self._shard = Shard(self._agent.contact, self._rank[1], tp_size, layers)
        identity = Identity.of(self._config)
        weights = self._loaded.look()
        self._stamp[:] = Stamp(weights, self._epoch).encode()
        self._sources = Sources(
            self._agent, self._shard, self._regions, identity, self._options, weights
        )
        self._is_registered = False
        self.register()

    def register(self) -> None:
        if not self._is_registered:
            self._agent.register_tensors(self._regions, "r")
            self._is_registered = True

    def unregister(self) -> None:
        if self._is_registered:
            for name in self._regions:
                self._agent.unregister_memory_region(name)
            self._is_registered = False

    def prepare_for_sleep(self) -> None:
        self._loaded.end_update()  # Otherwise a call during the sleep could sample the weights.
        self.unregister()

    def greet(self) -> Greeting:
        """A request ends before its workers hear of that, so they lend ahead of time.

        The spare leases cover every request that can end before new ones reach the scheduler.
        """
        steps = self._config.max_concurrent_batches + 2
        return Greeting(self._shard, self._lend(steps * self._config.scheduler_config.max_num_seqs))

    def obey(self, orders: Orders) -> None:
        # In any other step, the weights may be asleep or half way through an update.
        if orders.epoch != self._epoch and (orders.runs_model or orders.loads):
            self._epoch = orders.epoch
            if (weights := self._loaded.look()) != self._sources.weights:
                self._sources.weights = weights
                self._stamp[:] = Stamp(weights, self._epoch).encode()
        for order in orders.loads:
            if self._zeroes_blocks:
                self._zero_last_blocks(order)
            load = self._loads[order.request_id] = Load(self._agent, self._sources, order)
            load.poll()
        self._results.finished_recving.update(orders.refused)
        self._results.failed_recving.update(orders.refused)
        for request_id, leases in orders.revocations.items():
            self._leases.pop(leases[self._rank]).revoke()
            self._results.finished_sending.add(request_id)
        self._unreported_leases += self._lend(orders.new_leases)

    def take_results(self, ended_requests: set[str]) -> KVConnectorTransferResults:
        results, self._results = self._results, KVConnectorTransferResults()
        for request_id, load in list(self._loads.items()):
            if request_id in ended_requests:
                load.cancel()
            if not load.poll():
                continue
            del self._loads[request_id]
            results.finished_recving.add(request_id)
            if load.is_cancelled:
                continue
            if load.error is not None:
                results.failed_recving.add(request_id)
                self._report(request_id, load.error)
            elif load.transfer is not None:
                self._stats.add("load_time_seconds", time.perf_counter() - load.began)
                self._stats.add("xfer_time_seconds", load.transfer.duration or 0)
                self._stats.add("bytes_transferred", load.block_bytes(load.transfer))
        return results

    def take_new_leases(self) -> NewLeases | None:
        leases, self._unreported_leases = self._unreported_leases, []
        return NewLeases({self._rank: leases}) if leases else None

    def shutdown(self) -> None:
        self._agent.shutdown(flush=False)
        self._is_registered = False

    def _lend(self, count: int) -> list[str]:
        leases = {it.id: it for it in (self._agent.lend(_LEASE_SECONDS) for _ in range(count))}
        self._leases |= leases
        return list(leases)

    def _zero_last_blocks(self, order: LoadOrder) -> None:
        """Do the zeroing that vLLM leaves to a load, where the load may not fill the block.

        The block may have held another group's state, which can read as NaN under a mask.
        """
        for layer in self._shard.layers.values():
            if layer.kind != "state" and order.stop % layer.block_size:
                block = order.tables[layer.group][order.stop // layer.block_size]
                pages = layer.block_size // layer.kernel_block_size
                as_tensor(self._regions, layer.page.narrow(0, block * pages, pages)).zero_()

    def _report(self, request_id: str, error: Exception) -> None:
        self._stats.add("num_failed_transfers", 1)
        hint = ""
        if isinstance(error, meshrdma.LeaseExpired):
            hint = "; the prefill server took its blocks back (see kv_lease_duration)"
        elif isinstance(error, meshrdma.PeerUnavailable) and not os.environ.get("MESHRDMA_TOKEN"):
            hint = "; servers on different hosts need the same MESHRDMA_TOKEN"
        is_expected = isinstance(error, Refused | meshrdma.MeshError)
        _log.error(
            "MeshConnector could not load request %s: %s%s",
            *(request_id, error, hint),
            exc_info=None if is_expected else error,
        )
