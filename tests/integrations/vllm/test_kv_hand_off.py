"""Two plain servers hand KV caches to each other, under vLLM's default failure policy."""

import base64
import concurrent.futures
import contextlib
import subprocess
import sys
from pathlib import Path

import httpx
import msgspec
import pytest

import meshrdma
from meshrdma.integrations.vllm._kv.hand_off import HandOff
from tests.integrations.vllm import models
from tests.integrations.vllm.kv_support import (
    TO_PREFILL,
    alone,
    await_no_blocks_held,
    check_hand_off,
    decode,
    held,
    mesh_server,
    prefill,
    salt,
    tokens_from,
)
from tests.integrations.vllm.servers import completion_request, free_port, serving
from tests.support.waiting import eventually

pytestmark = pytest.mark.vllm_ci


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, models.make(folder, models.config())


@pytest.fixture(scope="module")
def servers(model):
    folder, _ = model
    options = {"env": {"VLLM_SERVER_DEV_MODE": "1"}}
    with serving(mesh_server(folder, **options), mesh_server(folder, **options)) as both:
        yield both


@pytest.fixture
def pair(servers):
    yield servers
    await_no_blocks_held(*servers)


def test_the_decoder_generates_what_transformers_does(model, pair):
    source, target = pair
    prompt = models.prompt(300)
    got = decode(target, prompt, prefill(source, prompt))
    assert got.matches(models.generate(model[1], prompt))


@pytest.mark.parametrize("length", [2, 20, 64, 65, 1024])
def test_either_server_can_prefill_for_the_other(pair, length):
    for source, target in pair, pair[::-1]:
        check_hand_off(source, target, models.prompt(length, seed=length))


def test_behind_the_proxy_that_vllm_has_for_nixl(pair):
    (source, target), port = pair, free_port()
    command = [sys.executable, Path(sys.prefix, "bin", "vllm-proxy.py"), f"--port={port}"]
    command += ["--prefiller-hosts=127.0.0.1", f"--prefiller-ports={source.port}"]
    command += ["--decoder-hosts=127.0.0.1", f"--decoder-ports={target.port}"]
    with contextlib.ExitStack() as stack:
        stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
        proxy = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60))

        def is_up():
            with contextlib.suppress(httpx.ConnectError):
                return proxy.get("/healthcheck").is_success

        eventually(is_up, "the proxy")
        prompt, before = models.prompt(200), tokens_from(target, "external_kv_transfer")
        reply = proxy.post("/v1/completions", json=completion_request(prompt, cache_salt=salt()))
    assert tokens_from(target, "external_kv_transfer") - before == 200
    assert reply.json()["choices"][0]["token_ids"] == alone(target, prompt).tokens


def test_only_what_the_prefix_cache_lacks_is_read(pair):
    source, target = pair
    prompt, shared = models.prompt(300), salt()
    target.complete(prompt[:100], 1, cache_salt=shared)
    before = target.metric("vllm:mesh_bytes_transferred_sum")
    check_hand_off(source, target, prompt, cached=96, cache_salt=shared)
    bytes_per_block = 2 * 2 * 32 * 2 * models.HEAD_SIZE * 4  # layers, heads, tokens, K and V
    assert target.metric("vllm:mesh_bytes_transferred_sum") - before == 7 * bytes_per_block
    moving, loading = (target.metric(f"vllm:mesh_{it}_time_seconds_sum") for it in ("xfer", "load"))
    assert 0 < moving < loading


def test_more_hand_offs_than_spare_leases_at_once(pair):
    source, target = pair
    prompts = [models.prompt(40 + it, seed=it) for it in range(80)]
    with concurrent.futures.ThreadPoolExecutor(20) as pool:
        expected = list(pool.map(lambda it: target.complete(it, 2, cache_salt=salt()), prompts))
        before = tokens_from(target, "local_compute")
        parameters = list(pool.map(lambda it: prefill(source, it), prompts))
        got = list(pool.map(lambda *it: decode(target, *it, count=2), prompts, parameters))
    assert all(it.matches(other) for it, other in zip(got, expected, strict=True))
    assert tokens_from(target, "local_compute") == before


def test_the_samples_of_one_request_share_a_hand_off(pair):
    source, target = pair
    prompt = models.prompt(200)
    fields = {"n": 4, "temperature": 1, "top_k": 1}
    reply = decode(target, prompt, prefill(source, prompt), **fields).reply
    assert [it["token_ids"] for it in reply["choices"]] == [alone(target, prompt).tokens] * 4


