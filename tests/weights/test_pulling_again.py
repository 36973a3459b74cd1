"""Pulls by an agent that has an offer of its own."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from meshrdma import VersionUnavailable, weights
from meshrdma._weights import pulling
from tests.support.waiting import DEADLINE
from tests.weights.support import assert_same, bytes_served, publish, state_of


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize("offer", [True, False])
@pytest.mark.parametrize("memory", ["same", "new"])
def test_two_replicas_that_retain_each_others_offers_both_finish(
    mesh, trainer, monkeypatch, memory, offer, verify
):
    publish(trainer, 1)
    replicas = [mesh.agent(timeout=10 * DEADLINE) for _ in range(2)]
    states = [weights.pull(it, "model", offer=True).state for it in replicas]
    weights.unpublish(trainer, "model")
    both_have_retained, pull = threading.Barrier(2), pulling.pull

    def pull_together(*arguments, **options):
        both_have_retained.wait(DEADLINE)
        return pull(*arguments, **options)

    monkeypatch.setattr(pulling, "pull", pull_together)
    mesh.callback((pool := ThreadPoolExecutor(2)).shutdown, wait=False)
    intos = states if memory == "same" else [None, None]
    pulls = [
        pool.submit(weights.pull, it, "model", into=into, offer=offer, verify=verify)
        for it, into in zip(replicas, intos, strict=True)
    ]
    for pulled in [it.result(DEADLINE) for it in pulls]:
        assert_same(pulled.state, state_of(1))
        assert bool(pulled.sources) == (memory == "new")
    assert [bool(bytes_served(it)) for it in replicas] == [offer, offer]


def test_only_what_the_offer_lacks_moves_and_verify_repairs_the_rest(trainer, reader):
    publish(trainer, 1)
    into = state_of(0)
    weights.pull(reader, "model", into={"w0": into["w0"]}, offer=True)
    assert weights.pull(reader, "model", into=into, offer=True).sources == {"trainer": 16_000}
    assert_same(into, state_of(1))
    into["w1"][5] = -1
    weights.pull(reader, "model", into=into, offer=True, verify=True)
    assert_same(into, state_of(1))


def test_a_number_that_is_used_again_is_pulled_again(trainer, reader):
    publish(trainer, 1)
    into = weights.pull(reader, "model", offer=True).state
    weights.unpublish(trainer, "model")
    publish(trainer, 1, state_of(7))
    assert_same(weights.pull(reader, "model", into=into, offer=True).state, state_of(7))


def test_its_own_offer_does_not_hide_a_rollback(trainer, reader):
    publish(trainer, 9)
    into = weights.pull(reader, "model", offer=True).state
    weights.unpublish(trainer, "model")
    publish(trainer, 5)
    assert weights.latest(reader, "model", timeout=0) == 5
    assert_same(weights.pull(reader, "model", into=into, timeout=0).state, state_of(5))


def test_an_offer_of_a_later_version_does_not_make_one_evicted(mesh, trainer, reader):
    publish(trainer, 9)
    weights.pull(mesh.agent(), "model", offer=True)
    weights.unpublish(trainer, "model")
    publish(trainer, 5)
    with pytest.raises(TimeoutError, match="has not been published"):
        weights.pull(reader, "model", version=6, timeout=0.05)
    with ThreadPoolExecutor(2) as pool:
        coming, skipped = (pool.submit(weights.pull, reader, "model", version=n) for n in (6, 7))
        publish(trainer, 6)
        assert coming.result(DEADLINE).version == 6
        publish(trainer, 8)
        with pytest.raises(VersionUnavailable, match="no longer kept"):
            skipped.result(DEADLINE)
