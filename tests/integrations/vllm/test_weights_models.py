"""Other models, layouts and trainers, each on a real server that starts cold and is updated."""

import contextlib
import os
import tempfile

import httpx
import pytest
import safetensors.torch
import torch

import meshrdma
from meshrdma import weights
from tests.integrations.vllm import models
from tests.integrations.vllm.kv_models import CONFIGS
from tests.integrations.vllm.servers import START_SECONDS, serving
from tests.integrations.vllm.weights_support import (
    PROMPT,
    Trainer,
    assert_serves,
    call,
    server,
    status,
    update,
    weightless,
)
from tests.support.process import Process
from tests.support.waiting import DEADLINE, eventually

MOE = models.config("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=128)
TP2 = {"tensor_parallel_size": 2}
SPAWNED = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}

CASES = {
    # The vocabulary is padded, and the one KV head is on both ranks.
    "biases-and-padding": (
        models.config("qwen2", kv_heads=1, hidden_size=256, vocab_size=515),
        TP2,
    ),
    "pipeline": (models.config(tied=True), {"pipeline_parallel_size": 2}),
    "experts-split": (MOE, TP2),
    "mamba": (CONFIGS["mamba2"](), TP2 | {"no_enable_prefix_caching": True}),
    "spawned-processes": (models.config(), {"env": SPAWNED}),
}


@contextlib.contextmanager
def started(ctrl_url, folder, config, **options):
    with Trainer(ctrl_url, config) as trainer:
        model = trainer.publish(1)
        folder = weightless(folder, config)
        with serving(server(folder, ctrl_url, load=trainer.info(), **options)) as (it,):
            assert_serves(it, model)
            yield trainer, it


