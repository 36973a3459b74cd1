"""After `shutdown` every call raises, every wait ends, and the tensors are released."""

import queue
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from meshrdma import MeshError
from meshrdma._testing import Hooks
from tests.support.waiting import DEADLINE


def test_every_call_after_shutdown_says_so(mesh):
    agent, other, tensor = mesh.agent(), mesh.agent("other"), np.zeros(8, np.uint8)
    other.register_tensor("data", np.ones(8, np.uint8))
    local, remote = agent.register_tensor("data", tensor), agent.get_handle("data", "other")
    connection, columns = agent.connect_to("other"), np.zeros(1, np.int64)
    agent.shutdown()
    agent.shutdown()
    for call in [
        agent.list_agents,
        agent.list_mem_keys,
        agent.get_resource,
        agent.get_connections,
        connection.wait,
        lambda: agent.on_peer(print),
        lambda: agent.connect_to("other"),
        lambda: agent.query_connection("other"),
        lambda: agent.disconnect("other"),
        lambda: agent.register_tensor("new", tensor),
        lambda: agent.register_memory_region("new", tensor.ctypes.data, 0, 8),
        lambda: agent.empty("new", 8, np.uint8),
        lambda: agent.unregister_memory_region("data"),
        lambda: agent.get_handle("data"),
        lambda: agent.get_handle("data", "other"),
        lambda: agent.read("other", [(local, remote, 0, 0, 8)]),
        lambda: agent.write("other", [("data", 0, 0, 8)]),
        lambda: agent.read_many(
            local, remote, local_offsets=columns, remote_offsets=columns, lengths=8
        ),
    ]:
        with pytest.raises(MeshError, match="shut down"):
            call()
    assert connection.state == "disconnected"
    assert not tensor.any()


def test_leaving_the_with_block_releases_the_tensors(mesh):
    with mesh.agent() as agent:
        tensor = np.zeros(8)
        agent.register_tensor("data", tensor)
        alive = weakref.ref(tensor)
        del tensor
        assert alive() is not None
    assert alive() is None


def test_shutdown_wakes_threads_that_wait_for_a_peer(mesh):
    agent = mesh.agent(timeout=3 * DEADLINE)
    with ThreadPoolExecutor(3) as pool:
        waits = [
            pool.submit(agent.connect_to("nobody").wait, 3 * DEADLINE),
            pool.submit(agent.get_handle, "data", "nobody"),
            pool.submit(agent.list_agents, at_least=2, timeout=3 * DEADLINE),
        ]
        with pytest.raises(TimeoutError):
            waits[-1].result(0.1)
        agent.shutdown()
        for wait in waits:
            with pytest.raises(MeshError, match="shut down"):
                wait.result(DEADLINE)


def test_a_callback_may_shut_its_own_agent_down(mesh):
    agent, outcomes = mesh.agent(), queue.SimpleQueue()
    other = mesh.agent("other")
    agent.on_peer(lambda *_: outcomes.put(agent.shutdown()))
    outcomes.get(timeout=DEADLINE)
    assert other.list_agents() == ["other"]


def test_ending_fails_a_transfer_that_waits_for_a_new_link_and_logs_no_error(mesh, caplog):
    agent, target = mesh.agent(), mesh.target("target")
    target.register("data", 8)
    remote = agent.remote("target", "data")
    target.freeze()
    Hooks(agent).replace_link("target")
    reading = remote.read()
    with pytest.raises(TimeoutError):
        reading.exception(0.3)
    with pytest.raises(KeyboardInterrupt), agent:
        raise KeyboardInterrupt
    assert isinstance(reading.exception(DEADLINE), MeshError)
    assert [it.message for it in caplog.records if it.levelname == "ERROR"] == []
