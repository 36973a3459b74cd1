"""Ctrl-C ends each call that blocks."""

import os
import signal
import threading
import time

import numpy as np
import pytest

import meshrdma
from tests.faults.pair import PROMPTLY, SIZE, Pair, only_tcp
from tests.support.waiting import DEADLINE

_AFTER = 0.2


def seconds_until_interrupted(call):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    start = time.monotonic()
    threading.Timer(_AFTER, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        call()
    except KeyboardInterrupt:
        return time.monotonic() - start
    raise AssertionError("the call returned")


def test_ctrl_c_ends_a_wait_but_not_its_transfer(mesh):
    def interrupt_waits(it):
        pair = Pair(it.agent, "owner")
        transfer = pair.endless("read")
        for wait in (transfer.wait, transfer.exception, lambda: meshrdma.wait([transfer])):
            assert seconds_until_interrupted(wait) < PROMPTLY
            assert not transfer.done()
        assert transfer.cancel()
        assert isinstance(transfer.exception(DEADLINE), meshrdma.TransferCancelled)
        return pair.fetch()

    mesh.agent("owner").register_tensor("data", np.full(SIZE, 5, np.uint8))
    assert (mesh.target().run(interrupt_waits) == 5).all()


@only_tcp
@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda agent: agent.connect_to("late").wait(), id="connection"),
        pytest.param(lambda agent: agent.get_handle("data", "late"), id="get_handle"),
        pytest.param(lambda agent: agent.list_agents(at_least=2), id="list_agents"),
    ],
)
def test_ctrl_c_ends_a_wait_for_a_peer_and_leaves_the_agent_usable(mesh, call):
    waiter = mesh.target()
    assert waiter.run(lambda it: seconds_until_interrupted(lambda: call(it.agent))) < PROMPTLY
    mesh.agent("late").register_tensor("data", np.full(64, 5, np.uint8))
    assert (waiter.run(lambda it: Pair(it.agent, "late").fetch()) == 5).all()
    assert len(waiter.run(lambda it: it.agent.list_agents())) == 2
