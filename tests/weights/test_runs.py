"""Restarts and rollbacks: which parts combine, and which version is the newest."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from meshrdma import VersionUnavailable, weights
from tests.support.waiting import DEADLINE
from tests.weights.support import assert_same, publish, state_of


def publish_part(agent, rank, version, value, size=2):
    publish(agent, version, {f"layer{rank}": np.full(4, value)}, rank=rank, world_size=size)


def values(reader, **options):
    state = weights.pull(reader, "model", timeout=0, **options).state
    return [int(tensor[0]) for _, tensor in sorted(state.items())]


@pytest.mark.parametrize(("first", "restarted"), list(itertools.product((0, 1), repeat=2)))
def test_a_restarted_rank_does_not_combine_with_the_run_before(mesh, reader, first, restarted):
    old = [mesh.agent(f"rank-{rank}") for rank in range(2)]
    for rank in (first, 1 - first):
        publish_part(old[rank], rank, 5, 1)
    assert values(reader) == [1, 1]
    old[restarted].shutdown()
    publish_part(mesh.agent(f"rank-{restarted}"), restarted, 5, 2)
    with pytest.raises(VersionUnavailable, match="different runs or attempts"):
        values(reader)
    # The rank of the old run is still there when the rest of the new run arrives.
    publish_part(mesh.agent(), 1 - restarted, 5, 2)
    assert values(reader) == [2, 2]


@pytest.mark.parametrize("restarted", range(3))
def test_ranks_that_outlive_another_join_its_successor_after_unpublish(mesh, reader, restarted):
    ranks = [mesh.agent() for _ in range(3)]
    for rank, agent in enumerate(ranks):
        publish_part(agent, rank, 1, 1, size=3)
    ranks[restarted].shutdown()
    ranks[restarted] = mesh.agent()
    for rank, agent in enumerate(ranks):
        weights.unpublish(agent, "model")
        publish_part(agent, rank, 1, 2, size=3)
    assert values(reader) == [2, 2, 2]


@pytest.mark.parametrize("early", [0, 1])
@pytest.mark.parametrize("which", [None, 5])
def test_a_rollback_needs_no_barrier(mesh, reader, early, which):
    ranks = [mesh.agent() for _ in range(2)]
    for rank, agent in enumerate(ranks):
        publish_part(agent, rank, 5, 1)
    for rank in (early, 1 - early):
        weights.unpublish(ranks[rank], "model", which)
        publish_part(ranks[rank], rank, 5, 2)
        if rank == early:
            with pytest.raises(VersionUnavailable, match="different runs or attempts"):
                values(reader)
    assert values(reader) == [2, 2]


def test_two_groups_that_start_together_both_form(mesh, reader):
    agents, barrier = [mesh.agent() for _ in range(6)], threading.Barrier(6)

    def start(index):
        barrier.wait(DEADLINE)
        publish_part(agents[index], index % 3, 1, 7, size=3)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(start, range(6)))
    assert weights.latest(reader, "model", timeout=DEADLINE) == 1
    assert values(reader) == [7, 7, 7]


@pytest.mark.parametrize("number", [4, 6])
@pytest.mark.parametrize("how", ["restart", "rollback"])
def test_the_newest_version_is_the_one_published_last(mesh, trainer, reader, how, number):
    publish(trainer, 6)
    worker, idle = mesh.agent(), mesh.agent()
    weights.pull(worker, "model", into=state_of(0), offer=True)
    assert weights.latest(idle, "model") == 6
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(weights.latest, worker, "model", newer_than=6, timeout=DEADLINE)
        if how == "restart":
            trainer.shutdown()
            trainer = mesh.agent()
        else:
            weights.unpublish(trainer, "model")
        publish(trainer, number, state_of(100))
        assert waiting.result(DEADLINE) == number
    assert_same(weights.pull(reader, "model").state, state_of(100))
    assert weights.latest(idle, "model", newer_than=6, timeout=0) == number
    with pytest.raises(TimeoutError):
        weights.latest(worker, "model", newer_than=number, timeout=0)


def test_a_dead_runs_version_is_not_served_for_a_number_that_is_yet_to_come(mesh, trainer, reader):
    publish(trainer, 6)
    weights.pull(mesh.agent(), "model", offer=True)
    trainer.shutdown()
    publish(trainer := mesh.agent(), 4)
    with pytest.raises(TimeoutError, match="has not been published"):
        weights.pull(reader, "model", version=6, timeout=0)
    publish(trainer, 6, state_of(66))
    assert_same(weights.pull(reader, "model", version=6).state, state_of(66))


def test_waiting_for_a_number_that_is_yet_to_come(trainer, reader):
    publish(trainer, 3)
    with pytest.raises(TimeoutError):
        weights.latest(reader, "model", newer_than=5, timeout=0)
    with ThreadPoolExecutor(2) as pool:
        coming, skipped = (pool.submit(weights.pull, reader, "model", version=n) for n in (6, 7))
        publish(trainer, 6)
        assert coming.result(DEADLINE).version == 6
        publish(trainer, 8)
        with pytest.raises(VersionUnavailable, match="no longer kept"):
            skipped.result(DEADLINE)


@pytest.mark.parametrize("together", [True, False])
def test_replicas_that_outlive_their_trainer_all_reach_its_last_version(mesh, trainer, together):
    replicas, models = [mesh.agent() for _ in range(2)], [state_of(0), state_of(0)]

    def pull(index):
        return weights.pull(replicas[index], "model", into=models[index], offer=True).version

    publish(trainer, 1)
    assert (pull(0), pull(1)) == (1, 1)
    publish(trainer, 2)
    assert pull(0) == 2
    trainer.shutdown()
    with ThreadPoolExecutor(1 + together) as pool:
        assert list(pool.map(pull, range(2))) == [2, 2]
    assert_same(models[1], state_of(2))
    assert_same(weights.pull(mesh.agent(), "model").state, state_of(2))


@pytest.mark.parametrize("what", ["state", "metadata"])
def test_ranks_must_agree_on_plain_values(mesh, reader, what):
    for rank in range(2):
        state = {f"w{rank}": np.ones(1), "step": rank * (what == "state")}
        metadata = {"step": rank * (what == "metadata")}
        publish(mesh.agent(), 1, state, rank=rank, world_size=2, metadata=metadata)
    with pytest.raises(VersionUnavailable, match=rf"different values for .*{what}.*'step'"):
        weights.pull(reader, "model")


def test_an_offer_stays_rolled_back_when_the_numbers_pass_it_again(mesh, trainer, reader):
    publish(trainer, 10)
    weights.pull(mesh.agent(), "model", offer=True)
    weights.unpublish(trainer, "model")
    for version in (5, 11, 12):
        publish(trainer, version)
    with pytest.raises(VersionUnavailable, match="no longer kept"):
        weights.pull(reader, "model", version=10)
