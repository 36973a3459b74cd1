"""Tensors that the agent allocates, for same-host peers to map."""

import gc

import numpy as np
import pytest

from meshrdma import RegistrationError
from tests.agent.support import fetch, store


@pytest.mark.parametrize(
    ("shape", "expected"), [(5, (5,)), ((2, 3), (2, 3)), ((), ()), ([0, 3], (0, 3))]
)
def test_it_is_a_registered_array_of_that_shape_and_dtype(owner, reader, shape, expected):
    tensor = owner.empty("data", shape, "float32")
    assert (type(tensor), tensor.shape, tensor.dtype) == (np.ndarray, expected, np.float32)
    tensor[...] = 1.5
    assert fetch(reader, owner, "data") == tensor.tobytes()


def test_tensors_do_not_overlap(owner, reader):
    sizes = [1, 4096, 4097, 2**21 + 1, 3]
    tensors = [owner.empty(f"data-{i}", size, np.uint8) for i, size in enumerate(sizes)]
    for index, size in enumerate(sizes):
        store(reader, owner, f"data-{index}", bytes([index + 1]) * size)
    assert [np.unique(tensor).tolist() for tensor in tensors] == [[1], [2], [3], [4], [5]]


def test_tiny_transfers_are_done_on_return_and_counted_like_any_other(mesh):
    owner, reader = mesh.agent(), mesh.agent()
    tensor = owner.empty("data", (4, 4), np.uint8)
    tensor[:] = np.arange(16).reshape(4, 4)
    remote = reader.remote(owner.alias, "data")

    read = remote[:, 1].read()
    write = remote[3].write(np.full(4, 99, np.uint8))
    assert [(it.done(), it.cancel(), it.path) for it in (read, write)] == [
        (True, False, "host")
    ] * 2
    assert read.wait(0).tolist() == [1, 5, 9, 13]
    assert tensor[2:].tolist() == [[8, 9, 10, 11], [99] * 4]
    counts = reader.stats()["transports"]["local"]
    assert [counts[key] for key in ("reads", "bytes_read", "writes", "bytes_written")] == [1, 4] * 2
    assert sum(counts["latency_histogram"].values()) == 2


def test_the_bytes_outlive_the_array(owner, reader):
    owner.empty("data", 4, np.uint8)[:] = list(b"kept")
    gc.collect()
    assert fetch(reader, owner, "data") == b"kept"


def test_the_array_outlives_its_registration_and_its_agent(mesh):
    with mesh.agent() as agent:
        tensors = [agent.empty(name, 10_000, np.int32) for name in ("unregistered", "left")]
        for tensor in tensors:
            tensor[:] = 7
        agent.unregister_memory_region("unregistered")
    assert [int(tensor.sum()) for tensor in tensors] == [70_000, 70_000]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"shape": -1}, ValueError, "shape"),
        ({"shape": (2.0,)}, TypeError, "shape"),
        ({"shape": 2**60}, RegistrationError, "this host has"),
        ({"dtype": object}, RegistrationError, "Python objects"),
        ({"device": "meta"}, RegistrationError, "'meta'"),
    ],
)
def test_what_cannot_be_allocated_is_refused(owner, arguments, error, message):
    with pytest.raises(error, match=message):
        owner.empty("data", **{"shape": 1, "dtype": np.uint8} | arguments)
    assert owner.list_mem_keys() == []


def test_a_python_that_was_built_for_an_old_libc_has_shared_memory(mesh, monkeypatch):
    """conda-forge's builds lack these names."""
    for name in ("os.memfd_create", "os.MFD_CLOEXEC", "fcntl.F_ADD_SEALS", "fcntl.F_SEAL_SHRINK"):
        monkeypatch.delattr(name, raising=False)
    mesh.agent("owner").empty("x", 4, np.uint8)[:] = 7
    reader = mesh.agent()
    assert reader.remote("owner", "x").read().wait().tolist() == [7] * 4
    assert reader.connect_to("owner").transport == "local"
