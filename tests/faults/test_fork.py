"""A process may fork while its agent runs. The forking agent is in a process of its own."""

import contextlib
import gc
import os
import signal
import time
import traceback

import numpy as np
import pytest

import meshrdma
from tests.faults.pair import (
    PROMPTLY,
    SIZE,
    Pair,
    all_unavailable,
    connect,
    errors_of,
    local_and_tcp,
    within,
)
from tests.support.waiting import DEADLINE


def in_child(function, *args):
    """Call `function` in a forked child, and return the child's exit code."""
    if not (pid := os.fork()):
        try:
            signal.alarm(DEADLINE // 2)
            function(*args)
        except BaseException:  # noqa: BLE001 - the child must never return
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def linked_both_ways(mesh):
    pair, parent, expected = connect(mesh, shared=True)
    pair.agent.register_tensor("data", expected)
    parent.run(lambda it: setattr(it, "pair", Pair(it.agent, "initiator")))
    return pair, parent, expected


def test_a_child_gets_mesh_errors_and_harms_nothing(mesh):
    def misuse(it):
        agent, pair = it.agent, it.pair
        for call in [
            lambda: pair.submit("read", length=8),
            lambda: pair.scattered("write"),
            lambda: it.pending.wait(1),
            lambda: agent.get_handle("data", "initiator"),
            lambda: agent.register_tensor("more", np.zeros(8)),
            lambda: agent.unregister_memory_region("data"),
            lambda: agent.notify("initiator", b""),
            agent.next_notification,
            lambda: agent.connect_to("initiator"),
            lambda: agent.disconnect("initiator"),
            agent.list_agents,
        ]:
            with pytest.raises(meshrdma.MeshError, match="fork"):
                call()
        with contextlib.suppress(meshrdma.MeshError):
            it.pending.cancel()
        agent.shutdown()
        agent = pair = call = None
        vars(it).clear()
        gc.collect()

    pair, parent, expected = linked_both_ways(mesh)
    parent.run(lambda it: setattr(it, "pending", it.pair.endless("read")))
    assert parent.run(lambda it: in_child(misuse, it)) == 0
    assert parent.run(lambda it: it.pending.cancel())
    assert isinstance(
        parent.run(lambda it: it.pending.exception(DEADLINE)), meshrdma.TransferCancelled
    )
    assert np.array_equal(parent.run(lambda it: it.pair.fetch()), expected)
    assert np.array_equal(pair.fetch(), expected)
    assert "target" in pair.agent.list_agents()


def test_a_live_child_neither_takes_its_parents_pages_nor_hides_its_death(mesh):
    def leave_a_child(it):
        if not (pid := os.fork()):
            time.sleep(2 * DEADLINE)
            os._exit(0)
        return pid

    pair, parent, _ = connect(mesh)
    child = parent.run(leave_a_child)
    try:
        # Copy-on-write would give the parent new pages here.
        parent.run(lambda it: it.tensors["data"].fill(3))
        assert (pair.fetch() == 3).all()
        pair.store(4)
        assert (parent.contents("data") == 4).all()

        transfer = pair.endless("read")
        with within(PROMPTLY):
            parent.kill()
            assert all_unavailable(errors_of([transfer]))
            assert all_unavailable(errors_of([pair.submit("read")]))
    finally:
        os.kill(child, signal.SIGKILL)


@local_and_tcp
def test_a_child_can_start_its_own_agent_and_read_from_its_parent(mesh):
    url, options = mesh.url, {"scope": mesh.scope, "transports": [mesh.transport]}

    def read_from_parent(it):
        with meshrdma.start_peer_agent(url, "child", **options) as agent:
            assert np.array_equal(Pair(agent, "target").fetch(), it.tensors["data"])

    pair, parent, expected = connect(mesh, size=SIZE // 8)
    assert parent.run(lambda it: in_child(read_from_parent, it)) == 0
    assert np.array_equal(pair.fetch(), expected)
