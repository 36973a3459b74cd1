"""Late decoders, lost prefill servers and aborts. The decoder recomputes what it cannot load."""

import concurrent.futures
import contextlib
import json
import random
import socket
import time

import httpx
import pytest

from tests.integrations.vllm import models
from tests.integrations.vllm.kv_support import (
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
from tests.integrations.vllm.servers import completion_request, serving
from tests.support.waiting import eventually

SHORT_LEASE = {"kv_lease_duration": 2}
# It has room for 80 blocks, so a few long prompts overwrite them all.
SMALL_CACHE = {"kv_cache_memory_bytes": 80 * 2 * 2 * 32 * 128 * 4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    models.make(folder, models.config())
    return folder


@pytest.fixture(scope="module", params=["local", "tcp"])
def env(request):
    return {"MESHRDMA_TRANSPORTS": request.param, "VLLM_SERVER_DEV_MODE": "1"}


@pytest.fixture(scope="module")
def servers(folder, env):
    with serving(
        mesh_server(folder, env=env),
        mesh_server(folder, env=env, extra=SHORT_LEASE, **SMALL_CACHE),
        mesh_server(folder, env=env, policy="recompute", tensor_parallel_size=2, max_num_seqs=2),
    ) as started:
        yield started


@pytest.fixture
def source(servers):
    return servers[0]


@pytest.fixture
def hasty(servers):
    """A prefill server that soon takes its blocks back."""
    return servers[1]


@pytest.fixture
def target(servers):
    yield servers[2]
    await_no_blocks_held(*servers)


@contextlib.contextmanager
def pending(server, prompt, count=8, **fields):
    """Send a request. Leaving the block closes its socket, which aborts it."""
    body = json.dumps(completion_request(prompt, count, cache_salt=salt(), **fields)).encode()
    head = "POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        yield


def check_recomputed(target, prompt, parameters):
    failures = target.metric("vllm:mesh_num_failed_transfers_total")
    assert decode(target, prompt, parameters).matches(alone(target, prompt))
    assert target.metric("vllm:mesh_num_failed_transfers_total") > failures


def test_a_late_decoder_does_not_use_blocks_that_were_taken_back(hasty, target):
    prompt = models.prompt(300)
    check_hand_off(hasty, target, prompt)
    parameters = prefill(hasty, prompt)
    await_no_blocks_held(hasty)
    assert hasty.metric("vllm:mesh_num_kv_expired_reqs_total") == 1
    for seed in 1, 2:
        alone(hasty, models.prompt(2000, seed))
    check_recomputed(target, prompt, parameters)
    assert "the prefill server took its blocks back" in target.log()


def test_a_decoder_renews_the_lease_of_a_request_in_its_queue(hasty, target):
    prompt = models.prompt(300)
    expected = alone(target, prompt)
    failures = target.metric("vllm:mesh_num_failed_transfers_total")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        with pending(target, [1], 2000, n=16, temperature=1):  # These fill both of its seats.
            eventually(lambda: target.metric("vllm:num_requests_waiting") > 0, "a queue")
            answer = pool.submit(decode, target, prompt, prefill(hasty, prompt))
            # Each of these expires unclaimed, so two of them outlast the first lease.
            for _ in range(2):
                expired = hasty.metric("vllm:mesh_num_kv_expired_reqs_total")
                prefill(hasty, [1, 2])
                eventually(
                    lambda old=expired: hasty.metric("vllm:mesh_num_kv_expired_reqs_total") > old
                )
            assert not answer.done()
        assert answer.result().matches(expected)
    assert target.metric("vllm:mesh_num_failed_transfers_total") == failures


def test_a_killed_and_restarted_prefill_server(folder, env, target):
    prompt = models.prompt(300)
    with serving(mesh_server(folder, env=env), mesh_server(folder, env=env)) as (met, unmet):
        check_hand_off(met, target, prompt)
        old = [prefill(server, prompt) for server in (met, met, unmet)]
        met.kill()
        unmet.kill()
        began = time.monotonic()
        check_recomputed(target, prompt, old[0])
        check_recomputed(target, prompt, old[2])
        assert time.monotonic() - began < 15  # An agent's timeout would be 30 s.
    with serving(mesh_server(folder, env=env, port=met.port)) as (restarted,):
        check_hand_off(restarted, target, models.prompt(300, seed=1))
        check_recomputed(target, prompt, old[1])


@pytest.mark.parametrize("has_met", [True, False])
def test_an_abort_frees_the_blocks_although_prefill_is_frozen(folder, env, target, has_met):
    prompt = models.prompt(1500)
    with serving(mesh_server(folder, env=env)) as (frozen,):
        if has_met:
            check_hand_off(frozen, target, prompt)
        parameters = prefill(frozen, prompt)
        frozen.freeze()
        with pending(target, prompt, kv_transfer_params=parameters):
            eventually(lambda: held(target), "the load")
            loaded = tokens_from(target, "external_kv_transfer")
            alone(target, models.prompt(20))  # The engine goes on stepping.
            assert tokens_from(target, "external_kv_transfer") == loaded
        await_no_blocks_held(target, timeout=1)
        frozen.thaw()
        await_no_blocks_held(frozen)
        check_hand_off(frozen, target, prompt)


def test_a_storm_of_aborts(source, target):
    def abort(seed):
        prompt = models.prompt(random.Random(seed).randrange(1, 900), seed)
        body = completion_request(prompt, 500, kv_transfer_params=prefill(source, prompt))
        patience = httpx.Timeout(10, read=random.Random(seed).choice([0.02, 0.05, 0.1, 0.3]))
        with contextlib.suppress(httpx.ReadTimeout):
            target.http.post("/v1/completions", json=body, timeout=patience)

    def finish(seed):
        prompt = models.prompt(200 + seed, seed)
        return decode(target, prompt, prefill(source, prompt)).matches(alone(target, prompt))

    failures = target.metric("vllm:mesh_num_failed_transfers_total")
    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        work = [pool.submit(abort if seed % 8 else finish, seed) for seed in range(200)]
    results = [it.result() for it in work]
    assert results[::8] == [True] * 25
    assert target.metric("vllm:mesh_num_failed_transfers_total") == failures
    # A request whose client left before the decoder had read it is released only by its lease.
    await_no_blocks_held(target)
    await_no_blocks_held(source, timeout=40)


def test_servers_shut_down_cleanly_with_blocks_lent(folder, env):
    with serving(mesh_server(folder, env=env, tensor_parallel_size=2)) as (server,):
        prefill(server, models.prompt(100))
        server.stop()
        assert "meshrdma/" not in server.log()  # No traceback names its files.
