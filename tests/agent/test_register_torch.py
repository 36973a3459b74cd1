"""Registering torch tensors, whose bytes must outlast whatever torch does to them."""

import gc
import os
import re
from pathlib import Path

import pytest

import meshrdma
from meshrdma import RegistrationError, StaleRegion
from tests.agent.support import fetch, store
from tests.support.mesh import random_bytes

SIZE = 2**20


@pytest.fixture(scope="module")
def torch():
    import torch  # The import takes seconds, so it is not done at collection.

    return torch


def random_tensor(torch, size=SIZE):
    """Return a tensor whose storage torch owns, and so may move."""
    return torch.from_numpy(random_bytes(size, 0)).clone()


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int64", "complex64"])
def test_a_tensor_of_any_dtype_is_read_and_written_in_place(torch, owner, reader, dtype):
    memory = random_tensor(torch, 64)
    owner.register_tensor("data", memory.view(getattr(torch, dtype)))
    assert reader.get_resource("owner")["regions"]["data"]["dtype"] == dtype
    assert fetch(reader, owner, "data") == random_bytes(64, 0).tobytes()
    store(reader, owner, "data", bytes(range(64)))
    assert memory.tolist() == list(range(64))


def test_a_parameter_keeps_training_while_registered(torch, owner, reader):
    parameter = torch.nn.Parameter(torch.ones(4))
    owner.register_tensor("weight", parameter)
    parameter.sum().backward()
    with torch.no_grad():
        parameter -= parameter.grad / 4
    assert fetch(reader, owner, "weight") == torch.full((4,), 0.75).numpy().tobytes()


@pytest.mark.parametrize(
    ("view", "start", "stop"),
    [
        pytest.param(lambda t: t[1:3], 24, 72, id="rows"),
        pytest.param(lambda t: t[:, 2], 8, 84, id="column"),
        pytest.param(lambda t: t.T, 0, 96, id="transposed"),
        pytest.param(lambda t: t[1, 1], 28, 32, id="no-dimensions"),
        pytest.param(lambda t: t[1].expand(9, 6), 24, 48, id="expanded"),
        pytest.param(lambda t: t[:0], 0, 0, id="empty"),
    ],
)
def test_a_view_registers_the_span_that_it_covers(torch, owner, reader, view, start, stop):
    tensor = view(random_tensor(torch, 96).view(torch.int32).view(4, 6))
    assert owner.register_tensor("view", tensor).nbytes == stop - start
    assert torch.equal(reader.remote("owner", "view").read().wait(), tensor)
    if stop - start <= tensor.nbytes:  # it has no gaps
        assert fetch(reader, owner, "view") == random_bytes(96, 0)[start:stop].tobytes()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        pytest.param(lambda torch: torch.empty(4, device="meta"), "meta", id="meta"),
        pytest.param(lambda torch: torch.eye(2).to_sparse(), "sparse", id="sparse"),
        pytest.param(lambda torch: torch.ones(2).cfloat().conj(), "resolve_conj", id="conjugate"),
    ],
)
def test_a_tensor_that_is_not_plain_bytes_is_refused(torch, owner, make, message):
    good = random_tensor(torch, 8)
    with pytest.raises(RegistrationError, match=message):
        owner.register_tensors({"good": good, "bad": make(torch)})
    assert owner.list_mem_keys() == []
    good.resize_(SIZE)  # This raises if the storage is still held.


def test_a_tensor_whose_storage_was_freed_is_refused(torch, owner):
    tensor = random_tensor(torch)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(RegistrationError, match="storage was freed"):
        owner.register_tensor("freed", tensor)


@pytest.mark.parametrize("as_numpy", [False, True], ids=["torch", "numpy-view"])
def test_the_bytes_outlive_the_tensor(torch, owner, reader, as_numpy):
    tensor = random_tensor(torch)
    owner.register_tensor("data", tensor.numpy() if as_numpy else tensor)
    with pytest.raises(RegistrationError, match="shared memory"):
        tensor.share_memory_()
    del tensor
    gc.collect(0)
    # These would reuse the bytes if they had been freed.
    others = [torch.zeros(SIZE, dtype=torch.uint8) for _ in range(4)]
    assert fetch(reader, owner, "data") == random_bytes(SIZE, 0).tobytes()
    store(reader, owner, "data", b"\xff" * SIZE)
    assert not any(other.any() for other in others)


