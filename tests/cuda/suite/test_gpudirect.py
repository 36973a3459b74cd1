"""The choice among dma-buf, peer memory and staging, and what the first two require."""

import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from meshrdma import StaleRegion
from meshrdma._cuda import devices as cuda_devices
from meshrdma._testing import Hooks
from meshrdma._transports.rdma import affinity, probing
from tests.cuda import driver, layouts
from tests.cuda.suite.support import Ends, numbers
from tests.rdma.guest.network import FAR_ENDS, FIRST, NEAR_ENDS, SECOND, bytes_carried
from tests.support.waiting import DEADLINE, IN_LAB, eventually

pytestmark = pytest.mark.parametrize("transport", ["rdma"])

in_the_lab = pytest.mark.skipif(not IN_LAB, reason="it needs the lab's two cables")

FLUSHING, ORDERING, NEITHER = range(3)  # the stand-in's devices
SYNC_MEMOPS = 0x80


@pytest.mark.parametrize(
    ("settings", "device", "path"),
    [
        pytest.param("has_dma_buf has_peer_memory", FLUSHING, "dma-buf", id="both"),
        pytest.param("has_peer_memory", FLUSHING, "peer-memory", id="peer_memory"),
        pytest.param("has_dma_buf is_remappable", ORDERING, "dma-buf", id="remappable"),
        pytest.param("has_dma_buf has_peer_memory", NEITHER, "staged", id="no_flush"),
        pytest.param("has_peer_memory is_managed", ORDERING, "staged", id="managed"),
    ],
)
def test_the_best_path_is_taken_with_the_driver_calls_that_it_needs(mesh, settings, device, path):
    ends = Ends(mesh, **dict.fromkeys(settings.split(), True))
    flushes, sync_memops_calls = driver.count("flushes"), driver.count("sync_memops_calls")
    assert ends.round_trip(here=device, there=device) == {path}
    if "is_remappable" in settings:
        assert driver.context_flags(device) & SYNC_MEMOPS
    else:
        assert (driver.count("sync_memops_calls") > sync_memops_calls) == (path != "staged")
    assert (driver.count("flushes") > flushes) == (device == FLUSHING)
    assert ends.round_trip(here=None, there=device) == {path}
    assert ends.round_trip(here=device, there=None) == {path}


def test_the_flags_of_a_context_are_set_only_once(mesh):
    """Setting them takes a lock that the program's kernel launches hold, and has hung UCX."""
    driver.configure(has_dma_buf=True, is_remappable=True)
    reader, owner, calls = mesh.agent(), mesh.agent(), driver.count("context_flag_calls")
    owner.register_tensors({name: driver.Array(numbers(8, 1)) for name in "ab"})
    for name in "ab":
        reader.remote(owner.alias, name)
    assert driver.context_flags(0) & SYNC_MEMOPS
    assert driver.count("context_flag_calls") <= calls + 1


def test_the_link_and_the_peers_region_may_end_while_memory_is_being_exported(mesh):
    driver.configure(has_dma_buf=True, stalls_exports=True)
    reader, owner = mesh.agent(), mesh.agent()
    owner.register_tensor("kv", contents := numbers(20_000, 1))
    remote, out = reader.remote(owner.alias, "kv"), driver.Array(contents * 0)
    with ThreadPoolExecutor() as pool:
        try:
            reading = pool.submit(lambda: remote.read(out).wait(DEADLINE))
            eventually(lambda: driver.count("stalled_exports"), "the export")
            Hooks(reader).break_link(owner.alias)
            owner.unregister_memory_region("kv")
            owner.register_tensor("other", contents)
            reader.remote(owner.alias, "other")  # This waits for a new link.
        finally:
            driver.configure(has_dma_buf=True)
        with pytest.raises(StaleRegion):
            reading.result(DEADLINE)


