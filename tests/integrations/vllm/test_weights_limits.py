"""What is refused, checked against vLLM's own classes without a server."""

import types

import pytest
import torch
from vllm.config import LoadConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
from vllm.v1.engine.core import EngineCore

from meshrdma import weights
from meshrdma.integrations.vllm import register
from meshrdma.integrations.vllm._weights.engine import MeshWeightEngine
from meshrdma.integrations.vllm._weights.share import Share
from tests.integrations.vllm import models
from tests.integrations.vllm.weights_support import weightless

pytestmark = pytest.mark.vllm_ci


@pytest.fixture(scope="module")
def configure(tmp_path_factory):
    folder = weightless(tmp_path_factory.mktemp("model"), models.config())

    def configure(**options):
        options |= {"skip_tokenizer_init": True, "weight_transfer_config": {"backend": "meshrdma"}}
        return EngineArgs(str(folder), dtype="float32", **options).create_engine_config()

    return configure


def make_engine(config, model=None):
    model = model or torch.nn.Module()
    return MeshWeightEngine(config.weight_transfer_config, config, torch.device("cpu"), model)


def make_loader(**fields):
    register()
    return get_model_loader(LoadConfig(load_format="meshrdma", model_loader_extra_config=fields))


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"data_parallel_size": 2}, "data parallelism"),
        ({"enable_lora": True}, "--enable-lora"),
        ({"cpu_offload_gb": 1}, "offloaded"),
    ],
)
def test_the_backend_refuses_an_option_by_name(configure, options, name):
    with pytest.raises(ValueError, match=f"does not support .*{name}"):
        make_engine(configure(**options))


def test_the_backend_refuses_what_vllm_sets_only_in_a_worker_or_on_a_gpu(configure):
    config = configure()
    config.parallel_config.data_parallel_index, config.parallel_config.enable_eplb = 1, True
    with pytest.raises(ValueError, match=r"data parallelism.*--enable-eplb"):
        make_engine(config)


def test_the_backend_refuses_a_model_with_its_own_processing(configure):
    class Fusing(torch.nn.Module):
        def process_weights_after_loading(self):
            pass

    with pytest.raises(ValueError, match="does not support Fusing"):
        make_engine(configure(), Fusing())


def test_both_refuse_quantization(configure):
    config = configure()
    config.model_config.quantization = "fp8"
    with pytest.raises(ValueError, match="does not support quantized models"):
        make_engine(config)
    with pytest.raises(ValueError, match="does not support quantized models"):
        make_loader(name="policy").load_model(config, config.model_config)


def test_the_loader_refuses_a_draft_model_and_a_malformed_configuration(configure):
    with pytest.raises(ValueError, match="does not support a draft model"):
        make_loader(name="policy").load_model(configure(), configure().model_config)
    with pytest.raises(ValueError, match="does not support a draft model"):
        make_loader(name="policy").load_model(it := configure(), it.model_config, "draft_model")
    with pytest.raises(ValueError, match="--model-loader-extra-config is malformed"):
        make_loader()


def test_an_update_is_refused_while_the_weights_are_asleep(configure):
    core = EngineCore.__new__(EngineCore)
    core.vllm_config, calls = configure(), []
    core.model_executor = types.SimpleNamespace(
        sleeping_tags={"weights"}, collective_rpc=lambda _, __, args, ___: calls.append(args)
    )
    with pytest.raises(Exception, match="the weights are asleep"):
        core.collective_rpc("update_weights", kwargs={"update_info": {"name": "policy"}})
    assert calls == [("finish_weight_update", False)]


def test_a_dry_run_changes_nothing_and_finds_what_a_reload_would_lose(mesh):
    class Direct(torch.nn.Linear):
        def load_weights(self, pairs):
            self.is_loaded = True
            for name, tensor in pairs:
                self.get_parameter(name).data.copy_(tensor)
                self.copy.copy_(tensor.t().sum())

    model, agent = Direct(2, 3), mesh.agent()
    model.copy, before = torch.ones(()), {key: it.clone() for key, it in model.named_parameters()}
    model.register_buffer("scale", torch.ones(1))
    record_metadata_for_reloading(model)
    weights.publish(agent, "policy", torch.nn.Linear(2, 3), version=1).wait()
    share = Share(model, weights.open(agent, "policy"))
    assert list(share.gaps()) == []
    assert list(share.obstacles_to_reloading()) == [
        "vLLM cannot reload 'weight', which the model loads without weight_loader",
        "it has nothing for the buffer 'scale', which vLLM's reload would lose",
    ]
    torch.testing.assert_close(dict(model.named_parameters()), before, rtol=0, atol=0)
    assert (model.copy.item(), hasattr(model, "is_loaded")) == (1, False)
