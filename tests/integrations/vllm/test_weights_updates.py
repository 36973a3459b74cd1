"""Updates of real servers, which the tests share."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch

import meshrdma
from meshrdma import weights
from tests.integrations.vllm import models
from tests.integrations.vllm.servers import serving
from tests.integrations.vllm.weights_support import (
    PROMPT,
    Trainer,
    assert_serves,
    call,
    prefetch,
    server,
    status,
    update,
)
from tests.support.process import Process
from tests.support.waiting import DEADLINE, eventually

MIB = 2**20
# Each matrix of an MLP has four chunks.
CONFIG = models.config(intermediate_size=8192)
GATE = "model.layers.1.mlp.gate_proj.weight"
KEYS = "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture(
    scope="module", params=[1, pytest.param(2, marks=pytest.mark.vllm_ci)], ids="tp{}".format
)
def tp(request):
    return request.param


@pytest.fixture(scope="module")
def started(tp, ctrl_url, tmp_path_factory):
    models.make(folder := tmp_path_factory.mktemp("model"), CONFIG)
    with serving(server(folder, ctrl_url, tensor_parallel_size=tp)) as (it,):
        yield it


@pytest.fixture
def trainer(ctrl_url):
    with Trainer(ctrl_url, CONFIG) as trainer:
        yield trainer


@pytest.fixture
def old(started, trainer):
    """Give the server version 1, and return that model."""
    model = trainer.publish(1)
    update(started, trainer.info(1))
    return model


@contextlib.contextmanager
def refused(cause):
    with pytest.raises(httpx.HTTPStatusError, match=cause):
        yield


def test_each_version_gives_the_tokens_of_transformers(started, trainer):
    prefetch(started, {})  # Clients of vLLM's other backends begin with this.
    for version in (1, 2):
        model = trainer.publish(version)
        update(started, trainer.info(version))
        assert_serves(started, model)
        assert started.http.get("/weight_info").json() == {"weight_version": str(version)}


def test_another_dtype_is_converted(started, trainer):
    model = trainer.publish(3, dtype=torch.bfloat16)
    update(started, trainer.info(3))
    for weight in model.parameters():
        weight.copy_(weight.bfloat16())
    assert_serves(started, model)


def test_each_rank_reads_only_its_share(started, trainer, tp):
    state = trainer.publish(4).state_dict()
    total = sum(it.nbytes for it in state.values())
    norms = sum(it.nbytes for it in state.values() if it.ndim == 1)
    update(started, trainer.info(4, offer=False, verify=False))
    exact = (total - norms) // tp + norms
    assert [it["sources"] for it in status(started)] == [{trainer.agent.alias: exact}] * tp

    # A check takes whole chunks, which adds only the matrices that are below one chunk.
    model = trainer.publish(5)
    update(started, trainer.info(5))
    small = sum(it.nbytes for it in state.values() if it.nbytes <= MIB)
    checked = (total - small) // tp + small
    assert [sum(it["sources"].values()) for it in status(started)] == [checked] * tp
    assert_serves(started, model)


def test_only_what_has_changed_is_read(started, trainer, old, tp):
    old.get_parameter(GATE).neg_()
    weights.publish(trainer.agent, trainer.name, old, version=2).wait(DEADLINE)
    update(started, trainer.info(2))
    assert [sum(it["sources"].values()) for it in status(started)] == [4 * MIB // tp] * tp
    assert_serves(started, old)


def test_all_ranks_take_one_version_when_none_is_given(started, trainer, tp):
    trainer.publish(6)
    model = trainer.publish(7)
    call(started, "misreport_newest_once", 1, 6)
    update(started, {"name": trainer.name})
    assert [it["version"] for it in status(started)] == [7] * tp
    assert_serves(started, model)


def test_nothing_that_was_cached_with_the_old_weights_is_used(started, trainer, old):
    assert_serves(started, old)
    model = trainer.publish(2)
    update(started, trainer.info(2), pause=False)
    assert_serves(started, model)


def test_a_request_that_is_kept_goes_on_as_the_new_weights_would(started, trainer, old):
    model = trainer.publish(2)
    before = started.metric("vllm:generation_tokens_total")
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(started.complete, PROMPT, 300)
        eventually(lambda: started.metric("vllm:generation_tokens_total") > before, "a token")
        started.post("/pause", mode="keep", clear_cache=False)
        update(started, trainer.info(2), pause=False)
        started.post("/resume")
        tokens, logprobs, _ = running.result()
    assert tokens[0] == models.generate(old, PROMPT, 1).tokens[0]
    end = models.Completion(tokens[-1:], logprobs[-1:])
    assert end.matches(models.generate(model, PROMPT + tokens[:-1], 1))


def test_a_server_generates_during_a_fetch_and_then_needs_no_trainer(started, trainer, old):
    model = trainer.publish(2)
    call(started, "hold_next_fetch")
    with ThreadPoolExecutor(1) as thread:
        fetching = thread.submit(prefetch, started, trainer.info(2))
        eventually(lambda: all(it["is_held"] for it in call(started, "is_fetch_held")), "the fetch")
        assert_serves(started, old)
        assert not fetching.done()
        call(started, "release_fetch")
        fetching.result()
    assert_serves(started, old)
    trainer.close()
    update(started, trainer.info(2))
    assert_serves(started, model)
    assert sum(status(started)[0]["sources"].values()) > 8 * MIB


def test_an_update_takes_the_newest_version_and_not_an_older_fetch(started, trainer):
    trainer.publish(8)
    prefetch(started, trainer.info())
    model = trainer.publish(9)
    update(started, trainer.info())
    assert_serves(started, model)


def test_a_fetch_that_is_replaced_says_so(started, trainer, old):
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(prefetch, started, trainer.info(99))

        def is_replaced():
            update(started, trainer.info(1))
            return waiting.done()

        eventually(is_replaced, "the end of the fetch")
        with refused("a later request has replaced"):
            waiting.result()


@pytest.mark.parametrize("was_fetched", [False, True])
def test_a_number_that_is_used_again_gives_the_new_values(started, trainer, old, was_fetched):
    if was_fetched:
        prefetch(started, trainer.info(1))
    model = models.build(CONFIG, seed=11)
    weights.unpublish(trainer.agent, trainer.name)
    weights.publish(trainer.agent, trainer.name, model, version=1).wait(DEADLINE)
    update(started, trainer.info(1))
    assert_serves(started, model)


def test_updates_go_on_after_the_engine_was_shut_down(started, trainer, old):
    started.post("/shutdown_weight_transfer_engine")
    model = trainer.publish(2)
    update(started, trainer.info(2))
    assert_serves(started, model)


def test_weights_that_sleep_has_discarded_are_not_served_after_a_failed_update(
    started, trainer, old
):
    model = trainer.publish(2)
    started.post("/sleep", level=2)
    prefetch(started, trainer.info(2))
    started.post("/wake_up", tags="weights")
    with refused("has not been published"):
        update(started, trainer.info(3, timeout=0.1), pause=False)
    with httpx.Client(trust_env=False) as client:  # vLLM drops the connection after this error.
        assert client.post(f"{started.url}/wake_up").is_error
    assert "sleep has discarded the weights" in started.log()
    assert started.http.get("/is_paused").json()["is_paused"]
    update(started, trainer.info(2), pause=False)
    started.post("/resume")
    assert_serves(started, model)


def test_a_new_layout_is_not_fetched_while_the_weights_are_asleep(started, trainer, old):
    trainer.publish(2, dtype=torch.float16)
    started.post("/sleep", level=1)
    try:
        with refused("the weights are asleep"):
            prefetch(started, trainer.info(2))
    finally:
        started.post("/wake_up")
    assert_serves(started, old)


# Failures


@pytest.fixture
def fails(started, trainer, old, ctrl_url):
    """Its block must be refused, and leave a server that has, offers and can replace version 1."""

    @contextlib.contextmanager
    def fails(cause):
        with refused(cause):
            yield
        # Each rank must answer each call once, and this one is refused by all of them.
        with refused("without a matching start"):
            started.post("/finish_weight_update", {})
        assert_serves(started, old)
        weights.unpublish(trainer.agent, trainer.name)
        with meshrdma.start_peer_agent(ctrl_url) as neighbour:
            offered = weights.pull(neighbour, trainer.name, version=1).state
        torch.testing.assert_close(dict(offered), dict(old.state_dict()), rtol=0, atol=0)
        model = trainer.publish(20)
        update(started, trainer.info(20))
        assert_serves(started, model)

    return fails


def without(key):
    return lambda state: {name: it for name, it in state.items() if name != key}


def resized(key, *shape):
    return lambda state: state | {key: torch.ones(shape)}


MISFITS = {
    "missing": (without("model.norm.weight"), "nothing for 'model.norm.weight'"),
    "missing-part": (without(KEYS), "fills only .* of 'model.layers.1.self_attn.qkv_proj.weight'"),
    "too-small": (resized(KEYS, 100, 128), f"cannot load '{KEYS}' of shape"),
    "too-large": (resized(KEYS, 256, 128), f"'{KEYS}' of shape .* is larger"),
    "unknown": (resized("value_head.weight", 1, 128), "cannot load 'value_head.weight'"),
}


@pytest.mark.parametrize("misfit", MISFITS)
def test_a_version_that_does_not_fit(started, trainer, fails, misfit):
    change, cause = MISFITS[misfit]
    trainer.publish(2, change)
    with fails(cause):
        update(started, trainer.info(2))


@pytest.mark.parametrize("ask", [update, prefetch])
def test_an_unknown_version(started, trainer, fails, ask):
    with fails("version 2 of .* has not been published; the versions are 1"):
        ask(started, trainer.info(2, timeout=0.1))


def test_malformed_requests(started, trainer, old):
    for info, cause in [
        ({}, "missing required field `name`"),
        (trainer.info("2"), "got `str` - at `..version`"),
        (trainer.info(-1), ">= 0"),
        (trainer.info(verison=2), "unknown field `verison`"),
        ([trainer.info(1)], "got `array`"),
    ]:
        with refused(f"update_info is malformed: .*{cause}"):
            update(started, info)
    with refused("init_info is malformed"):
        prefetch(started, {"version": 1})
    with refused("start_weight_update must be called before"):
        started.post("/update_weights", {"update_info": trainer.info(1)})
    assert_serves(started, old)


def test_wrong_bytes_in_the_last_ranks_share(started, trainer, fails, tp):
    model = trainer.publish(2, copy=False)
    model.get_parameter(GATE)[-1, -1] += 1
    with fails(f"failed: on rank {tp - 1}, ChecksumMismatch.*{GATE}"):
        update(started, trainer.info(2))


@pytest.mark.parametrize("function", ["open", "fetch"])
def test_the_first_rank_alone_fails(started, trainer, fails, function):
    trainer.publish(2)
    call(started, "fail_once", 0, function)
    with fails("on rank 0, MemoryError: the test's fault"):
        update(started, trainer.info(2))


def test_the_trainer_is_killed_in_mid_fetch(started, trainer, fails, ctrl_url):
    def publish(it, name, state):
        it.agent = meshrdma.start_peer_agent(ctrl_url, transports=["tcp"])
        weights.publish(it.agent, name, state, version=2).wait()

    state = {key: it.numpy() for key, it in models.build(CONFIG, seed=2).state_dict().items()}
    with contextlib.ExitStack() as stack:
        stack.callback((process := Process()).kill)
        process.run(publish, trainer.name, state)
        call(started, "hold_next_fetch")
        fetching = stack.enter_context(ThreadPoolExecutor(1)).submit(
            prefetch, started, trainer.info(2)
        )
        eventually(lambda: any(it["is_held"] for it in call(started, "is_fetch_held")), "the fetch")
        process.kill()
        call(started, "release_fetch")
        with fails("VersionUnavailable: cannot read version 2"):
            fetching.result()
