"""How versions appear, are kept, are retained and end."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from meshrdma import ChecksumMismatch, MeshError, VersionUnavailable, weights
from meshrdma._testing import Hooks
from tests.faults.control_plane import ControlPlane
from tests.support.mesh import Mesh
from tests.support.waiting import DEADLINE, eventually
from tests.weights.support import assert_same, bytes_served, publish, state_of

VERSION_BYTES = 3 * 8000


def versions_in_memory(agent):
    return bytes_served(agent) // VERSION_BYTES


@pytest.mark.parametrize(("keep", "copy"), [(1, True), (2, True), (1, False)])
def test_a_pull_never_mixes_versions_while_the_trainer_races_ahead(mesh, reader, keep, copy):
    def train(it):
        state, it.stop = state_of(0, 20, 20_000), threading.Event()

        def loop():
            for version in range(100_000):
                publish(it.agent, version, state, keep=keep, copy=copy)
                if it.stop.wait(0.002):
                    return
                if not copy:
                    weights.unpublish(it.agent, "model")
                for tensor in state.values():
                    tensor += 1 << 40

        threading.Thread(target=loop, daemon=True).start()

    mesh.target("trainer").run(train)
    into, seen = state_of(0, 20, 20_000), set()
    while len(seen) < 25:
        pulled = weights.pull(reader, "model", into=into)
        assert_same(into, state_of(pulled.version, 20, 20_000))
        seen.add(pulled.version)


def test_latest_waits_for_a_newer_version_of_every_rank(mesh, reader):
    ranks = [mesh.agent() for _ in range(2)]
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(weights.latest, reader, "model", timeout=DEADLINE)
        publish(ranks[0], 4, {"first": np.ones(1)}, rank=0, world_size=2)
        with pytest.raises(TimeoutError, match="has 1 of its 2 ranks"):
            weights.latest(reader, "model", timeout=0.05)
        publish(ranks[1], 4, {"second": np.ones(1)}, rank=1, world_size=2)
        assert waiting.result(DEADLINE) == 4
    assert list(weights.pull(reader, "model").state) == ["first", "second"]
    with pytest.raises(VersionUnavailable, match=r"after 4 .* the versions are 4"):
        weights.latest(reader, "model", newer_than=4, timeout=0)


def test_only_keep_versions_stay_besides_those_that_are_retained(trainer, reader):
    publish(trainer, 1)
    with weights.open(reader, "model") as snapshot, weights.open(reader, "model") as twin:
        for version in range(2, 8):
            publish(trainer, version)
        twin.close()
        # A retention outlasts its link.
        reader.connect_to("trainer", transport="tcp").wait(DEADLINE)
        assert versions_in_memory(trainer) == 3
        assert np.array_equal(snapshot["w2"].read().wait(DEADLINE), state_of(1)["w2"])
        with pytest.raises(VersionUnavailable, match="no longer kept; the versions are 6, 7"):
            weights.pull(reader, "model", version=5)
    eventually(lambda: versions_in_memory(trainer) == 2)
    assert_same(weights.pull(reader, "model", version=6).state, state_of(6))
    with pytest.raises(ValueError, match="closed"):
        snapshot["w0"].read()
    weights.unpublish(trainer, "model")
    eventually(lambda: not bytes_served(trainer))


def test_a_dead_reader_and_a_dropped_snapshot_stop_retaining_their_versions(mesh, trainer, reader):
    publish(trainer, 1, keep=1)
    doomed = mesh.target()
    doomed.run(lambda it: setattr(it, "snapshot", weights.open(it.agent, "model")))
    publish(trainer, 2, keep=1)
    snapshot = weights.open(reader, "model")
    publish(trainer, 3, keep=1)
    assert versions_in_memory(trainer) == 3
    doomed.kill()
    eventually(lambda: versions_in_memory(trainer) == 2)
    del snapshot
    gc.collect()
    eventually(lambda: versions_in_memory(trainer) == 1)


def test_a_read_retains_its_version_after_the_snapshot_is_closed(mesh, reader):
    trainer = mesh.target(transports=["tcp"])
    trainer.run(lambda it: publish(it.agent, 1))
    with weights.open(reader, "model") as snapshot:
        trainer.run(lambda it: weights.unpublish(it.agent, "model"))
        trainer.freeze()
        transfer = snapshot["w0"].read()
    assert Hooks(reader).peers()[trainer.alias].retained
    trainer.thaw()
    assert np.array_equal(transfer.wait(DEADLINE), state_of(1)["w0"])
    eventually(lambda: not trainer.run(lambda it: bytes_served(it.agent)))


def test_tensors_served_in_place_are_the_callers_again_after_unpublish(trainer, reader):
    publish(trainer, 1, copy=False)
    with weights.open(reader, "model") as snapshot:
        weights.unpublish(trainer, "model", timeout=0.05)
        assert not bytes_served(trainer)
        with pytest.raises(VersionUnavailable, match="withdrawn"):
            snapshot["w0"].read().wait(DEADLINE)


def test_a_version_in_place_ends_when_its_tensors_are_published_again(trainer, reader):
    publish(trainer, 1, state := state_of(1), copy=False)
    state["w0"] += 1
    publish(trainer, 2, state, copy=False)
    with pytest.raises(VersionUnavailable):
        weights.pull(reader, "model", version=1)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_pull_names_a_tensor_that_changed_under_its_publisher(trainer, reader, in_place):
    publish(trainer, 1, state := state_of(1), copy=False)
    state["w1"][999] ^= 1
    with pytest.raises(ChecksumMismatch, match=r"for 'w1';"):
        weights.pull(reader, "model", into=state_of(0), in_place=in_place)
    with pytest.raises(ChecksumMismatch):
        weights.open(reader, "model")["w1"][:3].read().wait(DEADLINE)


def test_versions_rise_unless_they_are_unpublished(trainer, reader):
    transfers = [
        weights.publish(trainer, "model", state_of(n), version=n, keep=9) for n in range(5)
    ]
    with pytest.raises(ValueError, match="above that"):
        publish(trainer, 4)
    weights.unpublish(trainer, "model", 4)
    assert all(transfer.done() for transfer in transfers)
    assert weights.latest(reader, "model") == 3
    publish(trainer, 4, state_of(44))
    assert_same(weights.pull(reader, "model").state, state_of(44))


def test_an_agent_pulls_what_it_publishes_itself(trainer):
    publish(trainer, 1)
    with weights.open(trainer, "model") as snapshot:
        weights.unpublish(trainer, "model")
        assert snapshot["w0"][5].read().wait(DEADLINE) == state_of(1)["w0"][5]
    eventually(lambda: not bytes_served(trainer))
    publish(trainer, 2)
    assert_same(weights.pull(trainer, "model", verify=True).state, state_of(2))


def test_versions_come_back_with_a_control_plane_that_restarts_empty():
    with ControlPlane(10) as server, Mesh(server.url) as mesh, ThreadPoolExecutor(1) as pool:
        trainer, reader = mesh.agent(), mesh.agent()
        publish(trainer, 1)
        server.kill()
        waiting = pool.submit(weights.pull, reader, "model")
        server.start(keep_store=False)
        assert_same(waiting.result(DEADLINE).state, state_of(1))
        waiting = pool.submit(weights.latest, reader, "model", newer_than=1)
        reader.shutdown()
        assert isinstance(waiting.exception(DEADLINE), MeshError)
