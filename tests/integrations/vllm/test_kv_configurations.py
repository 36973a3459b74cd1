"""Servers that differ in parallelism and block size, with each kind of cache that a CPU can run."""

import concurrent.futures

import httpx
import pytest

import ctrlplane
from tests.integrations.vllm import models
from tests.integrations.vllm.kv_models import CONFIGS, WINDOW
from tests.integrations.vllm.kv_support import (
    alone,
    await_no_blocks_held,
    check_hand_off,
    decode,
    mesh_server,
    prefill,
    reference,
    salt,
)
from tests.integrations.vllm.servers import ExitedEarly, serving
from tests.integrations.vllm.weights_support import Trainer, assert_serves, update
from tests.integrations.vllm.weights_support import server as updatable
from tests.support.waiting import eventually

TP2 = {"tensor_parallel_size": 2}
PP2 = {"pipeline_parallel_size": 2}
BF16 = {"dtype": "bfloat16"}  # It rounds too coarsely to compare across tensor-parallel sizes.
TCP = {"env": {"MESHRDMA_TRANSPORTS": "tcp"}}
# vLLM's Mamba 2 kernel for CPUs cannot keep the states that a prefix cache needs.
UNCACHED = {"no_enable_prefix_caching": True}
# With vLLM's own small kernels for CPUs, even one server gives wrong tokens for some models.
NATIVE = {
    "compilation_config": {"custom_ops": ["none"]},
    "ir_op_priority": {"rms_norm": ["native"], "fused_add_rms_norm": ["native"]},
}
# This is how vLLM runs by default, with its workers in processes of their own.
SPAWNED = {"env": {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}}
NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}
MULTI = {
    "kv_transfer_config": {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {
            "connectors": [{"kv_connector": "MeshConnector", "kv_role": "kv_both"}]
        },
    }
}

CASES = {
    "tp-2-and-1": ("grouped", TP2 | TCP, TCP),
    "tp-4-and-2": ("grouped", {"tensor_parallel_size": 4}, TP2),
    "replicated-heads": ("one-kv-head", TP2, {}),
    "blocks-of-96-and-64": ("grouped", TP2 | {"block_size": 96}, {"block_size": 64}),
    "pipeline": ("grouped", PP2, TP2),
    "data-parallel": ("grouped", {"data_parallel_size": 2}, SPAWNED),
    "inside-multi-connector": ("grouped", MULTI, MULTI),
    "speculative": ("grouped", NGRAM, {}),
    "mla": ("mla", TP2 | NATIVE, NATIVE),
    "sliding-window": ("sliding", TP2, {}),
    "mamba2": ("mamba2", TP2 | UNCACHED, UNCACHED),
    "short-conv": ("short-conv", TP2 | NATIVE, NATIVE),
    "gated-delta": ("gated-delta", BF16 | UNCACHED, BF16 | UNCACHED),
}
# With these lengths, the last token is the first of a block, or its window starts at a block's end.
LENGTHS = [20, 64, 65, WINDOW + 63, WINDOW + 64, 300, 700]


@pytest.mark.parametrize("case", CASES)
def test_both_directions(case, tmp_path):
    kind, first, second = CASES[case]
    models.make(tmp_path, CONFIGS[kind]())
    computed = int(kind in ("sliding", "mamba2", "short-conv", "gated-delta"))
    with serving(mesh_server(tmp_path, **first), mesh_server(tmp_path, **second)) as pair:
        for source, target in pair, pair[::-1]:
            for length in LENGTHS:
                prompt = models.prompt(length, seed=length)
                check_hand_off(source, target, prompt, computed=computed)
            check_shared_prefixes(source, target)
            assert decode(target, [7], prefill(source, [7])).matches(alone(target, [7]))
        await_no_blocks_held(*pair)


def check_shared_prefixes(source, target):
    """Each request meets the blocks that earlier ones have left in both prefix caches."""
    prompt, shared = models.prompt(400), {"cache_salt": salt()}
    for length in 129, 300, 300, 256, 400:
        start, expected = reference(target, prompt[:length])
        got = decode(target, start, prefill(source, start, **shared), **shared)
        assert got.matches(expected), length
    for server in source, target:
        for length in 200, 270, 390:
            expected = alone(server, prompt[:length])
            assert server.complete(prompt[:length], **shared).matches(expected), length


