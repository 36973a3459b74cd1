"""What a decoder checks of a request, and what it does to blocks that a load fills in part."""

import contextlib
import copy
import types
from unittest import mock

import pytest
import torch
from vllm.lora.request import LoRARequest
from vllm.v1 import kv_cache_interface as specs

from meshrdma.integrations.vllm._kv import hooks
from meshrdma.integrations.vllm._loaded import Loaded
from tests.integrations.vllm import kv_engines
from tests.integrations.vllm.kv_engines import LAYERS, UNTOUCHED, Engine, attention

pytestmark = pytest.mark.vllm_ci

config, log = kv_engines.config, kv_engines.log

LENGTH = 40


def loads(source, target, there=None, here=None, length=LENGTH):
    parameters = source.lend(LENGTH, source.table(LENGTH), **there or {})
    return target.load(length, target.table(LENGTH), parameters, **here or {})


@contextlib.contextmanager
def updating(engine):
    yield
    hooks.epoch += 1
    engine.step()


def image(identifier):
    position = types.SimpleNamespace(offset=3)
    return {"mm_features": [types.SimpleNamespace(identifier=identifier, mm_position=position)]}


def adapter(name, path):
    return {"lora_request": LoRARequest(name, 1, path)}


def embeds(value):
    return {"prompt_embeds": torch.full((LENGTH, 4), value, dtype=torch.bfloat16)}


@pytest.mark.parametrize(
    ("one", "other", "cause"),
    [
        (image("cat"), image("dog"), "another prompt"),
        (embeds(1), embeds(2), "another prompt"),
        (adapter("a", "/a"), {}, "another prompt"),
        (adapter("a", "/a"), adapter("a", "/b"), "LoRA adapter from another path"),
    ],
    ids=["image", "embeds", "adapter", "adapter-path"],
)
def test_equal_tokens_are_not_enough(config, log, one, other, cause):
    with Engine(config, attention()) as source, Engine(config, attention()) as target:
        assert loads(source, target, one, one)
        assert not loads(source, target, one, other)
    assert cause in log.text


def test_media_that_a_server_numbers_and_does_not_hash(config):
    uncached = copy.deepcopy(config)
    uncached.model_config.multimodal_config = types.SimpleNamespace(mm_processor_cache_gb=0)
    uncached.cache_config.enable_prefix_caching = False
    with Engine(uncached, attention()) as source, Engine(config, attention()) as target:
        assert loads(source, target, image("request-17-image-0"), image("cat"))


def test_a_window_must_leave_the_last_token_to_the_decoder(config, log):
    window = attention(kind=specs.SlidingWindowSpec, sliding_window=9)
    with Engine(config, window) as source, Engine(config, window) as target:
        assert loads(source, target)
        assert not loads(source, target, length=LENGTH - 1)
    assert "includes the prompt's last token" in log.text


@pytest.mark.parametrize("is_enforced", [True, False])
def test_servers_with_different_versions_of_the_weights(config, log, is_enforced):
    config = copy.deepcopy(config)
    config.kv_transfer_config.kv_connector_extra_config = {"enforce_handshake_compat": is_enforced}
    with Engine(config, attention()) as source, Engine(config, attention()) as target:
        assert loads(source, target)
        with updating(source):
            Loaded.note_version(source.model, "version 5 of 'policy'")
        assert loads(source, target) != is_enforced
        with updating(target):
            Loaded.note_version(target.model, "version 5 of 'policy'")
        assert loads(source, target)
    assert ("another model (version 5 of 'policy')" in log.text) == is_enforced


def test_sparse_updates_add_up(config):
    def patch(engine, row):
        tensor = torch.full((100, 100), torch.nan)
        tensor[row, 0] = 1  # No sample holds this value.
        with updating(engine):
            engine.model.load_weights([("weight", tensor)])

    with Engine(config, attention()) as source, Engine(config, attention()) as target:
        patch(source, 7)
        assert not loads(source, target)
        patch(target, 7)
        assert loads(source, target)
        patch(source, 8)
        for engine in source, target:
            patch(engine, 9)
        assert not loads(source, target)


def test_a_trainers_dtype_and_strides_do_not_count(config):
    values = torch.randn(100, 100).bfloat16()
    with Engine(config, attention()) as source, Engine(config, attention()) as target:
        for engine, tensor in (source, values), (target, values.float().t().contiguous().t()):
            with updating(engine):
                engine.model.load_weights([("weight", tensor)])
        assert loads(source, target)


def test_the_rest_of_the_last_block_is_zeroed_where_vllm_expects_that(config):
    with (
        mock.patch.object(specs.KVCacheConfig, "needs_kv_cache_zeroing", True),
        Engine(config, attention()) as source,
        Engine(config, attention(block=32), kernel=16) as target,
    ):
        assert target.load(LENGTH, [3, 5], source.lend(LENGTH, [1, 2, 3]))
        for layer in LAYERS:
            pages = target.caches[0][layer].view(torch.uint8).flatten(1)
            assert (pages[11] == 0).all()
            assert (pages[:11] == UNTOUCHED).all()
            assert (pages[12:] == UNTOUCHED).all()
