"""An owner's memory outlives its peers' CUDA IPC mappings, however slowly those close."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from meshrdma import PeerUnavailable
from meshrdma._links import ipc_exports
from tests.cuda import driver
from tests.cuda.suite.support import numbers
from tests.support.waiting import DEADLINE, eventually

pytestmark = pytest.mark.parametrize("transport", ["local"])


def mapped_by_a_target(mesh, owner, name="kv"):
    """Return a target that has mapped the region, and that will stall when it closes it."""
    target, alias = mesh.target(prepare=lambda it: driver.configure()), owner.alias

    def read(it):
        transfer = it.agent.read(alias, [(name, 0, 0, 32)])
        transfer.wait(DEADLINE)
        driver.configure(stalls_ipc_closes=True)
        return transfer.path

    target.run(lambda it: it.agent.register_tensor(name, driver.Array(numbers(8, 2))) and None)
    assert target.run(read) == "cuda-ipc"
    return target


def until_stalled(target):
    eventually(lambda: target.run(lambda it: driver.count("stalled_ipc_closes")), "the close")


def test_unregistering_waits_for_a_slow_close_that_holds_nothing_else_up(mesh):
    owner = mesh.agent()
    owner.register_tensor("kv", driver.Array(numbers(8, 1)))
    target, alias = mapped_by_a_target(mesh, owner), owner.alias
    owner.register_tensor("host", numbers(8, 3))
    with ThreadPoolExecutor() as pool:
        ending = pool.submit(owner.unregister_memory_region, "kv")
        until_stalled(target)
        # The answer to a lookup passes through the target's monitor thread.
        seen = target.run(lambda it: it.agent.remote(alias, "host").read().wait(DEADLINE))
        assert np.array_equal(seen, numbers(8, 3))
        assert not ending.done()
        target.run(lambda it: driver.configure())
        ending.result(DEADLINE)
    assert target.run(lambda it: driver.count("imports")) == 0


@pytest.mark.parametrize("how", ["close", "exit", "shutdown"])
def test_a_tensor_is_kept_until_its_mapping_has_ended(mesh, monkeypatch, how):
    monkeypatch.setattr(ipc_exports, "_PATIENCE", 0.01)
    owner, array = mesh.agent(), driver.Array(numbers(8, 1))
    owner.register_tensor("kv", array)
    target, alive = mapped_by_a_target(mesh, owner), weakref.ref(array)
    del array
    if how == "shutdown":
        owner.shutdown()
    else:
        owner.disconnect(target.alias)
        owner.unregister_memory_region("kv")
    until_stalled(target)
    gc.collect()
    assert alive() is not None
    if how != "shutdown":
        target.kill() if how == "exit" else target.run(lambda it: driver.configure())
        eventually(lambda: alive() is None, "the release")


def test_a_raw_pointer_is_not_given_back_while_it_is_mapped(mesh):
    owner, array = mesh.agent(timeout=1), driver.Array(numbers(8, 1))
    owner.register_memory_region("kv", array.address, 0, array.nbytes)
    target = mapped_by_a_target(mesh, owner)
    with pytest.raises(PeerUnavailable, match="GPU memory mapped"):
        owner.disconnect(target.alias)
    target.run(lambda it: driver.configure())
    owner.unregister_memory_region("kv")
    assert target.run(lambda it: driver.count("imports")) == 0
