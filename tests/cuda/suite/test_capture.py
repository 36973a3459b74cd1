"""An agent leaves a graph capture intact, on a driver that is shown to notice a breach."""

import contextlib
import ctypes
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from meshrdma import _core
from meshrdma._testing import Hooks
from tests.cuda import driver
from tests.cuda.suite.support import numbers
from tests.support.waiting import DEADLINE


@pytest.mark.parametrize(
    ("capture_mode", "thread_mode", "call", "survives"),
    [
        ("global", "global", "cuStreamSynchronize", False),
        ("global", "thread_local", "cuStreamSynchronize", True),
        ("global", "relaxed", "cuStreamSynchronize", True),
        ("thread_local", "global", "cuStreamSynchronize", True),
        ("relaxed", "global", "cuStreamSynchronize", True),
        *((mode, "relaxed", "cuCtxSynchronize", False) for mode in driver.CAPTURE_MODES),
    ],
)
def test_which_waits_of_another_thread_break_a_capture(capture_mode, thread_mode, call, survives):
    other = ctypes.c_void_p(driver.Stream().cuda_stream)

    def wait():
        mode = ctypes.c_int(driver.CAPTURE_MODES.index(thread_mode))
        driver.call(0, "cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
        driver.call(0, call, other)

    outcome = contextlib.nullcontext() if survives else pytest.raises(AssertionError, match="901")
    with outcome, driver.Stream().capturing(capture_mode), ThreadPoolExecutor() as pool:
        error = pool.submit(wait).exception(DEADLINE)
    assert (error is None) == survives


def test_serving_and_ending_a_mapping_leave_a_capture_intact(ends):
    contents = numbers(1000, 1)
    remote, out = ends.register_there(contents), driver.Array(contents * 0)
    remote.read(out).wait(DEADLINE)

    def begin(it):
        it.capture = contextlib.ExitStack()
        it.capture.enter_context(driver.Stream().capturing())

    ends.target.run(begin)
    assert np.array_equal(remote.read().wait(DEADLINE), contents)
    ends.target.run(lambda it: it.capture.close())
    with driver.Stream().capturing():
        ends.target.run(lambda it: it.agent.unregister_memory_region("there"))


@pytest.mark.parametrize("transport", ["local"])
def test_the_event_loop_does_not_wait_for_memory_to_be_freed(mesh, monkeypatch):
    agent, threads, free = mesh.agent(), queue.SimpleQueue(), _core.free_on_gpu
    arrays = [agent.empty("kv", 8, np.int32, device="cuda")]
    address = arrays[0].__cuda_array_interface__["data"][0]
    agent.unregister_memory_region("kv")

    def record(gpu, freed):
        free(gpu, freed)
        if freed == address:
            threads.put(threading.current_thread().name)

    monkeypatch.setattr(_core, "free_on_gpu", record)
    with driver.Stream().capturing():
        Hooks(agent).post_to_event_loop(arrays.clear)
        assert threads.get(timeout=DEADLINE) == "mesh-cuda-free"
