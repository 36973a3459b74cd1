"""Readers that serve each other, and that replace the holders which they lose."""

import collections

import numpy as np
import pytest

from meshrdma import VersionUnavailable, weights
from meshrdma._testing import Hooks
from tests.faults.control_plane import ControlPlane
from tests.support.mesh import Mesh
from tests.support.waiting import DEADLINE, eventually
from tests.weights.support import assert_same, publish, state_of

SHAPE = (4, 2**20)
TOTAL = 4 * 2**23


def offer(it):
    it.state = weights.pull(it.agent, "model", offer=True).state


def is_right(state, version):
    return all(np.array_equal(state[key], it) for key, it in state_of(version, *SHAPE).items())


@pytest.mark.parametrize("in_place", [False, True])
def test_readers_that_pull_at_one_moment_cost_the_trainer_about_one_copy(mesh, trainer, in_place):
    def pull(it, version):
        pulled = weights.pull(
            it.agent, "model", into=it.model, version=version, offer=True, in_place=in_place
        )
        assert is_right(it.model, version)
        return pulled.sources.get("trainer", 0)

    readers = [mesh.target(transports=["tcp"]) for _ in range(6)]
    for reader in readers:
        reader.run(lambda it: setattr(it, "model", state_of(0, *SHAPE)))
    for version in (1, 2):
        for reader in readers:
            reader.begin(pull, version)
        publish(trainer, version, state_of(version, *SHAPE))
        assert TOTAL <= sum(reader.finish() for reader in readers) <= 2 * TOTAL


def test_later_readers_spread_over_the_offers(mesh, trainer):
    publish(trainer, 1, state_of(1, *SHAPE))
    sent = collections.Counter()
    for index in range(4):
        pulled = weights.pull(mesh.agent(f"r{index}"), "model", offer=True)
        assert is_right(pulled.state, 1)
        assert pulled.sources.keys() == ({f"r{it}" for it in range(index)} or {"trainer"})
        sent.update(pulled.sources)
    assert (sent["trainer"], sent.total()) == (TOTAL, 4 * TOTAL)


def test_replicas_that_publish_the_same_bytes_share_the_load(mesh, reader):
    for alias in "ab":
        publish(mesh.agent(alias), 1, state_of(1, *SHAPE), copy=False)
    assert weights.pull(reader, "model").sources == {"a": TOTAL / 2, "b": TOTAL / 2}


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_pull_carries_on_when_an_offer_fails_under_it(mesh, trainer, fault):
    publish(trainer, 1, state_of(1, 12, 2**20))
    (replica := mesh.target("replica", transports=["tcp"])).run(offer)
    faults = [getattr(replica, fault)]
    reader = mesh.agent(timeout=10 * DEADLINE)
    pulled = weights.pull(reader, "model", progress=lambda *_: faults and faults.pop()())
    assert_same(pulled.state, state_of(1, 12, 2**20))
    assert pulled.sources.keys() == {"replica", "trainer"}


def test_a_reader_passes_the_one_ahead_of_it_if_that_stalls(mesh, trainer, reader):
    publish(trainer, 1, state_of(1, *SHAPE))

    def stall(it):
        import threading

        has_begun = threading.Event()
        options = {
            "offer": True,
            "progress": lambda *_: has_begun.set() or threading.Event().wait(),
        }
        it.fetching = weights.fetch(it.agent, "model", **options)
        assert has_begun.wait(DEADLINE)

    mesh.target("ahead").run(stall)
    pulled = weights.pull(reader, "model", offer=True)
    assert is_right(pulled.state, 1)
    assert pulled.sources.keys() == {"ahead", "trainer"}


def test_a_snapshot_finds_a_holder_that_came_after_it_and_fails_with_the_last(mesh, reader):
    trainer, replica = mesh.target("trainer"), mesh.target("replica")
    trainer.run(lambda it: publish(it.agent, 1))
    with weights.open(reader, "model") as snapshot:
        replica.run(offer)
        trainer.kill()
        assert np.array_equal(snapshot["w1"][:9].read().wait(DEADLINE), state_of(1)["w1"][:9])
        eventually(lambda: "trainer" not in reader.list_agents())
        assert weights.pull(reader, "model").sources.keys() == {"replica"}
        replica.kill()
        with pytest.raises(VersionUnavailable, match="version 1 of 'model'"):
            snapshot["w1"].read().wait(DEADLINE)


def test_a_frozen_offer_delays_a_new_reader_only_briefly(mesh, trainer):
    publish(trainer, 1)
    (replica := mesh.target()).run(offer)
    replica.freeze()
    reader = mesh.agent(timeout=10 * DEADLINE)
    assert weights.pull(reader, "model").sources.keys() == {"trainer"}


def test_an_offer_of_some_tensors_serves_those_and_is_no_version_by_itself(mesh, trainer, reader):
    publish(trainer, 1, state_of(1, *SHAPE))
    into = {"w3": np.zeros(SHAPE[1], np.int64)}
    weights.pull(mesh.agent("stage"), "model", into=into, offer=True)
    assert weights.pull(reader, "model").sources == {"stage": TOTAL / 4, "trainer": TOTAL * 3 / 4}
    weights.unpublish(trainer, "model")
    with pytest.raises(VersionUnavailable):
        weights.latest(reader, "model", timeout=0)


def test_a_snapshot_outlasts_its_links_and_the_control_plane():
    with ControlPlane(10) as server, Mesh(server.url) as mesh:
        publish(trainer := mesh.agent(), 1)
        with weights.open(reader := mesh.agent(), "model") as snapshot:
            server.kill()
            for _ in range(5):
                Hooks(reader).replace_link(trainer.alias)
                assert np.array_equal(snapshot["w0"].read().wait(DEADLINE), state_of(1)["w0"])


@pytest.mark.parametrize("copy", [True, False])
def test_an_eviction_does_not_wait_for_a_frozen_reader(mesh, reader, copy):
    publish(trainer := mesh.agent(timeout=10 * DEADLINE), 1, keep=1, copy=copy)
    frozen = mesh.target()
    frozen.run(lambda it: setattr(it, "snapshot", weights.open(it.agent, "model")))
    frozen.freeze()
    publish(trainer, 2, keep=1)
    assert_same(weights.pull(reader, "model").state, state_of(2))
    frozen.thaw()
    assert frozen.run(lambda it: it.snapshot["w0"][5].read().wait(DEADLINE)) == state_of(1)["w0"][5]


def test_unpublish_gets_back_tensors_that_an_eviction_has_left_with_a_reader(trainer, reader):
    publish(trainer, 1, state := state_of(1), keep=1, copy=False)
    with weights.open(reader, "model"):
        publish(trainer, 2, keep=1)
        weights.unpublish(trainer, "model", 1, timeout=0)
        state["w0"].resize(1, refcheck=False)


def test_a_read_of_a_snapshot_ends_at_its_timeout(mesh, reader):
    holder = mesh.target(transports=["tcp"])
    holder.run(lambda it: publish(it.agent, 1, {"w": np.ones(2**20)}))
    with weights.open(reader, "model") as snapshot:
        holder.freeze()
        out = np.zeros(2**20)
        assert isinstance(snapshot["w"].read(out, timeout=0.05).exception(DEADLINE), TimeoutError)
        holder.thaw()
        assert snapshot["w"].read().wait(DEADLINE).all()
    assert not out.any()
