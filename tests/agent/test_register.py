"""Registering numpy arrays, buffers, DLPack objects and raw pointers."""

import array
import ctypes
import gc
import mmap
import weakref

import numpy as np
import pytest

from meshrdma import AccessDenied, RegionNotFound, RegistrationError
from tests.agent.support import fetch, store
from tests.support.mesh import random_bytes


class OnlyDlpack:
    def __init__(self, source, device=None):
        self.__dlpack__ = source.__dlpack__
        self.__dlpack_device__ = lambda: device or source.__dlpack_device__()


def address_of(mapping):
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping))


@pytest.mark.parametrize(
    ("view", "start", "stop"),
    [
        pytest.param(lambda a: a, 0, 96, id="whole"),
        pytest.param(lambda a: a[1:3], 24, 72, id="rows"),
        pytest.param(lambda a: a[:, 2], 8, 84, id="column"),
        pytest.param(lambda a: a.T, 0, 96, id="transposed"),
        pytest.param(lambda a: a[2:0:-1, ::-2], 28, 72, id="negative-strides"),
        pytest.param(lambda a: a[1, 1, ...], 28, 32, id="no-dimensions"),
        pytest.param(lambda a: np.broadcast_to(a[1], (9, 6)), 24, 48, id="broadcast"),
        pytest.param(lambda a: a[:0], 0, 0, id="empty"),
        pytest.param(lambda a: memoryview(a[1])[::2], 24, 44, id="strided-buffer"),
        pytest.param(lambda a: OnlyDlpack(a[1:, 1]), 28, 80, id="dlpack"),
    ],
)
def test_a_view_registers_the_span_that_its_elements_cover(owner, reader, view, start, stop):
    memory = random_bytes(96, 0)
    region = owner.register_tensor("view", tensor := view(memory.view(np.int32).reshape(4, 6)), "r")
    assert (region.name, region.nbytes) == ("view", stop - start)
    expected = np.from_dlpack(tensor) if isinstance(tensor, OnlyDlpack) else np.asarray(tensor)
    assert np.array_equal(reader.remote("owner", "view").read().wait(), expected)
    if stop - start <= expected.nbytes:  # it has no gaps
        assert fetch(reader, owner, "view") == memory[start:stop].tobytes()


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: bytearray(8), id="bytearray"),
        pytest.param(lambda: memoryview(bytearray(12))[4:], id="memoryview"),
        pytest.param(lambda: array.array("i", [0, 0]), id="array"),
        pytest.param(lambda: mmap.mmap(-1, 8), id="mmap"),
        pytest.param(lambda: (ctypes.c_int16 * 4)(), id="ctypes"),
        pytest.param(lambda: np.zeros(1, [("a", "i4"), ("b", "f4")]), id="records"),
    ],
)
def test_a_buffer_is_written_in_place(owner, reader, make):
    buffer = make()
    assert owner.register_tensor("buffer", buffer).nbytes == 8
    store(reader, owner, "buffer", b"in place")
    assert bytes(buffer) == b"in place"


@pytest.mark.parametrize("tensor", [b"constant", np.frombuffer(b"constant", np.uint8)], ids=type)
def test_read_only_memory_needs_read_only_access(owner, reader, tensor):
    with pytest.raises(RegistrationError, match='access="r"'):
        owner.register_tensor("constant", tensor)
    owner.register_tensor("constant", tensor, access="r")
    assert fetch(reader, owner, "constant") == b"constant"


@pytest.mark.parametrize(
    ("tensor", "error", "message"),
    [
        ([1, 2, 3], TypeError, "a list is not a tensor"),
        (np.array([None]), RegistrationError, "pointers to Python objects"),
        (OnlyDlpack(np.zeros(1), device=(4, 0)), RegistrationError, "DLPack device 4:0"),
        (b"read-only", RegistrationError, "read-only"),
    ],
    ids=["list", "objects", "other-device", "read-only"],
)
def test_one_bad_tensor_registers_none_and_replaces_none(owner, reader, tensor, error, message):
    owner.register_tensor("kept", bytearray(b"old"))
    good = bytearray(b"new")
    with pytest.raises(error, match=message):
        owner.register_tensors({"kept": good, "added": bytearray(1), "bad": tensor})
    assert owner.list_mem_keys() == reader.list_mem_keys("owner") == ["kept"]
    assert fetch(reader, owner, "kept") == b"old"
    good.clear()  # This raises if the buffer is still held.


@pytest.mark.parametrize(
    ("name", "access", "error"),
    [("", "rw", ValueError), (7, "rw", TypeError), ("x", "w", ValueError)],
)
def test_a_bad_name_or_access_mode_is_refused(owner, name, access, error):
    with pytest.raises(error, match="access" if name == "x" else "region name"):
        owner.register_tensor(name, np.zeros(1), access)


