"""csrc/base/shared_pages.c tells which memory a NIC must not pin."""

import ctypes
import mmap
import time
from pathlib import Path

import numpy as np

from meshrdma import _core
from tests.support.pages import map_anew

PAGE = mmap.PAGESIZE

engine = ctypes.CDLL(str(Path(_core.__file__).with_name("libmeshrdma_engine.so")))
engine.mesh_pages_find_shared.argtypes = [*[ctypes.c_uint64] * 3, ctypes.c_void_p, ctypes.c_void_p]
engine.mesh_pages_find_shared.restype = ctypes.c_bool


def is_shared(memory, start=0, length=PAGE, since=None):
    answer, address = ctypes.c_bool(), _core.buffer_address(memory) + start
    since = since or time.monotonic_ns()
    assert engine.mesh_pages_find_shared(address, length, since, ctypes.byref(answer), None)
    return answer.value


def test_files_and_shared_memory_are_told_from_private_memory(tmp_path):
    (path := tmp_path / "a name with spaces").write_bytes(bytes(PAGE))
    with open("/dev/zero", "r+b") as device:
        assert not is_shared(mmap.mmap(device.fileno(), PAGE, mmap.MAP_PRIVATE))
    assert not is_shared(np.zeros(PAGE, np.uint8))
    assert is_shared(mmap.mmap(-1, PAGE))
    assert all(is_shared(np.memmap(path, np.uint8, mode)) for mode in ("r", "r+", "c"))


def test_one_shared_page_anywhere_in_the_range_counts():
    memory = mmap.mmap(-1, 5 * PAGE)
    for page in (0, 3):
        map_anew(_core.buffer_address(memory) + page * PAGE, 2 * PAGE)
    assert is_shared(memory, 0, 5 * PAGE)
    assert is_shared(memory, 0, 2 * PAGE + 1)
    assert not is_shared(memory, 0, 2 * PAGE)
    assert not is_shared(memory, 3 * PAGE, 2 * PAGE)


def test_a_listing_serves_only_the_addresses_and_the_time_that_it_covers():
    low, high = sorted([mmap.mmap(-1, PAGE), mmap.mmap(-1, PAGE)], key=_core.buffer_address)
    since = time.monotonic_ns()
    assert is_shared(low, since=since)
    assert is_shared(high, since=since)
    map_anew(_core.buffer_address(high), PAGE)
    assert is_shared(high, since=since)
    assert not is_shared(high)
