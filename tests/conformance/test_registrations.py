"""A handle names one registration, and access ends with it."""

import itertools
import time

import numpy as np
import pytest

from meshrdma import RegionNotFound, StaleRegion
from tests.conformance.pair import KIB, MIB, assert_same
from tests.support.mesh import random_bytes
from tests.support.waiting import DEADLINE, IN_LAB


def test_a_handle_is_stale_once_the_peer_unregisters(pair, op):
    regions = pair.regions(100)
    name = regions.name
    pair.target.run(lambda it: it.agent.unregister_memory_region(name))
    with pytest.raises(StaleRegion, match=f"{pair.peer}.*{name}"):
        regions.move(op, [(0, 0, 100)])
    with pytest.raises(RegionNotFound, match=name):
        getattr(pair.agent, op)(pair.peer, [(name, 0, 0, 100)]).wait(DEADLINE)
    pair.check_usable()
    regions.verify()


def test_after_re_registration_the_handle_is_stale_and_the_name_resolves_afresh(pair, op):
    regions = pair.regions(200, 100)
    for size in (100, 200, 150):
        regions.register_remote(size)
        with pytest.raises(StaleRegion, match="get_handle"):
            regions.move(op, [(0, 0, 100)])
        regions.verify()
        getattr(pair.agent, op)(pair.peer, [(regions.name, 0, 0, size)]).wait(DEADLINE)
        regions.expect(op, [(0, 0, size)])
        regions.verify()
        regions.remote = pair.agent.get_handle(regions.name, pair.peer)
        assert regions.remote.nbytes == size


def test_a_stale_handle_stops_the_whole_batch(pair, op):
    fresh, stale = pair.regions(100), pair.regions(100)
    stale.register_remote(100)
    batch = fresh.assignments([(0, 0, 100)]) + stale.assignments([(0, 0, 100)])
    with pytest.raises(StaleRegion, match=stale.name):
        getattr(pair.agent, op)(pair.peer, batch).wait(DEADLINE)
    pair.check_usable()
    fresh.verify()
    stale.verify()


def test_a_local_handle_is_stale_even_if_the_same_bytes_are_registered_again(pair, op):
    regions = pair.regions(100)
    current = pair.agent.register_tensor(regions.name, regions.bytes_here)
    with pytest.raises(StaleRegion, match=f"local region '{regions.name}'"):
        regions.move(op, [(0, 0, 100)])
    regions.verify()
    regions.local = current
    regions.move(op, [(0, 0, 100)])
    regions.verify()


@pytest.mark.parametrize("order", list(itertools.permutations("abc")), ids="".join)
def test_overlapping_regions_are_released_in_any_order(pair, order):
    spans = {"a": slice(0, 20_000), "b": slice(5000, 15_000), "c": slice(10_001, 30_000)}
    here, model = random_bytes(30_000, 1), random_bytes(30_000, 2)
    pair.agent.register_tensors({name: here[span] for name, span in spans.items()})

    def register(it):
        there = it.tensors["all"] = random_bytes(30_000, 2)
        it.agent.register_tensors({name: there[span] for name, span in spans.items()})

    pair.target.run(register)
    for step, released in enumerate(order):
        for name in order[step:]:
            span = spans[name]
            batch = [(name, 0, 0, span.stop - span.start)]
            here += 1
            model[span] = here[span]
            pair.agent.write(pair.peer, batch).wait(DEADLINE)
            here[span] = np.invert(here[span])
            pair.agent.read(pair.peer, batch).wait(DEADLINE)
            assert_same(here[span], model[span])
        pair.agent.unregister_memory_region(released)
        pair.target.run(lambda it, name: it.agent.unregister_memory_region(name), released)
    assert_same(pair.target.contents("all"), model)


@pytest.mark.parametrize("size", [4 * KIB, MIB])
def test_once_unregister_returns_a_hammering_peer_touches_no_byte(pair, op, size):
    regions = pair.regions(size)
    name = regions.name
    with regions.hammering(op) as outcome:
        regions.refill_there(after=lambda it: it.agent.unregister_memory_region(name))
        assert isinstance(outcome.exception(DEADLINE), StaleRegion)
    pair.check_usable()
    regions.verify()


def test_unregistering_the_local_region_ends_its_transfers(pair, op):
    regions = pair.regions(MIB)
    transfer = regions.submit_endless(op)
    regions.await_whole_copy(op)
    pair.agent.unregister_memory_region(regions.name)
    regions.refill_here()
    assert isinstance(transfer.exception(DEADLINE), StaleRegion)
    pair.check_usable()
    regions.verify()


def test_a_name_that_keeps_being_registered_anew_only_shows_registered_bytes(pair):
    size, retired, rounds = 100 * KIB, 255, 8 if IN_LAB else 40
    here, shared = np.zeros(size, np.uint8), pair.mesh.mode == "local-mapped"
    pair.agent.register_tensor("moving", here)

    def publish(it, value):
        if shared:
            fresh = it.agent.empty("moving", size, np.uint8)
        else:
            it.agent.register_tensor("moving", fresh := np.zeros(size, np.uint8))
        it.tensors.get("moving", np.zeros(0))[:] = retired
        fresh[:] = value
        it.tensors["moving"] = fresh

    def read():
        try:
            pair.agent.read(pair.peer, [("moving", 0, 0, size)]).wait(DEADLINE)
        except StaleRegion:  # The name was resolved just before it was registered again.
            return False
        finally:
            assert here.max() != retired
        return True

    pair.target.run(publish, 0)
    for value in range(1, rounds):
        deadline = time.monotonic() + DEADLINE
        pair.target.begin(publish, value)
        try:
            while not (read() and here.min() == value):
                assert time.monotonic() < deadline, "the name never resolved afresh"
        finally:
            pair.target.finish()
