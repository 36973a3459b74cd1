"""Remote tensors: the kinds and dtypes that cross the mesh, and what is refused."""

import array
import asyncio
import gc
import threading
import weakref

import numpy as np
import pytest
import torch

import meshrdma
from meshrdma import AccessDenied, OutOfBounds, RegionNotFound, RegistrationError, TransferCancelled
from meshrdma._memory import dtypes
from tests.support.mesh import Mesh, random_bytes
from tests.support.waiting import DEADLINE


@pytest.fixture(scope="module")
def agents(ctrl_url):
    with Mesh(ctrl_url) as mesh:
        yield mesh.agent("owner"), mesh.agent("reader")


@pytest.fixture
def expose(agents):
    """Registers a tensor at the owner, and returns the reader's `RemoteTensor` for it."""

    def expose(tensor, access="rw"):
        agents[0].register_tensor("tensor", tensor, access)
        return agents[1].remote("owner", "tensor")

    return expose


class OnlyDlpack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def bytes_of(tensor):
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize(
    "name",
    [
        "bool",
        "int8",
        "uint16",
        "int64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "complex64",
        "float8_e4m3fn",
        "float8_e5m2",
        "float8_e8m0fnu",
        "float4_e2m1fn_x2",
    ],
)
def test_torch_tensors_of_every_dtype_come_back_as_such(expose, name):
    dtype = getattr(torch, name)
    raw = torch.from_numpy(random_bytes(4 * 6 * dtype.itemsize, 0) % (2 if name == "bool" else 255))
    remote = expose(raw.view(dtype).view(4, 6).t())
    copy = remote[1::2].read().wait(DEADLINE)
    assert (type(copy), copy.dtype, remote.dtype, copy.shape) == (
        torch.Tensor,
        dtype,
        dtype,
        (3, 4),
    )
    expected = raw.view(4, 6, -1).transpose(0, 1)[1::2]
    assert bytes_of(copy) == bytes_of(expected)


@pytest.mark.parametrize(
    "dtype",
    [
        *[
            "?",
            ">i4",
            "f2",
            "f4",
            "f8",
            "g",
            "i4",
            "u4",
            "c16",
            "M8[ns]",
            "m8[s]",
            "U3",
            "S5",
            "V7",
        ],
        [("id", "u1"), ("point", ">f4", (2,))],
        np.dtype([("id", "u1"), ("weight", "f8")], align=True),
        np.dtype((np.record, [("id", "u2")])),
        [(f"field-{index}", "u1") for index in range(100)],
    ],
    ids=lambda dtype: str(dtype)[:20],
)
def test_numpy_arrays_of_every_dtype_come_back_as_such(expose, dtype):
    source = random_bytes(6 * np.dtype(dtype).itemsize, 0).view(dtype)
    copy = expose(source).read().wait(DEADLINE)
    assert (type(copy), copy.dtype, copy.tobytes()) == (np.ndarray, source.dtype, source.tobytes())


def test_buffers_and_pointers_come_back_as_arrays(agents, expose):
    assert expose(array.array("h", [1, -2, 3]))[::-1].read().wait(DEADLINE).tolist() == [3, -2, 1]
    assert expose(b"abc", "r").read(bytearray(3)).wait(DEADLINE) == b"abc"
    memory = np.arange(2, dtype="<u2")
    agents[0].register_memory_region("raw", memory.ctypes.data, 0, 4)
    assert agents[1].remote("owner", "raw").read().wait(DEADLINE).tolist() == [0, 0, 1, 0]
    agents[0].unregister_memory_region("raw")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("wrap", [OnlyDlpack, torch.utils.dlpack.to_dlpack])
def test_dlpack_objects_on_either_side(expose, dtype, wrap):
    source, out = torch.arange(12).to(dtype).view(3, 4)[:, 1:], torch.zeros(3, 3, dtype=dtype)
    expose(wrap(source)).read(wrap(out.t())).wait(DEADLINE)
    assert bytes_of(out.t()) == bytes_of(source)


def test_parameters_on_either_side_and_numpy_against_torch(expose):
    theirs, ours = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    remote = expose(theirs.weight)
    assert remote.read(ours.weight).wait(DEADLINE) is ours.weight
    assert torch.equal(ours.weight, theirs.weight)
    remote[1].write(np.ones(3, np.float32)).wait(DEADLINE)
    remote[0, -1].write(np.float32(5)).wait(DEADLINE)
    assert theirs.weight[:, 2].tolist() == [5, 1]


