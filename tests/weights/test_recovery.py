"""Holders that are lost and come back, and readers that freeze."""

import numpy as np
import pytest

from meshrdma import PeerUnavailable, weights
from meshrdma._testing import Hooks
from meshrdma._weights.source_set import SourceSet
from tests.faults.control_plane import ControlPlane
from tests.support.mesh import Mesh
from tests.support.waiting import DEADLINE, eventually
from tests.weights.support import assert_same, publish, state_of


def lose_holders(snapshot):
    for source in snapshot._source_set.sources:
        snapshot._source_set.drop(source, PeerUnavailable("its link broke"))


def is_readable(snapshot):
    return np.array_equal(snapshot["w0"].read().wait(DEADLINE), state_of(1)["w0"])


def test_a_snapshot_outlasts_any_number_of_broken_links(trainer, reader):
    publish(trainer, 1)
    with weights.open(reader, "model") as snapshot:
        for _ in range(10):
            lose_holders(snapshot)
            assert is_readable(snapshot)


def test_a_read_uses_a_source_that_another_read_has_just_added(trainer, reader, monkeypatch):
    publish(trainer, 1)
    add_sources = SourceSet.add_sources

    def come_second(*arguments):
        add_sources(*arguments)
        return add_sources(*arguments)

    monkeypatch.setattr(SourceSet, "add_sources", come_second)
    with weights.open(reader, "model") as snapshot:
        lose_holders(snapshot)
        assert is_readable(snapshot)


def test_the_event_loop_can_drop_a_source_while_others_are_being_added(trainer, reader):
    publish(trainer, 1)
    with weights.open(reader, "model") as snapshot, snapshot._source_set._lock:
        Hooks(reader).post_to_event_loop(lambda: lose_holders(snapshot))
        eventually(lambda: not snapshot._source_set.sources)


def test_a_known_holder_is_reconnected_while_the_control_plane_is_down():
    with ControlPlane(10) as server, Mesh(server.url) as mesh:
        publish(mesh.agent(), 1)
        with weights.open(mesh.agent(), "model") as snapshot:
            server.kill()
            lose_holders(snapshot)
            assert is_readable(snapshot)


def addresses(agent, *, is_ending=False):
    return {it.address for it in Hooks(agent).regions() if it.is_ending == is_ending}


def largest_region(agent):
    return max((it.nbytes, it.address) for it in Hooks(agent).regions())


def freeze_a_past_reader(mesh, trainer):
    frozen = mesh.target()
    frozen.run(lambda it: weights.pull(it.agent, "model").version)
    eventually(lambda: not Hooks(trainer).is_retaining_for(frozen.alias))
    frozen.freeze()
    return frozen


@pytest.mark.parametrize("copy", [True, False])
def test_an_eviction_does_not_wait_for_a_frozen_reader(mesh, trainer, reader, copy):
    publish(trainer, 1, keep=1, copy=copy)
    old = addresses(trainer)
    frozen = freeze_a_past_reader(mesh, trainer)
    publish(trainer, 2, keep=1)
    assert addresses(trainer, is_ending=True) == old
    assert old.isdisjoint(addresses(trainer))
    assert_same(weights.pull(reader, "model").state, state_of(2))
    frozen.thaw()
    eventually(lambda: not addresses(trainer, is_ending=True))


def test_unpublish_waits_for_tensors_that_an_eviction_has_yet_to_get_back(mesh):
    trainer = mesh.agent(timeout=2)
    publish(trainer, 1, keep=1, copy=False)
    freeze_a_past_reader(mesh, trainer)
    publish(trainer, 2, keep=1)
    weights.unpublish(trainer, "model", 1)
    assert not addresses(trainer, is_ending=True)


def test_an_evicted_versions_memory_is_reused(trainer, reader, monkeypatch):
    monkeypatch.setattr("meshrdma._weights.version_store._REUSE_SECONDS", DEADLINE)
    publish(trainer, 1, keep=1)
    slab = largest_region(trainer)
    weights.pull(reader, "model")
    eventually(lambda: not Hooks(trainer).is_retaining_for(reader.alias))
    publish(trainer, 2, keep=1)
    assert largest_region(trainer) == slab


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
