"""The loader and the engine on vLLM's own models, with their parameters on a GPU.

It is a real one with a real driver, and otherwise that of `torch_double`. No model runs.
"""

import contextlib

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.platforms import current_platform

from meshrdma.integrations.vllm._weights.engine import MeshWeightEngine
from meshrdma.integrations.vllm._weights.ranks import WeightsError
from tests.cuda import torch_double
from tests.cuda.torch_double import last_device
from tests.integrations.vllm import models
from tests.integrations.vllm.weights_support import Trainer, weightless

pytestmark = pytest.mark.cuda

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


@contextlib.contextmanager
def one_rank(folder):
    parallel_state.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
    parallel_state.initialize_model_parallel()
    try:
        yield
    finally:
        parallel_state.destroy_model_parallel()
        parallel_state.destroy_distributed_environment()


@pytest.fixture(params=[False, True], ids=["untied", "tied"])
def started(request, ctrl_url, tmp_path, monkeypatch):
    """Yield a trainer, its model, and an engine whose model has started from that."""
    monkeypatch.setenv("MESHRDMA_CTRL_URL", ctrl_url)
    config = models.config("qwen2", layers=1, hidden_size=256, vocab_size=515, tied=request.param)
    with Trainer(ctrl_url, config) as trainer:
        trained = trainer.publish(1)
        config = EngineArgs(
            model=str(weightless(tmp_path, config)),
            skip_tokenizer_init=True,
            dtype="float32",
            enforce_eager=True,
            load_format="meshrdma",
            model_loader_extra_config=trainer.info(),
        ).create_engine_config()
        trainer.enter_context(set_current_vllm_config(config))
        trainer.enter_context(one_rank(tmp_path))
        # On the CPU alone, vLLM repacks each weight into a kernel's own memory.
        monkeypatch.setattr(type(current_platform), "is_cpu", lambda _: False)
        trainer.enter_context(torch_double.installed())
        config.load_config.device = last_device()
        model = get_model(vllm_config=config)
        engine = MeshWeightEngine(None, config, torch.device(last_device()), model)
        trainer.callback(engine.shutdown)
        yield trainer, trained, engine


def assert_has(engine, trained):
    state = trained.state_dict()
    for name, parameter in engine.model.named_parameters():
        layer = name.split(".")[-2]
        whole = torch.cat([state[name.replace(layer, it)] for it in _FUSED.get(layer, [layer])])
        assert parameter.device == engine.device
        assert torch.equal(parameter.cpu()[: len(whole)], whole), name


def test_a_cold_start_and_an_update_that_keeps_the_addresses_which_graphs_have(started):
    trainer, first, engine = started
    assert_has(engine, first)
    addresses = [it.data_ptr() for it in engine.model.parameters()]
    second = trainer.publish(2)
    with torch.cuda.stream(torch.cuda.Stream(engine.device)):
        engine.update_weights(trainer.info(2))
    assert_has(engine, second)  # This is another stream.
    assert [it.data_ptr() for it in engine.model.parameters()] == addresses


def test_a_version_that_does_not_fit_leaves_the_device_alone(started):
    trainer, first, engine = started
    trainer.publish(2, lambda state: {key: it for key, it in state.items() if "o_proj" not in key})
    with pytest.raises(WeightsError, match="does not fit"):
        engine.update_weights(trainer.info(2))
    assert_has(engine, first)
