"""Signal handlers and finalizers may call the agent, wherever their thread is."""

import gc
import itertools
import signal
import sys
import threading

import numpy as np
import pytest

import meshrdma
from meshrdma import MeshError
from meshrdma._testing import Hooks
from tests.support.waiting import DEADLINE, IN_LAB, eventually


def everyday_calls(agent, peer, name):
    agent.register_tensors({name: np.zeros(8), f"{name}-too": np.zeros(8)})
    agent.set_status({"at": name})
    assert "regions" in agent.stats()
    agent.list_mem_keys()
    agent.notify("absent", b"").cancel()
    agent.recv(peer, bytearray(2**20 + 1)).cancel()
    transfer = agent.remote(peer, "x").read(notify=b"")
    transfer.add_done_callback(lambda _: None)
    transfer.wait(DEADLINE)
    agent.empty(name, 8, np.uint8)
    agent.unregister_memory_region(name)


def at_every_step(step, function, *arguments):
    """Raises a signal at every `step`th line that `function` runs on this thread."""
    lines = itertools.count(1)

    def trace(frame, event, argument):
        if event == "line" and next(lines) % step == 0:
            signal.raise_signal(signal.SIGUSR1)
        return trace

    sys.settrace(trace)
    try:
        function(*arguments)
    finally:
        sys.settrace(None)


def test_a_signal_handler_may_make_any_call_at_any_line(mesh):
    owner, target = mesh.agent(), mesh.target()
    owner.register_tensor("x", np.ones(8))
    peer = owner.alias

    def run(it):
        handled = []
        signal.signal(signal.SIGUSR1, lambda *_: handled.append(everyday_calls(*inner)))
        inner = it.agent, peer, "inner"
        everyday_calls(*inner)
        at_every_step(97 if IN_LAB else 3, everyday_calls, it.agent, peer, "outer")
        return len(handled)

    assert target.run(run, timeout=3 * DEADLINE) > 3


@pytest.mark.parametrize("step", [40, 95, 170, 333])
def test_a_signal_handler_may_shut_down_at_any_line(mesh, step):
    owner, target = mesh.agent(), mesh.target()
    owner.register_tensor("x", np.ones(8))
    peer = owner.alias

    def run(it):
        signal.signal(signal.SIGUSR1, lambda *_: it.agent.shutdown(flush=False))
        with pytest.raises(MeshError, match="shut down"):
            at_every_step(step, everyday_calls, it.agent, peer, "outer")
        at_every_step(5, it.agent.shutdown)

    target.run(run)
    eventually(lambda: owner.list_agents() == [peer], "its goodbye")


def test_the_finalizer_of_a_registered_tensor_may_call_the_agent(pair):
    class Tensor(np.ndarray):
        def __del__(self):
            pair.agent.unregister_memory_region("other")

    pair.agent.register_tensors({"first": Tensor(8), "other": np.zeros(8)})
    pair.agent.unregister_memory_region("first")
    assert pair.agent.list_mem_keys() == []


def test_a_finalizer_on_the_agents_own_thread_may_notify_unregister_and_shut_down(mesh):
    pair = mesh.pair()
    agent, peer = pair.agent, pair.peer
    agent.register_tensor("x", np.zeros(8))

    class Garbage:
        def __init__(self, call):
            self.cycle, self.call = self, call

        def __del__(self):
            self.call()

    def collect(call):
        Hooks(agent).post_to_event_loop(lambda: (Garbage(call) and None, gc.collect(0)))

    collect(lambda: (agent.notify(peer, b"freed"), agent.unregister_memory_region("x")))
    eventually(lambda: agent.list_mem_keys() == [], "the end of the registration")
    collect(agent.shutdown)
    assert agent.wait_stopped(DEADLINE)
    assert pair.target.run(lambda it: it.agent.next_notification().wait(DEADLINE)[1]) == b"freed"


@pytest.mark.parametrize("wait", [lambda it: it.wait(), lambda it: meshrdma.wait([it])])
def test_a_finalizer_on_the_agents_own_thread_is_refused_a_wait_for_that_thread(pair, wait):
    def finalize():
        with pytest.raises(MeshError, match="finalizer"):
            wait(lookup := pair.agent.remote_async("absent", "x"))
        refused.append(lookup.cancel())

    refused = []
    Hooks(pair.agent).post_to_event_loop(finalize)
    eventually(lambda: refused)


def test_an_unregistration_that_had_to_wait_spares_the_next_tensor_of_that_name(pair):
    agent, hooks, goes_on = pair.agent, Hooks(pair.agent), threading.Event()
    agent.register_tensor("x", np.zeros(8))
    hooks.post_to_callback_thread(lambda: goes_on.wait(DEADLINE))
    hooks.post_to_event_loop(lambda: agent.unregister_memory_region("x"))
    hooks.post_to_event_loop((has_asked := threading.Event()).set)
    assert has_asked.wait(DEADLINE)
    agent.register_tensor("x", np.ones(8))
    goes_on.set()
    hooks.post_to_callback_thread((has_run := threading.Event()).set)
    assert has_run.wait(DEADLINE)
    assert agent.unregister_memory_region("x")
