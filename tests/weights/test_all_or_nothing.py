"""A pull fetches into the agent's own copy, and changes its destination only afterwards."""

import asyncio
import os
import re
import signal
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from meshrdma import MeshError, TransferCancelled, VersionUnavailable, weights
from meshrdma._testing import Hooks
from meshrdma.weights import _channel, _publisher, _slabs
from tests.support.waiting import DEADLINE, eventually
from tests.weights.support import assert_same, publish, state_of

LARGE = (6, 2**20)  # It takes six batches.


@pytest.fixture
def remote_trainer(mesh):
    target = mesh.target("trainer", transports=["tcp"])
    target.run(lambda it: publish(it.agent, 2, state_of(2, *LARGE)))
    return target


def test_a_trainer_that_dies_in_mid_pull_leaves_the_model_as_it_was(remote_trainer, reader):
    model = state_of(1, *LARGE)
    with pytest.raises(VersionUnavailable):
        weights.pull(reader, "model", into=model, progress=lambda *_: remote_trainer.kill())
    assert_same(model, state_of(1, *LARGE))


def test_a_fetch_runs_beside_the_model_and_apply_needs_nobody(remote_trainer, reader):
    model = state_of(1, *LARGE)

    async def fetch():
        return await weights.fetch(reader, "model", like=model)

    fetched = asyncio.run(fetch())
    assert_same(model, state_of(1, *LARGE))
    remote_trainer.kill()
    assert fetched.apply(model).version == 2
    assert_same(model, state_of(2, *LARGE))
    fetched.close()
    with pytest.raises(ValueError, match="closed"):
        fetched.apply(model)


@pytest.mark.parametrize("waits_for", ["a version", "a frozen trainer"])
def test_a_fetch_can_be_cancelled(remote_trainer, mesh, waits_for):
    reader, has_begun = mesh.agent(timeout=10 * DEADLINE), threading.Event()

    def freeze(*_):
        remote_trainer.freeze()
        has_begun.set()

    fetching = weights.fetch(
        reader, "model", version=2 + (waits_for == "a version"), progress=freeze
    )
    assert waits_for == "a version" or has_begun.wait(DEADLINE)
    assert fetching.cancel()
    assert isinstance(fetching.exception(DEADLINE), TransferCancelled)
    remote_trainer.thaw()
    assert_same(weights.pull(reader, "model").state, state_of(2, *LARGE))


def test_a_shutdown_ends_a_fetch(reader):
    fetching = weights.fetch(reader, "absent", timeout=10 * DEADLINE)
    reader.shutdown()
    assert isinstance(fetching.exception(DEADLINE), MeshError)


def test_the_state_may_change_as_soon_as_publish_returns(trainer, reader):
    state = state_of(1, *LARGE)
    publishing = weights.publish(trainer, "model", state, version=1)
    for tensor in reversed(state.values()):
        tensor[:] = 0
    publishing.wait(DEADLINE)
    assert_same(weights.pull(reader, "model").state, state_of(1, *LARGE))


@pytest.mark.parametrize("in_place", [False, True])
def test_a_replica_that_sleeps_harms_nobody_and_wakes_up_right(mesh, trainer, reader, in_place):
    publish(trainer, 1)
    replica, model = mesh.agent("replica"), state_of(0)
    weights.pull(replica, "model", into=model, offer=True, in_place=in_place)
    model["w1"][:] = 0
    pulled = weights.pull(reader, "model")
    assert_same(pulled.state, state_of(1))
    assert ("trainer" in pulled.sources) == in_place
    weights.pull(replica, "model", into=model, offer=True, in_place=in_place)
    assert_same(model, state_of(1))


@pytest.mark.parametrize("in_place", [False, True])
def test_a_frozen_reader_does_not_hold_up_a_replica(mesh, trainer, in_place):
    publish(trainer, 1, state_of(1, *LARGE))
    replica, model = mesh.agent("replica", timeout=10 * DEADLINE), state_of(0, *LARGE)
    weights.pull(replica, "model", into=model, offer=True, in_place=in_place)

    def pull_and_freeze(it):
        return weights.pull(it.agent, "model", progress=stop_once).state["w5"][7]

    def stop_once(done, total):
        if done <= 2**23:
            os.kill(os.getpid(), signal.SIGSTOP)

    (frozen := mesh.target()).begin(pull_and_freeze)
    eventually(lambda: psutil.Process(frozen.pid).status() == psutil.STATUS_STOPPED)
    publish(trainer, 2, state_of(2, *LARGE))
    weights.pull(replica, "model", into=model, offer=True, in_place=in_place)
    assert_same(model, state_of(2, *LARGE))
    frozen.thaw()
    assert frozen.finish() == state_of(1, *LARGE)["w5"][7]


@pytest.mark.parametrize("how", ["its copy", "its model", "in place", "its offer"])
def test_only_what_has_changed_moves(trainer, reader, how):
    state, model = state_of(1, 50, 2**15), state_of(0, 50, 2**15)
    options = {"in_place": how == "in place", "offer": how == "its offer"}
    publish(trainer, 1, state)
    weights.pull(reader, "model", into=model, **options)
    if how == "its model":
        weights.unpublish(reader, "model")
    elif how == "its copy":
        model = state_of(0, 50, 2**15)
    state["w17"] += 1
    publish(trainer, 2, state)
    assert weights.pull(reader, "model", into=model, **options).sources == {"trainer": 2**18}
    assert_same(model, state)


