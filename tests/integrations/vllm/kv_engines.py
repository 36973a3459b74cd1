"""Connectors on vLLM's own caches and requests, stepped by hand, for what no CPU server runs."""

import contextlib
import copy
import logging
import random
import types
import uuid
from unittest import mock

import pytest
import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.worker.utils import allocate_kv_cache

from meshrdma.integrations.vllm._kv import connector, hooks
from meshrdma.integrations.vllm._loaded import Loaded
from tests.integrations.vllm import models
from tests.support.waiting import eventually

BLOCKS = 24
LAYERS = ["layer.0", "layer.1"]
UNTOUCHED = 0x55


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    models.config(architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    return EngineArgs(
        model=str(folder),
        skip_tokenizer_init=True,
        dtype="float32",
        enforce_eager=True,
        max_num_seqs=2,
        kv_transfer_config=KVTransferConfig(kv_connector="MeshConnector", kv_role="kv_both"),
    ).create_engine_config()


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    return caplog


def attention(heads=4, tp=1, block=16, kind=specs.FullAttentionSpec, **fields):
    fields = {"head_size": 8, "dtype": torch.bfloat16} | fields
    return kind(block_size=block, num_kv_heads=max(heads // tp, 1), **fields)


def cache_config(spec, layout):
    """Place two layers of one specification, as vLLM's planner does."""
    strides = specs.compute_layout_strides(spec, BLOCKS, len(LAYERS), layout)
    size = BLOCKS * len(LAYERS) * spec.page_size_bytes
    tensor = specs.KVCacheTensor(size, LAYERS, layer_stride=strides[0], block_stride=strides[1])
    return specs.KVCacheConfig(BLOCKS, [tensor], [specs.KVCacheGroupSpec(LAYERS, spec)])


def request(length, parameters, **fields):
    sampling = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": parameters})
    return Request(uuid.uuid4().hex, list(range(length)), sampling, None, **fields)


class Model(torch.nn.Module):
    """It loads as vLLM's models do, and leaves a value alone where a tensor has NaN."""

    def __init__(self, device="cpu"):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(100, 100, device=device), requires_grad=False)

    def load_weights(self, weights):
        for _, tensor in weights:
            self.weight.copy_(torch.where(tensor.isnan(), self.weight, tensor))
        return {"weight"}


class Engine(contextlib.ExitStack):
    """A scheduler's connector and those of its workers. `spec` describes one rank's layer."""

    def __init__(
        self, config, spec, *, tp=1, layout="LBHNC", kernel=None, backend="FLASH_ATTN", device="cpu"
    ):
        super().__init__()
        self.spec, self.tp, self.device = spec, tp, device
        config = copy.deepcopy(config)
        config.parallel_config.tensor_parallel_size = tp
        named = types.SimpleNamespace(get_name=lambda: backend)
        module = types.SimpleNamespace(get_attn_backend=lambda: named)
        config.compilation_config.static_forward_context = dict.fromkeys(LAYERS, module)
        self.config, self.cache = config, (cache := cache_config(spec, KVCacheLayout[layout]))
        self.caches, self.workers, self.model = [], [], Model(device)
        self.loaded = Loaded.of(self.model, config)
        for rank in range(tp):
            with mock.patch.multiple(
                connector,
                get_pp_group=lambda: types.SimpleNamespace(rank_in_group=0),
                get_tp_group=lambda rank=rank: types.SimpleNamespace(rank_in_group=rank),
            ):
                self.workers.append(self._connect(config, KVConnectorRole.WORKER, cache))
            tensors = allocate_kv_cache(cache, device, KVCacheLayout[layout], kernel and [kernel])
            for tensor in tensors.values():
                tensor.view(torch.uint8).fill_(UNTOUCHED)
            self.caches.append(tensors)
            self.workers[-1].register_kv_caches(tensors)
        self.scheduler = self._connect(config, KVConnectorRole.SCHEDULER, cache)
        self.scheduler.set_xfer_handshake_metadata_pp_aware(
            {(0, rank): it.get_handshake_metadata() for rank, it in enumerate(self.workers)}
        )

    def _connect(self, config, role, cache):
        with mock.patch.object(hooks, "loaded", self.loaded):
            made = connector.MeshConnector(config, role, cache)
        self.callback(made.shutdown)
        return made

    def table(self, tokens):
        return random.sample(range(1, BLOCKS), -(-tokens // self.spec.block_size))

    def step(self):
        output = types.SimpleNamespace(total_num_scheduled_tokens=1)
        orders, results = self.scheduler.build_connector_meta(output), []
        for worker in self.workers:
            worker.bind_connector_metadata(orders)
            worker.start_load_kv(None)
            results.append(worker.get_transfer_results(set()))
        return results

    def lend(self, length, table, **fields):
        """Return the `kv_transfer_params` of a prompt that has been computed into `table`."""
        if self.device != "cpu":  # A request ends only once its kernels have.
            torch.cuda.synchronize(self.device)
        computed = request(length, {"do_remote_decode": True}, **fields)
        self.scheduler.on_new_request(computed)
        self.scheduler.update_state_after_alloc(computed, None, 0)
        computed.status = RequestStatus.FINISHED_LENGTH_CAPPED
        return self.scheduler.request_finished_all_groups(computed, (table,))[1]

    def load(self, length, table, parameters, cached=0, **fields):
        """Return whether every worker has loaded the prompt into `table`."""
        wanted = request(length, parameters, **fields)
        self.scheduler.on_new_request(wanted)
        tokens, _ = self.scheduler.get_num_new_matched_tokens(wanted, cached)
        blocks = types.SimpleNamespace(get_block_ids=lambda: (table,))
        self.scheduler.update_state_after_alloc(wanted, blocks, tokens)
        ended = []

        def have_all_ended():
            ended.extend(it for it in self.step() if it.finished_recving)
            return len(ended) == self.tp

        eventually(have_all_ended, "the load")
        output = KVConnectorOutput(finished_recving={wanted.request_id})
        self.scheduler.update_connector_output(output)
        return not any(it.failed_recving for it in ended)
