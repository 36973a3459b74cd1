"""The weight-transfer backend "meshrdma". vLLM makes one engine in each worker."""

from typing import Any

import torch
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.model_executor.model_loader.reload import (
    finalize_layerwise_reload,
    initialize_layerwise_reload,
)

from meshrdma import weights
from meshrdma.integrations.vllm._weights import limits, ranks, request
from meshrdma.integrations.vllm._weights.replica import Replica
from meshrdma.integrations.vllm._weights.request import Request
from meshrdma.integrations.vllm._weights.share import Share


class MeshWeightEngine(WeightTransferEngine):
    """Each `update_weights` is a whole update, so starting and finishing have nothing to do."""

    supports_draft_weight_update = False

    def __init__(self, config: Any, vllm_config: Any, device: torch.device, model: Any) -> None:
        super().__init__(config, vllm_config, device, model)
        limits.check_for_updates(vllm_config, model)
        self._replica = Replica.of(model)
        self._replica.connect()

    def parse_init_info(self, init_dict: dict[str, Any]) -> Request | None:
        return request.parse(init_dict, "init_info") if init_dict else None

    def parse_update_info(self, update_dict: dict[str, Any]) -> Request:
        return request.parse(update_dict, "update_info")

    def init_transfer_engine(self, init_info: Request | None) -> None:
        if init_info is not None:
            self._replica.fetch(init_info)

    def start_weight_update(self) -> None:
        pass

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: Request) -> None:
        self._replica.fetch(update_info)
        with self._replica.applying() as (fetched, share):
            try:
                ranks.together(lambda: self._reload(fetched, share))
            except ranks.WeightsError as error:
                # The dry run has passed, so the device is at fault, and the old weights are gone.
                message = f"the server stops, because its model is half updated: {error}"
                raise ranks.HalfUpdated(message) from error

    def finish_weight_update(self) -> None:
        pass

    def shutdown(self) -> None:
        self._replica.close()

    def _reload(self, fetched: weights.Fetched, share: Share) -> None:
        """The layerwise reload repacks each layer as a first load would, into the same memory."""
        if self.device.type == "cpu":
            _forget_expert_kernels(self.model)
        with torch.no_grad():
            initialize_layerwise_reload(self.model)
            self.model.load_weights(fetched.lazy())
            finalize_layerwise_reload(self.model, self.model_config)
            # It passes over a tied layer, which may keep a repacked copy of the weight.
            for layer in map(self.model.get_submodule, share.idle_twins()):
                if (method := getattr(layer, "quant_method", None)) is not None:
                    method.process_weights_after_loading(layer)
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)


def _forget_expert_kernels(model: Any) -> None:
    """vLLM repacks experts for the CPU only when it makes their kernel, so it needs a new one."""
    for layer in model.modules():
        method: Any = getattr(layer, "quant_method", None)
        if hasattr(method, "moe_kernel"):
            method.moe_kernel = None