def test_a_view_exposes_only_its_span(agents, expose):
    remote = expose(torch.arange(100, dtype=torch.uint8).view(10, 10)[2:4, 3:5])
    assert agents[1].get_handle("tensor", "owner").nbytes == 12
    assert remote.read().wait(DEADLINE).tolist() == [[23, 24], [33, 34]]


def test_an_expanded_tensor_can_be_a_source_but_never_a_destination(expose):
    expanded = torch.arange(3.0).expand(2, 3)
    assert torch.equal(expose(expanded).read().wait(DEADLINE), expanded)
    with pytest.raises(ValueError, match="expanded"):
        expose(expanded).write(torch.zeros(2, 3))
    remote = expose(whole := torch.zeros(2, 3))
    with pytest.raises(ValueError, match="expanded"):
        remote.read(expanded)
    remote.write(expanded).wait(DEADLINE)
    assert torch.equal(whole, expanded)


def freed():
    tensor = torch.zeros(4, 3)
    tensor.untyped_storage().resize_(4)
    return tensor


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: torch.zeros(3, 4), ValueError, r"\(4, 3\).*\(3, 4\)"),
        (lambda: torch.zeros(12), ValueError, r"\(4, 3\).*\(12,\)"),
        (lambda: torch.zeros(4, 3, dtype=torch.int32), ValueError, "float32.*int32"),
        (lambda: np.zeros((4, 3), ">f4"), ValueError, "float32.*>f4"),
        (lambda: np.broadcast_to(np.zeros((4, 3), "f4"), (4, 3)), AccessDenied, "read-only"),
        (lambda: torch.zeros(4, 3, device="meta"), RegistrationError, "meta"),
        (lambda: torch.zeros(4, 3).to_sparse(), RegistrationError, "sparse"),
        (lambda: torch.zeros(4, 3).to_sparse_csr(), RegistrationError, "sparse"),
        (lambda: torch.nested.nested_tensor([torch.zeros(3)] * 4), RegistrationError, "nested"),
        (lambda: torch.zeros(4, 3, dtype=torch.cfloat).conj(), RegistrationError, "conjugated"),
        (lambda: torch.zeros(4, 3, dtype=torch.cfloat).conj().imag, RegistrationError, "negated"),
        (freed, RegistrationError, "no memory of its own"),
        (lambda: [0.0] * 12, TypeError, "list is not a tensor"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage)")
def test_a_local_tensor_that_does_not_fit_is_refused(expose, make, error, message):
    with pytest.raises(error, match=message):
        expose(torch.ones(4, 3)).read(make())


@pytest.mark.parametrize(
    "key",
    [4, -5, (0, 3), (0, 0, 0), (..., ...), [0], True, 1.0, "a", np.array([1]), torch.tensor([1])],
    ids=repr,
)
def test_a_bad_index_is_an_index_error(expose, key):
    with pytest.raises(IndexError):
        expose(np.zeros((4, 3)))[key]


def test_a_torch_axis_of_size_one_may_have_any_stride(expose):
    out = torch.zeros(4)
    expose(torch.ones(1)).read(out[:: 2**62]).wait(DEADLINE)
    assert out.tolist() == [1, 0, 0, 0]


def test_integers_of_numpy_and_torch_are_indexes(expose):
    remote = expose(np.arange(12).reshape(4, 3))
    assert remote[np.int8(-1), torch.tensor(1)].read().wait(DEADLINE) == 10


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"remote_blocks": [0, 4]}, OutOfBounds, "remote_blocks holds 4.* 4 blocks"),
        ({"local_blocks": [0, 2]}, OutOfBounds, "local_blocks holds 2.* 2 blocks"),
        ({"remote_blocks": [0, -1]}, OutOfBounds, "-1"),
        ({"remote_blocks": np.array([0, 2**63], np.uint64)}, OutOfBounds, "count from 0"),
        ({"remote_blocks": [0]}, ValueError, "paired"),
        ({"remote_blocks": [0, 2**70]}, TypeError, "64-bit"),
        ({"remote_blocks": [0, 1.0]}, TypeError, "integers"),
        ({"remote_blocks": [True, False]}, TypeError, "integers"),
        ({"remote_blocks": [[0, 1]]}, ValueError, "one dimension"),
        ({"dim": 2}, ValueError, "dim 2"),
        ({"dim": 1}, ValueError, "only dim 1 may differ"),
    ],
)
def test_bad_blocks_are_refused(expose, changes, error, message):
    out, arguments = np.zeros((2, 3)), {"remote_blocks": [3, 0], "local_blocks": [0, 1], "dim": 0}
    with pytest.raises(error, match=message):
        expose(np.ones((4, 3))).read_blocks(out, **arguments | changes)
    assert not out.any()