def test_thousands_of_tensors_register_at_once_and_resolve_in_one_batch(mesh):
    owner, reader = mesh.agent(), mesh.agent()
    rows, landing = random_bytes(3000 * 4, 0).reshape(3000, 4), np.zeros((3000, 4), np.uint8)
    names = [f"row.{index:04}" for index in range(3000)]
    assert list(owner.register_tensors(dict(zip(names, rows, strict=True)))) == names
    assert reader.list_mem_keys(owner.alias) == names
    reader.register_tensor("all", landing)
    reader.read(owner.alias, [("all", name, 4 * i, 0, 4) for i, name in enumerate(names)]).wait()
    assert landing.tobytes() == rows.tobytes()


def test_an_array_lives_exactly_as_long_as_its_registration(owner, reader):
    tensor = random_bytes(2**20, 1).copy()
    owner.register_tensor("data", tensor)
    alive = weakref.ref(tensor)
    del tensor
    gc.collect()
    assert fetch(reader, owner, "data") == random_bytes(2**20, 1).tobytes()
    assert owner.unregister_memory_region("data") is True
    assert alive() is None


def test_registered_memory_cannot_be_resized_until_it_is_unregistered(owner):
    tensor, buffer = np.zeros(8), bytearray(8)
    owner.register_tensors({"tensor": tensor[2:], "buffer": buffer})
    with pytest.raises(ValueError, match="resize"):
        tensor.resize(2**20, refcheck=False)
    with pytest.raises(BufferError):
        buffer.extend(bytes(2**20))
    owner.unregister_memory_region("tensor")
    owner.unregister_memory_region("buffer")
    tensor.resize(2**20, refcheck=False)
    buffer.extend(bytes(2**20))


def test_an_unknown_name_has_no_handle_and_cannot_be_unregistered(owner):
    local = owner.register_tensor("known", np.zeros(1))
    assert owner.get_handle("known") is local
    for call in (owner.get_handle, owner.unregister_memory_region):
        with pytest.raises(RegionNotFound, match=r"'unknown'.*'known'"):
            call("unknown")


def test_a_raw_pointer_covers_exactly_its_length(owner, reader):
    memory = np.zeros(10, np.uint8)
    assert owner.register_memory_region("raw", memory.ctypes.data + 3, 0, 4).nbytes == 4
    store(reader, owner, "raw", b"\1\2\3\4")
    assert memory.tolist() == [0, 0, 0, 1, 2, 3, 4, 0, 0, 0]
    owner.unregister_memory_region("raw")


def test_an_offset_warns_and_does_not_move_the_region(owner, reader):
    memory = random_bytes(32, 2)
    with pytest.warns(UserWarning, match="offset=8 does not move") as warnings:
        owner.register_memory_region("raw", memory.ctypes.data, 8, 16)
    assert warnings[0].filename == __file__
    assert fetch(reader, owner, "raw") == memory[:16].tobytes()
    owner.unregister_memory_region("raw")


@pytest.mark.parametrize(("ptr", "length"), [(0, 8), (8, 8), (2**64 - 8, 16)])
def test_a_wild_pointer_is_refused(owner, ptr, length):
    with pytest.raises(RegistrationError, match="check the pointer and the length"):
        owner.register_memory_region("wild", ptr, 0, length)
    assert owner.list_mem_keys() == []


def test_a_length_that_runs_off_the_mapping_is_refused(owner):
    memory = np.zeros(8)
    # What follows the array is a hole or a guard page, depending on the heap that it came from.
    with pytest.raises(RegistrationError, match=r"not all mapped|the CPU cannot read"):
        owner.register_memory_region("long", memory.ctypes.data, 0, 2**62)


def protect(address, protection):
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), mmap.PAGESIZE, protection)


@pytest.mark.parametrize("page", [0, 1, 2])
def test_a_pointer_to_memory_with_an_inaccessible_page_is_refused(owner, page):
    with mmap.mmap(-1, 3 * mmap.PAGESIZE) as mapping:
        protect(address_of(mapping) + page * mmap.PAGESIZE, 0)
        with pytest.raises(RegistrationError):
            owner.register_memory_region("raw", address_of(mapping), 0, len(mapping))


def test_a_pointer_to_read_only_pages_is_registered_for_reading_only(owner, reader):
    with mmap.mmap(-1, mmap.PAGESIZE) as mapping:
        mapping[:4] = b"text"
        protect(address_of(mapping), mmap.PROT_READ)
        owner.register_memory_region("raw", address_of(mapping), 0, 4)
        with pytest.raises(AccessDenied):
            store(reader, owner, "raw", b"data")
        assert fetch(reader, owner, "raw") == b"text"
        owner.unregister_memory_region("raw")
