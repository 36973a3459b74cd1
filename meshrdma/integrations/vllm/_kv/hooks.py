"""Wraps methods of vLLM, which gives a connector no model and tells it of no new weights."""

import functools
from collections.abc import Callable
from typing import Any

from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.v1.engine.core import EngineCore
from vllm.v1.worker.worker_base import WorkerWrapperBase

from meshrdma.integrations.vllm._loaded import Loaded

# In an engine core's process, this counts the calls that could have changed the weights.
epoch = 0
# In a worker's process, this is set before vLLM makes the connector.
loaded: Loaded | None = None


def install() -> None:
    EngineCore.collective_rpc = _begins_epoch(EngineCore.collective_rpc)
    EngineCore.sleep = _begins_epoch(EngineCore.sleep)
    BaseModelLoader.create_model = _wrap_create(BaseModelLoader.create_model)
    WorkerWrapperBase.initialize_from_config = _wrap_initialize(
        WorkerWrapperBase.initialize_from_config
    )


def _has_connector(config: Any) -> bool:
    """It may be nested in the options of a MultiConnector."""
    return "MeshConnector" in repr(config.kv_transfer_config)


def _begins_epoch(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        global epoch
        epoch += 1
        return original(*args, **kwargs)

    return call


def _follow(worker: Any, method: str, then: Callable[[], None]) -> None:
    original = getattr(worker, method)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        then()
        return result

    setattr(worker, method, call)


def _wrap_create(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def create_model(self: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
        model = original(self, vllm_config, *args, **kwargs)
        if _has_connector(vllm_config):
            Loaded.of(model, vllm_config)
        return model

    return create_model


def _wrap_initialize(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def initialize_from_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        global loaded
        if _has_connector(self.vllm_config):
            loaded = Loaded.of(self.worker.get_model(), self.vllm_config)
            _follow(self.worker, "compile_or_warm_up_model", loaded.end_warm_up)
            _follow(self.worker, "reload_weights", loaded.end_update)
            _follow(self.worker, "finish_weight_update", loaded.end_update)
        try:
            return original(self, *args, **kwargs)
        finally:
            loaded = None  # It would keep the model's memory after a shutdown.

    return initialize_from_config
