"""Which way device memory goes, and that the transfer says so."""

import numpy as np
import pytest

from tests.cuda import driver
from tests.cuda.suite.support import numbers
from tests.support.waiting import DEADLINE


def allowed(transport, on_local):
    if transport == "rdma" and driver.IS_REAL:
        return {"dma-buf", "peer-memory", "staged"}
    return {on_local if transport == "local" else "staged"}


def test_between_two_processes_devices(ends, transport):
    assert ends.round_trip() <= allowed(transport, "cuda-ipc")


@pytest.mark.parametrize("on_host", ["here", "there"])
def test_between_a_host_and_a_device(ends, transport, on_host):
    assert ends.round_trip(**{on_host: None}) <= allowed(transport, "staged")


def test_host_memory_is_untouched_by_a_driver(ends):
    assert ends.round_trip(here=None, there=None) == {"host"}


def test_every_device_of_a_host_serves(ends):
    last = driver.device_count() - 1
    for here, there in [(0, last), (last, 0), (last, last)]:
        assert "host" not in ends.round_trip(here=here, there=there)


def test_one_region_serves_two_local_devices(ends):
    contents = numbers(1000, 1)
    remote = ends.register_there(contents)
    outs = [driver.Array(contents * 0, device) for device in (0, driver.device_count() - 1)]
    for out in outs:
        assert np.array_equal(driver.download(remote.read(out).wait(DEADLINE)), contents)


def test_within_one_process(mesh, transport):
    reader, owner, contents = mesh.agent(), mesh.agent(), numbers(300_000, 1)
    owner.register_tensor("kv", driver.Array(contents))
    transfer = reader.remote(owner.alias, "kv").read(driver.Array(contents * 0))
    assert np.array_equal(driver.download(transfer.wait(DEADLINE)), contents)
    assert transfer.path in allowed(transport, "cuda-direct")


def test_one_transfer_may_mix_host_and_device_memory(ends):
    layers = [numbers(50_000, seed) for seed in range(4)]
    for index, layer in enumerate(layers):
        ends.register_there(layer, f"layer-{index}", device=0 if index % 2 else None)
    outs = [driver.Array(layers[0] * 0), driver.Array(layers[0] * 0), layers[0] * 0, layers[0] * 0]
    ends.agent.remote(ends.peer, [f"layer-{index}" for index in range(4)]).read(outs).wait(DEADLINE)
    assert np.array_equal([*map(driver.download, outs[:2]), *outs[2:]], layers)


def test_a_read_without_out_lands_in_host_memory_unless_it_is_of_torch(ends):
    contents = numbers(1000, 1)
    assert np.array_equal(ends.register_there(contents)[::3].read().wait(DEADLINE), contents[::3])
