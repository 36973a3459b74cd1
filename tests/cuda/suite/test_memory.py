"""Every way in which device memory comes to an agent."""

import ctypes

import numpy as np
import pytest

from meshrdma import RegistrationError
from meshrdma._cli.doctor.host import gpu_checks
from meshrdma._memory import dlpack
from meshrdma._transports.rdma import affinity
from meshrdma._transports.rdma import devices as rdma_devices
from tests.cuda import driver, layouts
from tests.cuda.suite.support import numbers
from tests.support.waiting import DEADLINE

pytestmark = pytest.mark.parametrize("transport", ["local"])


def read_at_target(ends, name):
    me = ends.agent.alias
    return ends.target.run(lambda it: it.agent.remote(me, name).read().wait(DEADLINE))


def test_empty_allocates_on_the_device(ends):
    array, contents = ends.agent.empty("kv", (3, 5), np.int32, device="cuda"), numbers(15, 1)
    driver.upload(array, contents)
    assert np.array_equal(read_at_target(ends, "kv"), contents.reshape(3, 5))
    assert ends.agent.get_resource()["regions"]["kv"]["memory"] == "cuda:0"
    assert ends.agent.empty("none", (0, 5), np.int32, device="cuda:0").shape == (0, 5)


@pytest.mark.parametrize(
    ("shape", "device", "message"),
    [
        (1, "cuda:30", "'cuda:30'"),
        (1, "cuda:99", "'cuda:99'"),
        (1, "mps", "'mps'"),
        (2**50, "cuda", "OUT_OF_MEMORY"),
    ],
)
def test_empty_names_what_it_cannot_do(mesh, shape, device, message):
    agent = mesh.agent()
    with pytest.raises(RegistrationError, match=message):
        agent.empty("kv", shape, np.uint8, device=device)
    assert agent.list_mem_keys() == []


def test_a_raw_pointer_may_be_a_devices(ends):
    contents = numbers(100, 1)
    array = driver.Array(contents)
    ends.agent.register_memory_region("raw", array.address + 4, 0, 40)
    assert read_at_target(ends, "raw").tobytes() == contents[1:11].tobytes()
    with pytest.raises(RegistrationError, match="only partly"):
        ends.agent.register_memory_region("raw", array.address, 0, 2**42)


def test_a_message_may_be_given_by_device_pointers(ends):
    contents, me = numbers(100, 1), ends.agent.alias
    array = driver.Array(contents * 0)
    ends.target.run(lambda it: it.agent.send(me, contents[:10]).wait(DEADLINE))
    with pytest.warns(UserWarning, match="offset=1") as warned:
        assert ends.agent.recv(ends.peer, (array.address, 1, 400)).wait(DEADLINE) == 40
    assert warned[0].filename == __file__
    assert np.array_equal(driver.download(array), [*contents[:10], *[0] * 90])


def test_a_strided_cuda_array_keeps_its_layout(ends):
    contents = numbers(24, 1).reshape(4, 6)
    array = driver.Array(contents)
    array.__cuda_array_interface__ |= {"shape": (3, 4), "strides": (8, 24)}
    ends.agent.register_tensor("view", array)
    assert np.array_equal(read_at_target(ends, "view"), contents[:, ::2].T)


def test_a_dlpack_tensor_may_be_on_a_device(ends):
    contents = numbers(6, 1)
    array, capsule = driver.Array(contents), np.zeros(6, np.int32).__dlpack__()
    tensor = dlpack._Tensor.from_address(dlpack._pointer_in(capsule, b"dltensor"))
    tensor.data, tensor.device_type, tensor.byte_offset = array.address, 2, ctypes.c_uint64(0)
    ends.agent.register_tensor("packed", capsule)
    assert np.array_equal(read_at_target(ends, "packed"), contents)


@pytest.mark.old_driver
def test_doctor_describes_each_device(transport):
    statuses = {check.name: check.status for check in gpu_checks()}
    assert statuses[f"cuda:{driver.device_count() - 1}"] == "ok"
    assert "cuda:0 GPUDirect" in statuses
    if not driver.IS_REAL:
        assert (statuses["cuda:0 GPUDirect"] == "ok") == (driver.KIND == "stand-in")
        assert statuses["cuda:2 GPUDirect"] == "lacking"
        assert ("cuda:0 batches" in statuses) == (driver.KIND == "old-stand-in")


def test_dlslimes_allocation_is_registered_until_it_is_closed(ends):
    with ends.agent.allocate_memory_region("fabric", 64, local_device="0") as region:
        ends.agent.register_memory_region("again", region.ptr, 0, region.length)
        regions = ends.agent.get_resource()["regions"]
        assert regions["fabric"]["memory"] == regions["again"]["memory"] == "cuda:0"
        ends.agent.unregister_memory_region("again")
    assert "fabric" not in ends.agent.list_mem_keys()


def test_doctor_names_the_nearest_nics_and_the_switch(transport, monkeypatch, tmp_path):
    def gpudirect():
        return next(it for it in gpu_checks() if it.name == "cuda:1 GPUDirect").detail

    if driver.KIND == "stand-in":
        monkeypatch.setattr(affinity, "SYSFS", layouts.write(layouts.LAB, tmp_path))
        monkeypatch.setattr(rdma_devices, "kernel_devices", lambda: ["rxe0", "rxe2"])
        assert gpudirect().endswith("nearest on PCIe: rxe2")
    monkeypatch.setenv("MESHRDMA_GPUDIRECT", "0")
    assert all("is 0" in it.detail for it in gpu_checks() if "GPUDirect" in it.name)
