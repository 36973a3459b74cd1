"""Hand-offs between real servers, made as a router makes them."""

import uuid

from tests.integrations.vllm.models import Completion
from tests.integrations.vllm.servers import Server
from tests.support.waiting import eventually

# This is what vLLM's own proxies send to a prefill server.
TO_PREFILL = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}


def mesh_server(folder, *, policy=None, extra=None, **options):
    config = {"kv_connector": "MeshConnector", "kv_role": "kv_both"}
    config |= {"kv_load_failure_policy": policy} if policy else {}
    config |= {"kv_connector_extra_config": extra} if extra else {}
    return Server(folder, **{"kv_transfer_config": config} | options)


def salt():
    """A request with a new salt finds nothing in the prefix cache."""
    return uuid.uuid4().hex


def prefill(server, prompt, **fields):
    fields = {"cache_salt": salt(), "kv_transfer_params": TO_PREFILL} | fields
    return server.complete(prompt, 1, **fields).reply["kv_transfer_params"]


def decode(server, prompt, parameters, **fields):
    return server.complete(prompt, **{"cache_salt": salt()} | fields, kv_transfer_params=parameters)


def alone(server, prompt):
    return server.complete(prompt, cache_salt=salt())


def reference(server, prompt):
    """Return the prompt with another last token, and what the server alone generates after that.

    A decoder computes that token with its decoding kernels. In bfloat16 the kernels for prefill
    round differently, so here the token is one that the server has generated.
    """
    whole = server.complete(prompt[:-1], 9, cache_salt=salt())
    return prompt[:-1] + whole.tokens[:1], Completion(whole.tokens[1:], whole.logprobs[1:])


def tokens_from(server, source):
    return server.metric("vllm:prompt_tokens_by_source_total", source=source)


def check_hand_off(source, target, prompt, *, computed=0, cached=0, **fields):
    """The decoder must answer as it does alone, and compute only `computed` prompt tokens."""
    sources = ("external_kv_transfer", "local_compute", "local_cache_hit")
    prompt, expected = reference(target, prompt)
    before = [tokens_from(target, it) for it in sources]
    got = decode(target, prompt, prefill(source, prompt), **fields)
    assert got.matches(expected), (got[:2], expected[:2])
    counts = [tokens_from(target, it) - old for it, old in zip(sources, before, strict=True)]
    assert counts == [len(prompt) - computed - cached, computed, cached], counts


def held(server):
    return server.metric("vllm:kv_cache_usage_perc")


def await_no_blocks_held(*servers, timeout=10):
    """The default timeout is too short for a lease to expire, so the blocks must be released."""
    eventually(lambda: not any(map(held, servers)), "the return of all blocks", timeout)