def test_it_is_staged_if_either_end_must(mesh):
    ends = Ends(mesh, has_dma_buf=True)
    ends.target.run(lambda it: driver.configure())
    assert ends.round_trip() == {"staged"}
    assert ends.round_trip(there=None) == {"dma-buf"}


def test_one_write_may_reach_several_devices_and_the_host(mesh):
    ends, devices = Ends(mesh, has_dma_buf=True), [FLUSHING, ORDERING, None] * 4
    sources = {str(index): numbers(5, index) for index in range(len(devices))}
    for name, device in zip(sources, devices, strict=True):
        ends.register_there(np.zeros(5, np.int32), name, device=device)
    transfer = ends.agent.remote(ends.peer, list(sources)).write(list(sources.values()))
    transfer.wait(DEADLINE)
    assert transfer.path == "dma-buf"
    assert np.array_equal([ends.contents(name) for name in sources], list(sources.values()))


def use_both_cables(mesh, monkeypatch, sysfs, **settings):
    """Return two ends with two NICs each, where GPU n is beside the NICs of cable n."""
    monkeypatch.setattr(affinity, "SYSFS", layouts.write(layouts.LAB, sysfs))
    monkeypatch.setattr(cuda_devices, "_used", set())
    driver.configure(has_dma_buf=True, **settings)
    return mesh.agent(device=NEAR_ENDS), mesh.agent(device=FAR_ENDS)


def cables_used(transfer):
    before = {cable: bytes_carried(cable) for cable in (FIRST, SECOND)}
    (started := transfer()).wait(DEADLINE)
    assert started.path == "dma-buf"
    return [it for it in before if bytes_carried(it) - before[it] > started.nbytes / 4]


@in_the_lab
def test_each_gpu_is_exported_once_to_the_nic_beside_it(mesh, monkeypatch, tmp_path):
    reader, owner = use_both_cables(mesh, monkeypatch, tmp_path)
    contents = numbers(300_000, 1)
    owner.register_tensor("kv", driver.Array(contents, 1), "r")
    before = driver.count("exports"), driver.count("attachments")
    remote, out = reader.remote(owner.alias, "kv"), np.zeros_like(contents)
    assert cables_used(lambda: remote.read(out)) == [SECOND]
    assert np.array_equal(out, contents)
    assert np.array_equal(remote[:3].read().wait(DEADLINE), contents[:3])
    assert (driver.count("exports"), driver.count("attachments")) == (before[0] + 1, before[1] + 1)

    # No cable joins the two GPUs' NICs, so the source's is used.
    owner.register_tensor("rw", target := driver.Array(contents * 0, 1))
    assert cables_used(lambda: remote.read(driver.Array(contents * 0, 0))) == [SECOND]
    reader.remote(owner.alias, "rw").write(driver.Array(contents, 0)).wait(DEADLINE)
    assert np.array_equal(driver.download(target), contents)


@in_the_lab
def test_a_link_gains_a_rail_between_the_nics_of_two_gpus(mesh, monkeypatch, tmp_path):
    # Like NICs pair up and loop back, so only a cross rail uses the cable between them.
    layout = {name: layouts.LAB[name] for name in ("gpu0", "rxe0", "gpu1")}
    layout["rxe1"] = layouts.LAB["rxe2"]
    monkeypatch.setattr(affinity, "SYSFS", layouts.write(layout, tmp_path))
    monkeypatch.setattr(cuda_devices, "_used", set())
    monkeypatch.setattr(probing, "_CROSS_PROBE_TIMEOUT", DEADLINE)
    driver.configure(has_dma_buf=True)
    reader, owner = mesh.agent(device=FIRST), mesh.agent(device=FIRST)
    connection = reader.connect_to(owner.alias).wait(DEADLINE)
    assert connection.rails == [("rxe0", "rxe0"), ("rxe1", "rxe1")]

    owner.register_tensor("kv", driver.Array(contents := numbers(300_000, 1), 1))
    reader.register_tensor("out", out := driver.Array(contents * 0, 0))
    eventually(lambda: FIRST in connection.rails, "the cross rail")
    remote = reader.remote(owner.alias, "kv")
    assert cables_used(lambda: remote.read(out)) == [FIRST]
    assert np.array_equal(driver.download(out), contents)
    owner.register_tensor("host", contents)
    assert np.array_equal(reader.remote(owner.alias, "host").read().wait(DEADLINE), contents)


