"""Readers that spread over a version's holders, including agents that offer it."""

import collections

import numpy as np
import pytest

from meshrdma import VersionUnavailable, weights
from meshrdma._weights import source_set
from meshrdma._weights.fetch import Fetch
from tests.support.waiting import DEADLINE, eventually
from tests.weights.support import assert_same, publish, state_of

SHAPE = (4, 500_000)
TOTAL = 4 * 500_000 * 8


def offer(it):
    it.state = weights.pull(it.agent, "model", offer=True).state


def test_later_readers_spread_over_all_holders(mesh, trainer, monkeypatch):
    monkeypatch.setattr(source_set, "_STRAGGLER_SECONDS", DEADLINE)
    publish(trainer, 1, state_of(1, *SHAPE))
    sent = collections.Counter()
    for index in range(6):
        pulled = weights.pull(mesh.agent(f"r{index}"), "model", offer=True, verify=True)
        assert_same(pulled.state, state_of(1, *SHAPE))
        assert pulled.sources.keys() == {"trainer", *(f"r{earlier}" for earlier in range(index))}
        sent.update(pulled.sources)
    assert sent.total() == 6 * TOTAL
    assert sent["trainer"] < 2.5 * TOTAL


@pytest.mark.parametrize("victim", ["trainer", "replica"])
def test_a_pull_carries_on_when_a_holder_dies_under_it(mesh, victim, monkeypatch):
    holders = {alias: mesh.target(alias, transports=["tcp"]) for alias in ("trainer", "replica")}
    holders["trainer"].run(lambda it: publish(it.agent, 1, state_of(1, *SHAPE)))
    holders["replica"].run(offer)
    begin = Fetch.begin

    def begin_and_kill(fetch, moves):
        monkeypatch.undo()
        holders[victim].freeze()
        begin(fetch, moves)
        assert victim in {batch.source.holder.alias for batch in fetch.batches}
        holders[victim].kill()

    monkeypatch.setattr(Fetch, "begin", begin_and_kill)
    pulled = weights.pull(mesh.agent(), "model", verify=True)
    assert_same(pulled.state, state_of(1, *SHAPE))
    assert pulled.sources == dict.fromkeys(holders.keys() - {victim}, TOTAL)


def test_a_snapshot_finds_a_holder_that_came_after_it_and_fails_with_the_last(mesh, reader):
    trainer, replica = mesh.target("trainer"), mesh.target("replica")
    trainer.run(lambda it: publish(it.agent, 1))
    with weights.open(reader, "model") as snapshot:
        replica.run(offer)
        trainer.kill()
        assert np.array_equal(snapshot["w1"].read().wait(DEADLINE), state_of(1)["w1"])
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


def test_an_offer_ends_before_its_tensors_are_overwritten(mesh, trainer, reader):
    replica, into = mesh.agent("replica"), state_of(0, *SHAPE)
    publish(trainer, 1, state_of(1, *SHAPE))
    weights.pull(replica, "model", into=into, offer=True)
    with weights.open(reader, "model") as snapshot:
        publish(trainer, 2, state_of(2, *SHAPE))
        weights.pull(replica, "model", into=into, offer=True)
        assert_same(
            {key: it.read().wait(DEADLINE) for key, it in snapshot.items()}, state_of(1, *SHAPE)
        )
    assert "replica" in weights.pull(reader, "model").sources


def test_an_offer_of_another_run_under_the_same_number_is_not_used(mesh, reader):
    with mesh.agent("trainer") as trainer:
        publish(trainer, 5, state_of(1, *SHAPE))
        weights.pull(mesh.agent("replica"), "model", offer=True)
    publish(mesh.agent("trainer"), 5, state_of(2, *SHAPE))
    assert_same(weights.pull(reader, "model").state, state_of(2, *SHAPE))


def test_an_offer_of_some_tensors_serves_those_and_is_no_version_by_itself(mesh, trainer, reader):
    publish(trainer, 1, state_of(1, *SHAPE))
    weights.pull(
        mesh.agent("stage"), "model", into={"w3": np.zeros(SHAPE[1], np.int64)}, offer=True
    )
    pulled = weights.pull(reader, "model", verify=True)
    assert 0 < pulled.sources["stage"] <= TOTAL / 4
    weights.unpublish(trainer, "model")
    with pytest.raises(VersionUnavailable):
        weights.latest(reader, "model", timeout=0)
