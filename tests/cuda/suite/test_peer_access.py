"""Copies between two GPUs. Devices 0 and 1 of the stand-in can be peers, and 2 has no peer."""

import numpy as np
import pytest

from meshrdma._memory.describe import describe
from tests.cuda import driver
from tests.cuda.suite.support import numbers
from tests.support.waiting import DEADLINE

pytestmark = pytest.mark.parametrize("transport", ["local"])


@pytest.mark.old_driver
@pytest.mark.parametrize("is_remappable", [False, True])
def test_within_one_process(mesh, is_remappable):
    driver.configure(is_remappable=is_remappable)
    reader, owner, contents = mesh.agent(), mesh.agent(), numbers(4096, 1).reshape(64, 64)
    for here, there, are_peers in [(0, 1, True), (1, 0, True), (0, 2, False), (2, 1, False)]:
        owned, out = driver.Array(contents, there), driver.Array(contents[:, :8] * 0, here)
        owner.register_tensor(name := f"{here}-{there}", owned)
        remote, before = reader.remote(owner.alias, name), driver.count("copies_through_host")
        calls = driver.count("copy_calls")
        reading = remote[:, :8].read(out)
        reading.wait(DEADLINE)
        shares_a_call = driver.KIND == "stand-in" and not is_remappable
        assert driver.count("copy_calls") - calls == (1 if shares_a_call else 64)
        remote[:, 8:16].write(out).wait(DEADLINE)
        assert np.array_equal(driver.download(owned)[:, 8:16], contents[:, :8])
        assert reading.path == "cuda-direct"

        copy = driver.Array(contents[:, :8] * 0, there)
        describe(copy).copy_from(describe(out))
        assert np.array_equal(driver.download(copy), contents[:, :8])
        assert (driver.count("copies_through_host") == before) == are_peers


def test_between_processes_each_gpu_maps_the_region_if_it_can(ends):
    contents = numbers(1000, 1)
    remote, before = ends.register_there(contents), driver.count("copies_through_host")
    for device, path in [(2, "staged"), (1, "cuda-ipc"), (0, "cuda-ipc")]:
        transfer = remote.read(driver.Array(contents * 0, device))
        assert np.array_equal(driver.download(transfer.wait(DEADLINE)), contents)
        assert transfer.path == path
    assert driver.count("copies_through_host") == before
