"""KV caches on GPUs: real ones with a real driver, and otherwise those of `torch_double`."""

import ctypes
import types
from unittest import mock

import pytest
import torch
from vllm.v1 import kv_cache_interface as specs

from tests.cuda import driver, torch_double
from tests.cuda.torch_double import busy_stream, last_device
from tests.integrations.vllm import kv_engines
from tests.integrations.vllm.kv_engines import LAYERS, Engine, attention
from tests.integrations.vllm.test_kv_layouts import LENGTH, check_attention
from tests.support.waiting import eventually

pytestmark = pytest.mark.cuda

config = kv_engines.config

needs_stand_in = pytest.mark.skipif(driver.IS_REAL, reason="only the stand-in unmaps any memory")


@pytest.fixture(autouse=True)
def _cuda(config, monkeypatch):
    # Importing vLLM's worker for the CPU would replace the functions of `torch.cuda`.
    monkeypatch.setattr(config.parallel_config, "worker_cls", f"{__name__}.Sleeper")
    driver.configure()
    with torch_double.installed():
        yield


@pytest.fixture(params=["local", "tcp"])
def _transport(request, monkeypatch):
    monkeypatch.setenv("MESHRDMA_TRANSPORTS", request.param)


@pytest.mark.usefixtures("_transport")
@pytest.mark.parametrize("layout", ["LBHNC", "BLNHC"])
def test_a_hand_off_between_gpus_with_other_blocks_and_parallelism(config, layout):
    with (
        Engine(config, attention(), layout=layout, device="cuda:0") as source,
        Engine(config, attention(tp=2, block=32), tp=2, device=last_device()) as target,
    ):
        check_attention(source, target, 4, cached=32)


def order_load(source, target, table):
    """Have the decoder's next step begin a load, and return the id of its request."""
    wanted = kv_engines.request(LENGTH, source.lend(LENGTH, source.table(LENGTH)))
    target.scheduler.on_new_request(wanted)
    tokens, _ = target.scheduler.get_num_new_matched_tokens(wanted, 0)
    blocks = types.SimpleNamespace(get_block_ids=lambda: (table,))
    target.scheduler.update_state_after_alloc(wanted, blocks, tokens)
    return wanted.request_id


@pytest.mark.usefixtures("_transport")
def test_a_load_follows_the_zeroing_of_its_last_block(config):
    with (
        mock.patch.object(specs.KVCacheConfig, "needs_kv_cache_zeroing", True),
        Engine(config, attention(), device="cuda:0") as source,
        Engine(config, attention(block=64), device=last_device()) as target,
    ):
        torch.cuda.synchronize(target.device)
        with torch.cuda.stream(torch.cuda.Stream(target.device)):
            assert target.load(LENGTH, [1, 2, 3], source.lend(LENGTH, source.table(LENGTH)))
            last = target.caches[0][LAYERS[1]][3].view(torch.uint8).cpu()
    assert (last[:, :32] == kv_engines.UNTOUCHED).all()
    assert not last[:, 32:].any()


@pytest.mark.usefixtures("_transport")
def test_a_load_behind_a_long_kernel_blocks_no_step_and_ends_when_it_is_aborted(config):
    with (
        Engine(config, attention(), device="cuda:0") as source,
        Engine(config, attention(), device=last_device()) as target,
    ):
        check_attention(source, target, 4)  # The next load finds its route known.
        cache, ended = target.caches[0][LAYERS[0]].zero_(), set()
        torch.cuda.synchronize(target.device)

        def has_ended(request_id):
            ended.update(target.step()[0].finished_recving)
            return request_id in ended

        with busy_stream(target.device):
            held = order_load(source, target, list(range(1, 11)))
            assert not has_ended(held)
            with torch.cuda.stream(torch.cuda.Stream(target.device)):
                later = order_load(source, target, list(range(11, 21)))
                eventually(lambda: has_ended(later), "the load on an idle stream")
            assert not has_ended(held)
            results = target.workers[0].get_transfer_results
            eventually(lambda: held in results({held}).finished_recving, "the abort")
        torch.cuda.synchronize(target.device)
        assert not cache[1:11].any()


class Sleeper:
    """It stands for vLLM's worker, whose allocator unmaps memory and later maps other memory."""

    def __init__(self, engine):
        self._by_tag = {"kv_cache": engine.caches[0][LAYERS[0]], "weights": engine.model.weight}

    def sleep(self, level=1):
        torch.accelerator.synchronize()
        self._call("stand_in_unmap", self._by_tag)

    def discard(self, tags):
        self._call("stand_in_unmap", tags)

    def wake_up(self, tags=None):
        self._call("stand_in_map", tags or self._by_tag)

    def _call(self, name, tags):
        for tensor in map(self._by_tag.get, tags):
            length = ctypes.c_size_t(tensor.untyped_storage().nbytes())
            driver.call(0, name, ctypes.c_uint64(tensor.data_ptr()), length)


@needs_stand_in
@pytest.mark.usefixtures("_transport")
@pytest.mark.parametrize("is_discarded", [False, True])
def test_hand_offs_use_the_new_memory_after_a_sleep(config, is_discarded):
    driver.configure(is_remappable=True)
    with (
        Engine(config, attention(), device="cuda:0") as source,
        Engine(config, attention(), device="cuda:0") as target,
    ):
        check_attention(source, target, 4)
        workers = [Sleeper(it) for it in (source, target)]
        for worker in workers:
            worker.discard(("kv_cache",)) if is_discarded else worker.sleep()
        for worker in workers:
            worker.wake_up(["weights"])
        for worker in workers:
            worker.wake_up(["kv_cache"])
        for cache in target.caches[0].values():
            cache.view(torch.uint8).fill_(kv_engines.UNTOUCHED)
        check_attention(source, target, 4)


@needs_stand_in
def test_an_update_that_ends_during_a_sleep_reads_no_weights(config):
    driver.configure(is_remappable=True)
    with Engine(config, attention(), device="cuda:0") as engine:
        engine.model.load_weights([("weight", torch.ones(100, 100, device="cuda:0"))])
        (worker := Sleeper(engine)).sleep()
        # A read of unmapped memory would end this process, as it would a GPU's context.
        with mock.patch.object(engine.model, "named_parameters", side_effect=AssertionError):
            engine.loaded.end_update()
        worker.wake_up()


@needs_stand_in
def test_an_engine_sleeps_and_wakes_after_another_in_its_process_has_shut_down(config):
    driver.configure(is_remappable=True)
    with Engine(config, attention(), device="cuda:0") as earlier:
        pass
    with Engine(config, attention(), device="cuda:0") as engine:
        (worker := Sleeper(engine)).sleep()
        worker.wake_up()
        with Engine(earlier.config, attention(), device="cuda:0") as target:
            check_attention(engine, target, 4)