def test_a_storage_is_resizable_again_after_its_last_registration(torch, owner, reader):
    tensor = random_tensor(torch)
    owner.register_tensors({"head": tensor[:100], "all": tensor})
    reader.register_tensor("tail", tensor[100:])
    for agent, name in [(owner, "head"), (reader, "tail"), (owner, "all")]:
        with pytest.raises(RuntimeError, match="not resizable"):
            tensor.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="not resizable"):
            tensor[:].resize_(2 * SIZE)
        assert fetch(reader, owner, "all") == random_bytes(SIZE, 0).tobytes()
        agent.unregister_memory_region(name)
    tensor.resize_(2 * SIZE)
    assert tensor[:SIZE].numpy().tobytes() == random_bytes(SIZE, 0).tobytes()


def test_a_forked_child_may_share_and_resize_its_copy_of_a_registered_tensor(torch, mesh):
    def fork(it):
        import torch

        it.agent.register_tensor("data", tensor := torch.zeros(8))
        if not (child := os.fork()):
            try:
                tensor.resize_(16).share_memory_()
                os._exit(0)
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1]

    assert mesh.target().run(fork) == 0


def test_a_local_use_of_a_parameter_that_has_other_data_is_stale(torch, owner, reader):
    reader.register_tensor("weight", torch.zeros(4))
    local = owner.register_tensor("weight", parameter := torch.nn.Parameter(torch.ones(4)))
    remote = owner.get_handle("weight", reader.alias)
    parameter.data = torch.ones(4)
    with pytest.raises(StaleRegion):
        owner.write(reader.alias, [(local, remote, 0, 0, 16)])


def test_a_shared_tensor_stays_shared_while_registered(torch, owner, reader):
    tensor = random_tensor(torch, 4).share_memory_()
    owner.register_tensor("data", tensor)
    store(reader, owner, "data", b"\1\2\3\4")
    assert tensor.is_shared()
    torch.multiprocessing.reductions.reduce_storage(tensor.untyped_storage())  # moves nothing
    with pytest.raises(RegistrationError, match="shared memory"):
        tensor.untyped_storage()._share_filename_cpu_()
    assert tensor.tolist() == [1, 2, 3, 4]


def test_empty_gives_a_torch_tensor_for_a_torch_dtype(torch, owner, reader):
    tensor = owner.empty("data", (2, 3), torch.bfloat16)
    assert (tensor.shape, tensor.dtype) == ((2, 3), torch.bfloat16)
    store(reader, owner, "data", b"\x80\x3f" * 6)
    assert tensor.tolist() == [[1.0] * 3] * 2
    assert owner.empty("nothing", (0, 3), torch.float32).shape == (0, 3)


def test_torch_tensors_serve_as_offset_arrays(torch, owner, reader):
    owner.register_tensor("data", bytearray(b"abcd"))
    landing = bytearray(4)
    reader.read_many(
        reader.register_tensor("data", landing),
        reader.get_handle("data", "owner"),
        local_offsets=torch.arange(4),
        remote_offsets=torch.arange(4, dtype=torch.int32).flip(0),
        lengths=torch.tensor(1),
    ).wait()
    assert landing == b"dcba"


def test_a_large_new_tensor_asks_for_huge_pages(torch):
    with meshrdma.start_direct_agent() as owner, meshrdma.start_direct_agent() as reader:
        owner.register_tensor("large", sent := torch.arange(2**22))
        peer = reader.connect_to(owner.contact).peer_alias
        received = reader.remote(peer, "large").read().wait()
    assert torch.equal(received, sent)
    mappings = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    address = received.data_ptr()
    (flags,) = [it for low, high, it in mappings if int(low, 16) <= address < int(high, 16)]
    assert ("hg" in flags.split()) == Path("/sys/kernel/mm/transparent_hugepage").exists()