def test_a_decoder_may_have_a_longer_prompt(pair):
    source, target = pair
    prompt = models.prompt(150)
    before = tokens_from(target, "external_kv_transfer")
    assert decode(target, prompt, prefill(source, prompt[:141])).matches(alone(target, prompt))
    assert tokens_from(target, "external_kv_transfer") - before == 141


def test_a_request_that_the_decoder_rejects_releases_its_blocks(pair):
    source, target = pair
    prompt = models.prompt(100)
    parameters = prefill(source, prompt)
    assert held(source)
    with pytest.raises(httpx.HTTPStatusError, match="400"):
        decode(target, prompt, parameters, count=100_000)


def refusal(server, prompt, parameters):
    """Return what the server logs as it fails the request."""
    start, failures = len(server.log()), server.metric("vllm:mesh_num_failed_transfers_total")
    with pytest.raises(httpx.HTTPStatusError, match="500"):
        decode(server, prompt, parameters)
    assert server.metric("vllm:mesh_num_failed_transfers_total") == failures + 1
    return server.log()[start:]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (None, "the prefill server must run MeshConnector"),
        ([[1, 2]], "the prefill server must run MeshConnector"),
        ("", "is malformed"),
        ("\N{SNOWMAN}", "is malformed"),
        (base64.b64encode(bytes(32) + b"\x91" * 100_000).decode(), "is malformed"),
    ],
    ids=["absent", "list", "empty", "not-ascii", "nested"],
)
def test_malformed_parameters_fail_only_their_request(pair, value, cause):
    parameters = {"do_remote_prefill": True, "meshrdma": value}
    assert cause in refusal(pair[1], models.prompt(50), parameters)


def test_a_client_cannot_name_other_blocks(pair):
    source, target = pair
    prompt = models.prompt(100)
    parameters = prefill(source, prompt)
    hand_off = HandOff.unseal(parameters["meshrdma"])
    hand_off.tables[0].reverse()
    parameters["meshrdma"] = hand_off.seal(b"a guess")
    assert "changed after the prefill server signed it" in refusal(target, prompt, parameters)


def test_the_parameters_of_another_prompt_are_refused(pair):
    source, target = pair
    parameters = prefill(source, models.prompt(100, seed=1))
    assert "belongs to another prompt" in refusal(target, models.prompt(100, seed=2), parameters)


def test_a_server_that_sleeps_has_no_cache_registered_until_it_wakes(pair):
    source, target = pair
    prompt = models.prompt(100)
    parameters = prefill(source, prompt)
    decode(target, prompt, parameters)
    with meshrdma.start_direct_agent() as agent:
        scheduler = agent.connect_to(HandOff.unseal(parameters["meshrdma"]).contact).peer_alias
        manifest = msgspec.msgpack.decode(agent.remote(scheduler, "manifest").read().wait())
        worker = agent.connect_to(manifest["shards"][0]["contact"]).peer_alias
        cache = agent.remote(worker, "kv/0")
        for server in pair:
            server.post("/sleep", level=1)
        with pytest.raises(meshrdma.StaleRegion):
            cache[:8].read().wait()
        with pytest.raises(meshrdma.RegionNotFound):
            agent.remote(worker, "kv/0")
    for server in pair:
        server.post("/wake_up")
    check_hand_off(source, target, prompt)


def test_a_hand_off_serves_only_one_request(pair):
    source, target = pair
    prompt = models.prompt(100)
    parameters = prefill(source, prompt)
    decode(target, prompt, parameters)
    await_no_blocks_held(source)
    assert "took its blocks back" in refusal(target, prompt, parameters)


def test_a_server_sleeps_only_once_its_blocks_have_been_read(pair):
    source, target = pair
    prompt = models.prompt(100)
    parameters = prefill(source, prompt)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        sleeping = pool.submit(source.post, "/sleep", level=1)
        eventually(lambda: source.http.get("/is_sleeping").json()["is_sleeping"], "the pause")
        assert decode(target, prompt, parameters).matches(alone(target, prompt))
        sleeping.result()
    source.post("/wake_up")


def test_a_prefill_that_is_aborted_keeps_nothing(pair):
    source, _ = pair
    body = completion_request(models.prompt(100), 1900, stream=True, kv_transfer_params=TO_PREFILL)
    with source.http.stream("POST", "/v1/completions", json=body) as reply:
        next(reply.iter_lines())
