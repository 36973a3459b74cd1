"""`MeshConnector`, which passes vLLM's calls to the part that each concerns."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

import meshrdma
from meshrdma.integrations.vllm._kv import hooks
from meshrdma.integrations.vllm._kv.decode import Decode
from meshrdma.integrations.vllm._kv.messages import Greeting, NewLeases, Orders, Rank
from meshrdma.integrations.vllm._kv.metrics import PromMetrics, Stats
from meshrdma.integrations.vllm._kv.options import check_supported, options_of
from meshrdma.integrations.vllm._kv.prefill import Prefill
from meshrdma.integrations.vllm._kv.sleep import follow_sleep, stop_following
from meshrdma.integrations.vllm._kv.worker import Worker


class MeshConnector(KVConnectorBase_V1, SupportsHMA):
    """vLLM makes one in its scheduler and one in each worker. Any server can play either part."""

    _cache_hit_source = CacheHitSource.P2P

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        options = options_of(vllm_config)
        check_supported(vllm_config, kv_cache_config)
        self._stats = stats = Stats()
        if role == KVConnectorRole.SCHEDULER:
            self._agent = agent = meshrdma.start_direct_agent()
            seconds = options.kv_lease_duration
            self._prefill = Prefill(agent, vllm_config, kv_cache_config, seconds, stats)
            self._decode = Decode(agent, vllm_config, kv_cache_config, options, stats)
        else:
            rank = get_pp_group().rank_in_group, get_tp_group().rank_in_group
            if hooks.loaded is None:
                raise ValueError("MeshConnector needs meshrdma's plug-in; check VLLM_PLUGINS")
            self._worker = Worker(vllm_config, kv_cache_config, options, rank, stats, hooks.loaded)

    def shutdown(self) -> None:
        if self.role == KVConnectorRole.SCHEDULER:
            self._agent.shutdown(flush=False)
        else:
            stop_following(self._worker)
            self._worker.shutdown()

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        """Any order works, but in this one a rank's heads are one piece of each block."""
        model = vllm_config.model_config
        return None if model is None or model.use_mla else "LBHNC"

    # Metrics

    def get_kv_connector_stats(self) -> Stats | None:
        return self._stats.take()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any, **keywords: Any) -> PromMetrics:
        return PromMetrics(*arguments, **keywords)

    # The scheduler

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Rank, Greeting]) -> None:
        self._prefill.publish(metadata)

    def on_new_request(self, request: Request) -> None:
        self._prefill.accept(request)
        self._decode.accept(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int, bool]:
        tokens = self._decode.loadable_tokens(request, num_computed_tokens)
        return tokens, tokens > 0

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        return tuple(self._kv_cache_config.transfer_group_ids)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._prefill.begin(request, hooks.epoch)
        if self._decode.awaits_blocks(request):
            self._decode.allocated(request, blocks.get_block_ids(), num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Orders:
        orders = self._decode.take_orders()
        self._prefill.fill(orders)
        orders.epoch = hooks.epoch
        orders.runs_model = scheduler_output.total_num_scheduled_tokens > 0
        return orders

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        for request_id in connector_output.finished_recving or ():
            self._decode.release(request_id)
        if isinstance(new := connector_output.kv_connector_worker_meta, NewLeases):
            self._prefill.add_leases(new)

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        self._decode.release(request.request_id)
        return self._prefill.finish(request, block_ids)

    def request_finished(
        self, request: Request, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def reset_cache(self) -> bool:
        self._prefill.end_all()
        return True

    # The workers

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._worker.adopt(kv_caches)
        worker_class = resolve_obj_by_qualname(self._vllm_config.parallel_config.worker_cls)
        follow_sleep(self._worker, worker_class)

    def get_handshake_metadata(self) -> Greeting:
        return self._worker.greet()

    def start_load_kv(self, forward_context: object, **keywords: object) -> None:
        self._worker.obey(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.take_results(finished_req_ids)

    def build_connector_worker_meta(self) -> NewLeases | None:
        return self._worker.take_new_leases()

    # Blocks move whole and between steps, so a forward pass has nothing to wait for or to save.

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, *arguments: object, **keywords: object) -> None:
        pass

    def wait_for_save(self) -> None:
        pass