def test_a_group_of_unlike_tensors(agents):
    owner, reader = agents
    tensors = {"a": torch.arange(6.0).view(3, 2), "b": np.arange(4), "c": np.arange(4) * 2}
    owner.register_tensors(tensors)
    group = reader.remote("owner", list(tensors))[1:3]
    assert [each.shape for each in group] == [(2, 2), (2,), (2,)]
    assert (len(group), group.nbytes) == (3, 48)
    copies = group.read().wait(DEADLINE)
    assert [each.tolist() for each in copies] == [each[1:3].tolist() for each in tensors.values()]
    with pytest.raises(ValueError, match="differ in shape"):
        _ = group.shape
    with pytest.raises(ValueError, match="3 remote tensors, but 2 local"):
        group.write(copies[:2])
    with pytest.raises(ValueError, match="empty"):
        reader.remote("owner", [])


def test_remote_async_does_not_wait_for_a_peer_that_has_yet_to_start(mesh):
    reader = mesh.agent()
    wanted, missing, cancelled = (reader.remote_async("late", n) for n in (["x"], "y", "x"))
    assert not wanted.done()
    assert cancelled.cancel()
    assert isinstance(cancelled.exception(0), TransferCancelled)
    mesh.target("late").register("x", 4)
    assert isinstance(missing.exception(DEADLINE), RegionNotFound)
    assert not meshrdma.wait([wanted], DEADLINE)[1]
    assert reader.remote_async("late", ["x"]).wait(DEADLINE).shape == (4,)


def test_awaiting_a_thousand_reads_takes_no_thread(agents, expose):
    expose(np.arange(1000))

    async def read_all():
        remote = await agents[1].remote_async("owner", "tensor")
        before = threading.active_count()
        reads = asyncio.gather(*(element.read() for element in remote))
        await asyncio.sleep(0)
        return threading.active_count() - before, await reads

    more_threads, elements = asyncio.run(read_all())
    assert more_threads <= 0
    assert elements == list(range(1000))


def test_a_record_array_matches_a_plain_one_of_its_fields(expose):
    fields = [("seen-first-as-a-record", "u2")]
    remote = expose(np.ones(3, fields).view(np.recarray))
    dtypes.name_of.cache_clear()
    assert remote.read(np.zeros(3, fields)).wait(DEADLINE).tobytes() == b"\1\0" * 3


def test_a_tensor_that_holds_its_own_transfer_is_collected(expose):
    out = torch.zeros(4)
    out.transfer = expose(torch.ones(4)).read(out)
    out.transfer.wait(DEADLINE)
    reference = weakref.ref(out)
    del out
    gc.collect()
    assert reference() is None


def test_unregistering_the_memory_of_a_local_tensor_spares_its_read(mesh):
    reader, owner = mesh.agent("reader", transports=["tcp"]), mesh.target("owner")
    expected, out = owner.register("bytes", 64 * 2**20), np.zeros(64 * 2**20, np.uint8)
    reader.register_tensor("out", out)
    transfer = reader.remote("owner", "bytes").read(out)
    reader.unregister_memory_region("out")
    assert np.array_equal(transfer.wait(DEADLINE), expected)


def test_numpy_refuses_what_has_yet_to_be_read_or_waited_for(mesh):
    owner = mesh.agent()
    owner.register_tensor("x", np.zeros((3, 3)))
    reader = mesh.agent()
    for remote in (reader.remote(owner.alias, "x"), reader.remote(owner.alias, ["x"])):
        with pytest.raises(TypeError, match=r"\.read\(\)\.wait\(\)"):
            np.asarray(remote)
        with pytest.raises(TypeError, match=r"use \.wait\(\)"):
            np.asarray(remote.read())
    with pytest.raises(TypeError, match="region name"):
        owner.register_tensor(np.zeros(3), "x")