def test_the_samples_of_one_request_on_several_engines(tmp_path):
    models.make(tmp_path, models.config())
    with serving(
        mesh_server(tmp_path, extra={"kv_lease_duration": 6}),
        mesh_server(tmp_path, data_parallel_size=2, max_num_seqs=1),
    ) as (source, target):
        prompt = models.prompt(200)
        reply = decode(target, prompt, prefill(source, prompt), n=7, temperature=1, top_k=1).reply
        assert [it["token_ids"] for it in reply["choices"]] == [alone(target, prompt).tokens] * 7
        await_no_blocks_held(source, target, timeout=20)


def test_a_window_moves_only_into_blocks_that_divide_the_prefill_servers(tmp_path):
    models.make(tmp_path, CONFIGS["sliding"]())
    with serving(mesh_server(tmp_path, block_size=64), mesh_server(tmp_path)) as (large, small):
        for length in LENGTHS:
            check_hand_off(large, small, models.prompt(length), computed=1)
        prompt = models.prompt(300)
        with pytest.raises(httpx.HTTPStatusError):
            decode(large, prompt, prefill(small, prompt))
        assert "block size (64) must divide the prefill server's (32)" in large.log()
        await_no_blocks_held(large, small)


def test_a_model_is_known_by_its_weights_and_not_by_its_folder(tmp_path):
    for name, seed in ("first", 0), ("copy", 0), ("tuned", 1):
        models.make(tmp_path / name, models.config(), seed)
    servers = [mesh_server(tmp_path / name) for name in ("first", "copy", "tuned")]
    with serving(*servers) as (first, copy, tuned):
        prompt = models.prompt(100)
        check_hand_off(first, copy, prompt)
        with pytest.raises(httpx.HTTPStatusError):
            decode(tuned, prompt, prefill(first, prompt))
        assert "the prefill server has another model" in tuned.log()
        await_no_blocks_held(first, tuned)


def test_an_unsupported_option_stops_the_server_from_starting(tmp_path):
    models.make(tmp_path, models.config())
    with (
        mesh_server(tmp_path, extra={"bidirectional_kv_xfer": True}) as server,
        pytest.raises(ExitedEarly),
    ):
        server.ready()
    assert "MeshConnector does not support bidirectional_kv_xfer" in server.log()


def test_a_hand_off_needs_the_same_version_of_the_weights_on_both_servers(tmp_path):
    models.make(tmp_path, config := models.config())
    connector = {"kv_transfer_config": {"kv_connector": "MeshConnector", "kv_role": "kv_both"}}
    with (
        ctrlplane.embedded() as ctrl,
        Trainer(ctrl.url, config) as trainer,
        serving(*(updatable(tmp_path, ctrl.url, **connector) for _ in range(2))) as (
            source,
            target,
        ),
    ):
        prompt, model = models.prompt(100), trainer.publish(1)
        check_hand_off(source, target, prompt)
        update(target, trainer.info(1))
        with pytest.raises(httpx.HTTPStatusError):
            decode(target, prompt, prefill(source, prompt))
        assert f"than this one (version 1 of {trainer.name!r}" in target.log()
        update(source, trainer.info(1))
        got = decode(target, prompt, prefill(source, prompt))
        assert got.matches(models.generate(model, prompt))


def test_an_update_without_a_pause_waits_for_steps_and_hand_offs_under_way(tmp_path):
    """With a pipeline, as with a GPU's scheduler, vLLM frees blocks only once a step has ended."""
    models.make(tmp_path, config := models.config())
    connector = {"kv_connector": "MeshConnector", "kv_role": "kv_both"}
    connector["kv_connector_extra_config"] = {"kv_lease_duration": 2}
    with (
        ctrlplane.embedded() as ctrl,
        Trainer(ctrl.url, config) as trainer,
        serving(updatable(tmp_path, ctrl.url, kv_transfer_config=connector, **PP2)) as (server,),
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        model = trainer.publish(1)
        running = pool.submit(server.complete, models.prompt(20), 1000)
        eventually(lambda: server.metric("vllm:generation_tokens_total"), "a token")
        prefill(server, models.prompt(100))
        update(server, trainer.info(1), pause=False)
        assert len(running.result().tokens) == 1000
        assert_serves(server, model)
