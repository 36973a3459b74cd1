"""What only the stand-in driver can show, and that it is as strict as the other tests need."""

import ctypes
import gc
import signal

import numpy as np
import psutil
import pytest

from meshrdma import MeshError, RegistrationError
from tests.conformance.pair import KIB, MIB
from tests.cuda import driver
from tests.cuda.suite.support import Ends, numbers
from tests.support.process import Process
from tests.support.waiting import DEADLINE, IN_LAB, eventually

only_local = pytest.mark.parametrize("transport", ["local"])


def test_the_cpu_cannot_touch_a_device_address():
    def touch(it):
        array = driver.Array(numbers(8, 1))
        ctypes.string_at(array.address, 1)

    process = Process()
    try:
        process.begin(touch)
        assert eventually(lambda: process.exit_code) == -signal.SIGSEGV
    finally:
        process.kill()


def test_a_copy_is_late():
    array, seen, stream = driver.Array(numbers(8, 1)), np.zeros(8, np.int32), driver.Stream()
    stream.copy(seen.ctypes.data, array.address, seen.nbytes)
    assert not seen.any()
    stream.finish()
    assert np.array_equal(seen, numbers(8, 1))


def track_peak_memory():
    """Reset the kernel's high-water mark, and return a function that tells how far it has risen."""
    with open("/proc/self/clear_refs", "w") as control:
        control.write("5")
    start = psutil.Process().memory_info().rss

    def growth():
        with open("/proc/self/status") as status:
            return next(int(ln.split()[1]) for ln in status if ln.startswith("VmHWM")) * KIB - start

    return growth


@pytest.mark.parametrize("op", ["read", "write"])
def test_staging_is_bounded_whatever_the_size(mesh, op):
    ends, size = Ends(mesh, is_remappable=True), (48 if IN_LAB else 400) * MIB

    def prepare(it, agent, value):
        it.array = driver.Array(np.full(size, value, np.uint8))
        agent.register_tensor("large", it.array)
        it.growth = track_peak_memory()

    ends.target.run(lambda it: prepare(it, it.agent, 1))
    prepare(ends, ends.agent, 2)
    transfer = getattr(ends.agent, op)(ends.peer, [("large", 0, 0, size)])
    transfer.wait(DEADLINE)
    assert transfer.path == "staged"
    assert max(ends.growth(), ends.target.run(lambda it: it.growth())) < 32 * MIB
    assert driver.count("pinned_bytes") > 0
    extremes = ends.target.run(lambda it: np.unique(driver.download(it.array)[::4093]).tolist())
    assert extremes == np.unique(driver.download(ends.array)[::4093]).tolist()


@pytest.mark.parametrize("transport", ["tcp"])
def test_staging_memory_is_bounded_however_many_lanes_are_busy(mesh):
    """A frozen target leaves each lane in mid-frame, holding its staging buffer."""
    ends, size = Ends(mesh), 256 * MIB
    agents = [mesh.agent() for _ in range(10)]
    ends.target.run(lambda it: it.agent.empty("sink", size, np.uint8).shape)
    for agent in agents:
        agent.connect_to(ends.peer, qp_num=16).wait(DEADLINE)
    sinks = [agent.remote(ends.peer, "sink") for agent in agents]
    source = ends.agent.empty("source", size, np.uint8, device="cuda")
    ends.target.freeze()
    growth = track_peak_memory()
    transfers = [sink.write(source) for sink in sinks]
    eventually(lambda: driver.count("pinned_bytes") >= 128 * MIB, "the pool's exhaustion")
    ends.target.thaw()
    for transfer in transfers:
        transfer.wait(DEADLINE)
    assert driver.count("pinned_bytes") < 140 * MIB
    assert growth() < 200 * MIB  # A buffer for each of the 160 lanes would take 330 MiB.


@pytest.mark.old_driver
@pytest.mark.parametrize("is_even", [True, False])
def test_scattered_pieces_share_driver_calls(ends, is_even):
    count, contents = 4096, numbers(4096 * 32, 1)
    out = driver.Array(contents * 0)
    ends.register_there(contents)
    rows = np.arange(count) if is_even else np.random.default_rng(2).permutation(count)
    handles = ends.agent.register_tensor("out", out), ends.agent.get_handle("there", ends.peer)
    before = driver.count("copy_calls")
    transfer = ends.agent.read_many(
        *handles, local_offsets=rows * 128, remote_offsets=rows * 128, lengths=64
    )
    transfer.wait(DEADLINE)
    calls = driver.count("copy_calls") - before
    can_batch = driver.KIND == "stand-in" or (is_even and transfer.path == "staged")
    assert calls <= count // 100 if can_batch else calls == count
    assert np.array_equal(driver.download(out), contents * (np.arange(len(contents)) % 32 < 16))


def test_evenly_spaced_tensors_of_separate_allocations_are_no_rectangle(ends):
    layers = [numbers(64, seed) for seed in range(40)]
    for index, layer in enumerate(layers):
        ends.register_there(layer, str(index), device=None)
    outs = sorted((driver.Array(layer * 0) for layer in layers), key=lambda out: out.address)
    ends.agent.remote(ends.peer, list(map(str, range(40)))).read(outs).wait(DEADLINE)
    assert np.array_equal(list(map(driver.download, outs)), layers)


@only_local
def test_memory_that_cannot_be_exported_is_staged(mesh):
    assert Ends(mesh, is_remappable=True).round_trip() == {"staged"}


@only_local
def test_nothing_of_the_drivers_is_kept_after_unregistering(ends):
    gc.collect()
    imports, allocations = driver.count("imports"), driver.count("allocations")
    ends.register_there(numbers(8, 1)).read(
        ends.agent.empty("out", 8, np.int32, device="cuda")
    ).wait(DEADLINE)
    assert (driver.count("imports"), driver.count("allocations")) == (imports + 1, allocations + 1)
    ends.target.run(lambda it: it.agent.unregister_memory_region("there"))
    assert driver.count("imports") == imports
    ends.agent.unregister_memory_region("out")
    eventually(lambda: (gc.collect(), driver.count("allocations"))[1] == allocations, "the free")


@pytest.mark.parametrize("where", ["here", "there"])
@pytest.mark.parametrize("op", ["read", "write"])
def test_a_crashed_device_fails_its_transfers_and_spares_host_memory(mesh, op, where):
    ends = Ends(mesh, is_remappable=True)
    contents = numbers(300_000, 1)
    remote, array = ends.register_there(contents), driver.Array(contents)

    def crash(it=None):
        driver.configure(has_crashed=True)

    crash() if where == "here" else ends.target.run(crash)
    with pytest.raises(MeshError, match="ILLEGAL_ADDRESS" if where == "here" else ends.peer):
        getattr(remote, op)(array).wait(DEADLINE)
    assert ends.round_trip(here=None, there=None) == {"host"}


def test_a_kernel_that_crashes_fails_the_transfer_behind_it(ends):
    remote, array = ends.register_there(numbers(8, 1)), driver.Array(numbers(8, 2))
    with driver.Stream().held() as stream:
        transfer = remote.write(array, stream=stream)
        driver.configure(has_crashed=True)
        with pytest.raises(RegistrationError, match="ILLEGAL_ADDRESS"):
            transfer.wait(DEADLINE)
    assert np.array_equal(ends.contents(), numbers(8, 1))