def test_what_has_not_changed_is_found_in_another_layout(trainer, reader):
    publish(trainer, 1, state := state_of(1))
    weights.fetch(reader, "model").wait(DEADLINE)
    publish(trainer, 2, state := {"adapter": np.ones(5), **state})
    fetched = weights.fetch(reader, "model").wait(DEADLINE)
    assert fetched.sources == {"trainer": 40}
    assert_same(fetched.apply().state, state)


def largest_region(agent):
    return max((it.nbytes, it.address) for it in Hooks(agent).regions())


def test_both_sides_reuse_their_memory(trainer, reader, monkeypatch):
    made = []
    monkeypatch.setattr(_publisher, "REUSE_SECONDS", DEADLINE)
    monkeypatch.setattr(_slabs, "check_room", lambda nbytes, remedy: made.append(nbytes))
    for version in range(5):
        publish(trainer, version, keep=1)
        weights.pull(reader, "model", into=state_of(9), offer=True)
    assert made == [24_000, 24_000]


def test_a_copy_that_is_still_open_is_not_reused(trainer, reader):
    publish(trainer, 1)
    first = weights.fetch(reader, "model").wait(DEADLINE)
    publish(trainer, 2)
    second = weights.fetch(reader, "model").wait(DEADLINE)
    assert_same(first.apply().state, state_of(1))
    assert_same(second.apply().state, state_of(2))


def test_an_unused_copy_is_given_back(mesh, remote_trainer):
    def pull(it):
        _channel.IDLE_SECONDS = 0.2
        it.model = state_of(1, *LARGE)
        before = psutil.Process().memory_info().rss
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        weights.pull(it.agent, "model", into=it.model)
        peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
        assert int(peak[1]) * 1024 > before + 2**25  # The copy may have gone already.
        eventually(lambda: psutil.Process().memory_info().rss < before + 2**24)

    mesh.target().run(pull)


def test_a_copy_that_will_not_fit_is_refused_with_the_remedy(remote_trainer, reader, monkeypatch):
    assert 0 < _slabs.available_bytes() <= psutil.virtual_memory().total
    monkeypatch.setattr(_slabs, "available_bytes", lambda: 100 * 2**20)
    model = state_of(1, *LARGE)
    with pytest.raises(MemoryError, match=r"needs 48 MiB .* only 36 MiB .* in_place=True"):
        weights.pull(reader, "model", into=model)
    with pytest.raises(MemoryError, match="copy=False"):
        publish(reader, 3, model)
    weights.pull(reader, "model", into=model, in_place=True)
    assert_same(model, state_of(2, *LARGE))


def test_a_control_groups_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(_slabs, "_CGROUPS", tmp_path)
    (tmp_path / "memory").mkdir()
    for limit, usage, stat in [
        ("memory.max", "memory.current", "memory.stat"),
        ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
    ]:
        (tmp_path / limit).write_text("1000\n")
        (tmp_path / usage).write_text("700\n")
        (tmp_path / stat).write_text("inactive_file 50\ntotal_inactive_file 50\n")
    assert _slabs.available_bytes() == 350


def test_a_hook_that_writes_to_the_copy_spoils_no_later_pull(mesh, trainer, reader):
    publish(trainer, 1, source := torch.nn.Linear(4, 4))
    hooked, plain = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    hooked.register_load_state_dict_pre_hook(lambda _, state, *rest: state["weight"].mul_(2))
    for _ in range(2):
        weights.pull(reader, "model", into=hooked, offer=True)
        assert hooked.weight.equal(2 * source.weight)
    weights.pull(mesh.agent(), "model", into=plain)
    assert plain.weight.equal(source.weight)


@pytest.mark.parametrize("is_inference", [False, True])
def test_a_copy_that_a_hook_has_changed_is_not_applied_again(trainer, reader, is_inference):
    def double(_, state, *rest):
        state["weight"].data.mul_(2)

    publish(trainer, 1, source := torch.nn.Linear(4, 4))
    watched, hooked = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    watched.register_load_state_dict_pre_hook(lambda *_: None)
    hooked.register_load_state_dict_pre_hook(double)
    fetched = weights.fetch(reader, "model").wait(DEADLINE)
    with torch.inference_mode(is_inference):
        fetched.apply(watched)
        fetched.apply(hooked)
        with pytest.raises(ValueError, match="a load hook has changed it"):
            fetched.apply(watched)
    assert watched.weight.equal(source.weight)


def test_a_snapshot_whose_offer_has_ended_leaves_nothing_registered(trainer, reader):
    publish(trainer, 1)
    with weights.open(reader, "model", offer=True) as snapshot:
        weights.unpublish(reader, "model")
        assert np.array_equal(snapshot["w1"].read().wait(DEADLINE), state_of(1)["w1"])
    eventually(lambda: not Hooks(reader).regions())


def test_a_snapshots_offer_does_not_keep_a_pulls_copy(trainer, reader, monkeypatch):
    monkeypatch.setattr(_channel, "IDLE_SECONDS", 0.5)
    publish(trainer, 1)
    weights.pull(reader, "model", into=state_of(0))
    with weights.open(reader, "model", offer=True):
        eventually(lambda: _channel.channel_of(reader, "model").cache is None)


def test_large_tensors_at_odd_addresses_are_copied_exactly(trainer, reader):
    sizes = {"a": 2**24 + 1, "b": 2**24 + 63, "c": 2**16 + 7}
    random = np.random.default_rng(0)
    state = {key: random.integers(1, 256, size + 5, np.uint8)[5:] for key, size in sizes.items()}
    padded = {key: np.zeros(size + 6, np.uint8) for key, size in sizes.items()}
    publish(trainer, 1, state)
    weights.pull(reader, "model", into={key: it[3:-3] for key, it in padded.items()})
    assert_same(padded, {key: np.pad(it, 3) for key, it in state.items()})
