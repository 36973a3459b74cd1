"""The choice among dma-buf, peer memory and staging, and what the first two require."""

import numpy as np
import pytest

from tests.cuda import driver
from tests.cuda.suite.support import Ends, numbers
from tests.support.waiting import DEADLINE

pytestmark = pytest.mark.parametrize("transport", ["rdma"])

FLUSHING, ORDERING, NEITHER = range(3)  # the stand-in's devices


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
    for count in (100_000, 3):  # the second would fit an inline write
        assert ends.round_trip(count, here=device, there=device) == {path}
    assert (driver.count("sync_memops_calls") > sync_memops_calls) == (path != "staged")
    assert (driver.count("flushes") > flushes) == (device == FLUSHING)
    assert ends.round_trip(here=None, there=device) == {path}
    assert ends.round_trip(here=device, there=None) == {path}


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