@in_the_lab
def test_nics_that_tie_share_one_export(mesh):
    driver.configure(has_dma_buf=True)
    reader, owner = mesh.agent(device=NEAR_ENDS), mesh.agent(device=FAR_ENDS)
    owner.register_tensor("kv", driver.Array(contents := numbers(1000, 1)))
    before = driver.count("exports"), driver.count("attachments")
    assert np.array_equal(reader.remote(owner.alias, "kv").read().wait(DEADLINE), contents)
    assert (driver.count("exports"), driver.count("attachments")) == (before[0] + 1, before[1] + 2)


@in_the_lab
def test_a_nic_that_refuses_gives_way_to_another_and_is_named(mesh, monkeypatch, tmp_path):
    reader, owner = use_both_cables(mesh, monkeypatch, tmp_path, refused_nics=1 << 3)
    owner.register_tensor("kv", driver.Array(contents := numbers(300_000, 1), 1))
    remote, out = reader.remote(owner.alias, "kv"), np.zeros_like(contents)
    assert cables_used(lambda: remote.read(out)) == [FIRST]
    assert np.array_equal(out, contents)
    assert "rxe3 takes the GPU memory of 'kv' neither" in reader.query_connection(owner.alias).note


def test_gpudirect_can_be_switched_off(mesh, monkeypatch):
    monkeypatch.setenv("MESHRDMA_GPUDIRECT", "0")
    driver.configure(has_dma_buf=True, has_peer_memory=True)
    reader, owner, exports = mesh.agent(), mesh.agent(), driver.count("exports")
    owner.register_tensor("kv", driver.Array(contents := numbers(20_000, 1)))
    transfer = reader.remote(owner.alias, "kv").read(driver.Array(contents * 0))
    assert np.array_equal(driver.download(transfer.wait(DEADLINE)), contents)
    assert (transfer.path, driver.count("exports")) == ("staged", exports)
    assert "MESHRDMA_GPUDIRECT is 0" in reader.query_connection(owner.alias).note


def test_a_small_tensor_is_exported_only_if_it_is_registered(mesh):
    ends, exports = Ends(mesh, has_dma_buf=True), driver.count("exports")
    assert ends.round_trip(3) == {"staged"}
    assert driver.count("exports") == exports
    assert ends.agent.query_connection(ends.peer).note is None
    ends.agent.register_tensor("small", small := driver.Array(numbers(3, 3)))
    transfer = ends.agent.remote(ends.peer, "there").write(small)  # It would fit an inline write.
    transfer.wait(DEADLINE)
    assert transfer.path == "dma-buf"
    assert np.array_equal(ends.contents(), numbers(3, 3))


def test_a_small_unregistered_host_tensor_reaches_a_gpu_through_the_bounce_buffer(mesh):
    assert Ends(mesh, has_dma_buf=True).round_trip(3, here=None) == {"dma-buf"}


def test_a_nic_pins_shared_memory_that_cuda_has_pinned(mesh):
    reader, owner = mesh.agent(), mesh.agent()
    pool = np.frombuffer(mmap.mmap(-1, 2**20), np.uint8)
    driver.configure(registered_host=pool.ctypes.data)
    owner.register_tensors({"pinned": pool, "other": np.frombuffer(mmap.mmap(-1, 8), np.uint8)})
    reader.remote(owner.alias, "pinned")
    assert reader.query_connection(owner.alias).note is None
    reader.remote(owner.alias, "other")
    assert "'other' maps a file" in reader.query_connection(owner.alias).note