def as_saved(model):
    """In a file, each expert has its own keys, which transformers fuses in memory."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return safetensors.torch.load_file(f"{folder}/model.safetensors")


@pytest.mark.parametrize("case", CASES)
def test_a_cold_start_and_two_updates(case, ctrl_url, tmp_path):
    config, options = CASES[case]
    with started(ctrl_url, tmp_path, config, **options) as (trainer, it):
        model = trainer.publish(2)
        update(it, trainer.info(2))
        assert_serves(it, model)

        state = as_saved(models.build(config, seed=3))
        model = trainer.publish(3, lambda _: state)
        update(it, trainer.info(3))
        assert_serves(it, model)

        del state[max(key for key in state if "up_proj" in key or "input_linear" in key)]
        trainer.publish(4, lambda _: state)
        with pytest.raises(httpx.HTTPStatusError, match="version 4 does not fit"):
            update(it, trainer.info(4))
        assert_serves(it, model)


@pytest.mark.parametrize("case", ["mla", "experts-parallel"])
def test_the_result_is_that_of_a_start_from_files(case, ctrl_url, tmp_path):
    """On CPU, vLLM's MLA differs from transformers', and its parallel experts cannot generate."""
    config = CONFIGS["mla"]() if case == "mla" else MOE
    options = TP2 | {"enable_expert_parallel": case != "mla" or None}

    def result_of(it):
        checksums = it.post("/weight_checker", {"action": "checksum"})["checksums"]
        assert len(checksums) > 10
        return checksums, it.complete(PROMPT)[:2] if case == "mla" else None

    models.make(tmp_path / "files", config, seed=1)
    with Trainer(ctrl_url, config) as trainer:
        trainer.publish(1)
        trainer.publish(2)
        with serving(
            server(tmp_path / "files", ctrl_url, **options),
            server(
                weightless(tmp_path / "empty", config), ctrl_url, load=trainer.info(2), **options
            ),
        ) as (from_files, cold):
            first, second = result_of(from_files), result_of(cold)
            assert first != second
            update(cold, trainer.info(1))
            update(from_files, trainer.info(2))
            assert (result_of(cold), result_of(from_files)) == (first, second)


def test_tied_and_repacked_weights(ctrl_url, tmp_path):
    with started(ctrl_url, tmp_path, models.config(tied=True), **TP2) as (trainer, it):
        call(it, "repack_linear_layers")
        for version, left_out in [(2, None), (3, "lm_head.weight")]:
            model = trainer.publish(
                version, lambda state, key=left_out: {k: v for k, v in state.items() if k != key}
            )
            update(it, trainer.info(version))
            assert_serves(it, model)

        trainer.publish(4, lambda state: state | {"lm_head.weight": -state["lm_head.weight"]})
        with pytest.raises(httpx.HTTPStatusError, match="are tied here, but its values differ"):
            update(it, trainer.info(4))
        assert_serves(it, model)


def test_a_trainer_whose_ranks_have_dtensors(ctrl_url, tmp_path):
    def publish(it, rank, name, state, store):
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=3)
        mesh = init_device_mesh("cpu", (3,))
        shards = {
            key: distribute_tensor(tensor, mesh, [Shard(int("down" in key))], src_data_rank=None)
            for key, tensor in state.items()
        }
        it.agent = meshrdma.start_peer_agent(ctrl_url, f"{name}-{rank}")
        options = {"rank": rank, "world_size": 3, "bands": {"*.o_proj.weight": 2, "*.down*": 4}}
        weights.publish(it.agent, name, shards, version=2, **options).wait()

    config = models.config()
    with started(ctrl_url, tmp_path, config, **TP2) as (trainer, it), contextlib.ExitStack() as end:
        model, ranks = models.build(config, seed=2), [Process() for _ in range(3)]
        for rank, process in enumerate(ranks):
            end.callback(process.kill)
            process.begin(publish, rank, trainer.name, dict(model.state_dict()), tmp_path / "store")
        for process in ranks:
            process.finish(4 * DEADLINE)
        update(it, trainer.info(2))
        assert_serves(it, model)
        sources = {alias for rank in status(it) for alias in rank["sources"]}
        assert sources >= {f"{trainer.name}-{rank}" for rank in range(3)}


def test_the_offline_class(ctrl_url, tmp_path):
    def run(it, info):
        os.environ["MESHRDMA_CTRL_URL"] = ctrl_url
        import vllm

        llm = vllm.LLM(
            str(tmp_path),
            weight_transfer_config={"backend": "meshrdma"},
            skip_tokenizer_init=True,
            enforce_eager=True,
            kv_cache_memory_bytes=2**25,
            gpu_memory_utilization=0.05,
            dtype="float32",
        )
        greedy = vllm.SamplingParams(temperature=0, max_tokens=8, detokenize=False)
        llm.init_weight_transfer_engine({"init_info": info})
        before = llm.generate({"prompt_token_ids": prompt}, greedy)
        llm.start_weight_update()
        llm.update_weights({"update_info": info})
        llm.finish_weight_update()
        after = llm.generate({"prompt_token_ids": prompt}, greedy)
        return [list(each[0].outputs[0].token_ids) for each in (before, after)]

    old, prompt = models.make(tmp_path, config := models.config()), models.prompt(300)
    with Trainer(ctrl_url, config) as trainer:
        new = trainer.publish(1)
        trainer.callback((process := Process()).kill)
        tokens = process.run(run, trainer.info(1), timeout=START_SECONDS)
    assert tokens == [models.generate(it, prompt).tokens for it in (old, new)]


@pytest.mark.parametrize("tp", [1, 2])
def test_a_server_stops_rather_than_serve_half_an_update(tp, ctrl_url, tmp_path):
    with started(ctrl_url, tmp_path, models.config(), tensor_parallel_size=tp) as (trainer, it):
        trainer.publish(2)
        call(it, "fail_once", tp - 1, "lazy")
        it.post("/start_weight_update")
        with pytest.raises(httpx.HTTPStatusError, match="its model is half updated"):
            it.post("/update_weights", {"update_info": trainer.info(2)})
        eventually(lambda: not it.processes(), "the end of the server", 4 * DEADLINE)
