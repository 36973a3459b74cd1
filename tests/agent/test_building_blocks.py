"""The general features on which layers such as the weights are built."""

import gc
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest

import meshrdma
from meshrdma import MeshError, OutOfBounds, RegionNotFound, StaleRegion, TransferCancelled
from tests.faults.control_plane import ControlPlane
from tests.support.mesh import Mesh
from tests.support.waiting import DEADLINE, eventually


def test_announcements_come_in_the_order_of_their_changes_and_end_with_their_agents(mesh):
    one, two, reader = mesh.agent("one"), mesh.agent("two"), mesh.agent()
    for agent, value in ((one, 1), (two, [2]), (one, {"n": 3})):
        agent.announce("a/b %", value)
    found = reader.announcements("a/b %")
    assert list(found.by_peer.items()) == [("two", [2]), ("one", {"n": 3})]
    assert reader.announcements("a/b %", since=found.tag, timeout=0.05) == found
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(reader.announcements, "a/b %", since=found.tag)
        two.shutdown()
        assert waiting.result(DEADLINE).by_peer == {"one": {"n": 3}}
    one.announce("a/b %", None)
    assert reader.announcements("a/b %").by_peer == {}
    with pytest.raises(TypeError, match="must be JSON"):
        one.announce("topic", object())


def test_topics_are_listed_by_their_beginning(mesh):
    one, two = mesh.agent(), mesh.agent()
    for agent, topic in ((one, "a %/y"), (two, "a %/y"), (two, "a %/x"), (two, "b/a %/z")):
        agent.announce(topic, 1)
    assert one.topics("a %/") == ["a %/x", "a %/y"]
    two.shutdown()
    assert one.topics("a %/") == ["a %/y"]
    with pytest.raises(TypeError, match="prefix must be a str"):
        one.topics(None)


def test_announcements_come_back_with_a_control_plane_that_restarts_empty():
    with ControlPlane(10) as server, Mesh(server.url) as mesh:
        (agent := mesh.agent("a")).announce("before", 1)
        server.kill()
        agent.announce("during", 2)
        server.start(keep_store=False)
        eventually(lambda: agent.announcements("during").by_peer == {"a": 2})
        assert agent.announcements("before").by_peer == {"a": 1}


def test_an_unlisted_region_is_known_only_to_those_who_have_its_name(mesh):
    owner, reader = mesh.agent("owner"), mesh.agent()
    for listed in (True, False, False, True, False):
        owner.register_tensors({"x": np.arange(3)}, listed=listed)
        assert owner.list_mem_keys() == reader.list_mem_keys("owner") == ["x"] * listed
        assert reader.remote("owner", "x").read().wait(DEADLINE).tolist() == [0, 1, 2]
    with pytest.raises(RegionNotFound, match="registered nothing"):
        reader.remote("owner", "y")
    owner.unregister_memory_region("x")
    owner.register_tensor("x", np.ones(1))
    assert reader.list_mem_keys("owner") == ["x"]


@pytest.mark.parametrize("end", ["release", "drop", "shutdown", "timeout"])
def test_regions_stay_while_a_peer_retains_any_of_them(mesh, end):
    owner, reader = mesh.agent("owner"), mesh.agent()
    owner.register_tensors({"index": np.ones(2), "data": (data := np.ones(3))})
    retention, twin = (reader.retain("owner", "index").wait(DEADLINE) for _ in range(2))
    ending = owner.unregister_when_released(["index", "data", "absent"])
    twin.release()
    remote = reader.remote("owner", "data")
    assert remote.read().wait(DEADLINE).all()
    assert not ending.done()
    if end == "timeout":
        owner.unregister_when_released(["index", "data"], timeout=0).wait(DEADLINE)
    elif end == "shutdown":
        reader.shutdown()
    elif end == "release":
        retention.release()
    else:
        del retention
        gc.collect()
    assert end == "timeout" or ending.wait(DEADLINE) is None
    data.resize(1, refcheck=False)
    if end != "shutdown":
        with pytest.raises(StaleRegion):
            remote.read().wait(DEADLINE)
        assert isinstance(reader.retain("owner", "index").exception(DEADLINE), RegionNotFound)


def test_views_of_bytes_move_together_and_stay_within_their_regions(mesh):
    owner, reader = mesh.agent("owner"), mesh.agent()
    owner.register_tensors({"a": np.arange(8, dtype=np.uint16), "gaps": np.zeros((2, 4))[:, :1]})
    a = reader.remote("owner", "a")
    views = meshrdma.RemoteTensors.of([a.view_bytes([2, 2], [-4, 2], 8), a[7]])
    assert [it.tolist() for it in views.read().wait(DEADLINE)] == [[[4, 5], [2, 3]], 7]
    with pytest.raises(OutOfBounds, match="gaps"):
        reader.remote("owner", "gaps").view_bytes([9], [1])
    for view in (
        a.view_bytes([17], [1]),
        a.view_bytes([2], [-1]),
        a.view_bytes([257], [2**56]),
    ):
        with pytest.raises(OutOfBounds):
            view.read().wait(DEADLINE)
    with pytest.raises(ValueError, match="one peer"):
        meshrdma.RemoteTensors.of([])


@pytest.mark.parametrize("end", ["cancel", "timeout", "shutdown"])
def test_a_transfer_of_a_future_never_ends_before_that(mesh, end):
    agent, future, asked = mesh.agent(), Future(), threading.Event()
    future.set_running_or_notify_cancel()
    transfer = agent.transfer_from(
        future, on_cancel=asked.set, timeout=0 if end == "timeout" else None
    )
    with ThreadPoolExecutor(1) as pool:
        pool.submit({"cancel": transfer.cancel, "timeout": int, "shutdown": agent.shutdown}[end])
        assert asked.wait(DEADLINE)
        assert not transfer.done()
        future.set_result(1)
    assert isinstance(
        transfer.exception(DEADLINE), MeshError if end == "shutdown" else TransferCancelled
    )


def test_a_transfer_of_a_future_has_its_error_and_by_default_cannot_be_cancelled(mesh):
    transfer = mesh.agent().transfer_from(future := Future())
    assert not transfer.cancel()
    future.set_exception(KeyError("why"))
    with pytest.raises(KeyError, match="why"):
        transfer.wait(DEADLINE)


def test_a_start_is_retried_until_the_shortage_has_passed(mesh):
    shortages, started = [meshrdma.OutOfResources("no thread")] * 2, Future()

    def start():
        if shortages:
            raise shortages.pop()
        started.set_result(True)

    mesh.agent().retry_on_shortage(start)
    assert started.result(DEADLINE)
