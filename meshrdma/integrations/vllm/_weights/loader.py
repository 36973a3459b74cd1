"""`--load-format meshrdma`, which starts a server from a published version."""

from typing import Any

import torch
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from meshrdma.integrations.vllm._weights import limits, request
from meshrdma.integrations.vllm._weights.replica import Replica


class MeshLoader(BaseModelLoader):
    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        fields = load_config.model_loader_extra_config
        self._request = request.parse(fields, "--model-loader-extra-config")

    def download_model(self, model_config: Any) -> None:
        """There is nothing to download, since the weights never reach a disk."""

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        limits.check_for_loading(vllm_config, model_config, prefix)
        return super().load_model(vllm_config, model_config, prefix)

    def load_weights(self, model: Any, model_config: Any) -> None:
        replica = Replica.of(model)
        replica.fetch(self._request, is_reload=False)
        with replica.applying() as (fetched, _), torch.no_grad():
            model.load_weights(fetched.lazy())
