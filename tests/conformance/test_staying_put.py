"""Memory stays where it is for as long as a transfer or a registration uses it."""

import gc
import mmap
import os

import numpy as np
import pytest

from meshrdma import RegionNotFound, RegistrationError, StaleRegion, TransferCancelled, weights
from meshrdma._testing import Hooks
from tests.conformance.pair import MIB
from tests.support.waiting import DEADLINE, eventually


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


class Kinds:
    """Each method returns a tensor of that size, and the calls that would free or move it."""

    @staticmethod
    def torch(size):
        import torch

        tensor = torch.zeros(size, dtype=torch.uint8)
        return tensor[:], [tensor.share_memory_, lambda: tensor.untyped_storage().resize_(0)]

    @staticmethod
    def numpy(size):
        array = np.zeros(size, np.uint8)
        return array[:], [lambda: array.resize(1, refcheck=False)]

    @staticmethod
    def mapping(size):
        mapping = mmap.mmap(-1, size)
        return np.ndarray(size, np.uint8, mapping), [mapping.close]


@pytest.mark.parametrize("kind", ["numpy", "mapping", "torch"])
@pytest.mark.parametrize("call", ["read", "write", "send", "recv"])
def test_a_tensor_cannot_be_freed_or_moved_in_a_transfer_and_can_after_it(pair, kind, call):
    tensor, moves = getattr(Kinds, kind)(2 * MIB)
    if call in ("send", "recv"):
        transfer = getattr(pair.agent, call)(pair.peer, tensor)
    else:
        row = np.zeros((1, 2 * MIB), np.uint8)
        pair.target.run(lambda it: it.agent.register_tensor("row", row) and None)
        count = 100_000  # The same row is copied over and over, for longer than the test takes.
        blocks = {"local_blocks": [0] * count, "remote_blocks": [0] * count, "dim": 0}
        transfer = getattr(pair.agent.remote(pair.peer, "row"), f"{call}_blocks")(
            tensor[None], **blocks
        )
    for move in moves:
        with pytest.raises((RuntimeError, ValueError, BufferError)):
            move()
    assert transfer.cancel()
    assert isinstance(transfer.exception(DEADLINE), TransferCancelled)
    for move in moves:
        move()


def test_a_registered_torch_tensor_is_refused_a_move_to_shared_memory(pair, torch):
    tensor = torch.zeros(8)
    pair.agent.register_tensor("x", tensor)
    with pytest.raises(RegistrationError, match="shared memory"):
        torch.multiprocessing.reductions.reduce_storage(tensor.untyped_storage())
    pair.agent.unregister_memory_region("x")
    assert tensor.share_memory_().is_shared()


@pytest.mark.parametrize("noticed_by", ["a notification", "a lookup", "time"])
def test_a_torch_parameter_that_gets_other_data_ends_its_registration(pair, torch, noticed_by):
    parameter, me = torch.nn.Parameter(torch.zeros(8)), pair.agent.alias
    pair.agent.register_tensor("w", parameter)
    pair.agent.register_tensor("unused", parameter)
    pair.target.run(lambda it: setattr(it, "w", it.agent.remote(me, "w")))
    parameter.data = torch.ones(8)
    if noticed_by == "a lookup":
        with pytest.raises(RegionNotFound):
            pair.target.run(lambda it: it.agent.remote(me, "unused").name)
    elif noticed_by == "time":
        eventually(lambda: not pair.target.run(lambda it: it.agent.list_mem_keys(me)))
    else:
        pair.agent.notify(pair.peer, b"updated").wait(DEADLINE)
    with pytest.raises(StaleRegion):
        pair.target.run(lambda it: it.w.read(np.zeros(8, np.float32)).wait(DEADLINE))
    pair.target.run(lambda it: it.agent.poll_notifications())
    assert pair.agent.unregister_memory_region("w")  # The program's own clean-up still works.


def test_a_region_may_end_while_a_torch_tensor_of_the_same_batch_is_checked(pair, torch):
    class Unregistering(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            if "other" in agent.list_mem_keys():
                agent.unregister_memory_region("other")
            return function(*arguments, **options or {})

    agent, name, tensor = pair.agent, pair.regions(8).name, torch.zeros(8)
    agent.register_tensors({"torch": tensor, "other": np.zeros(8)})
    batch = [("torch", name, 0, 0, 8), ("other", name, 0, 0, 8)]
    agent.read(pair.peer, batch).wait(DEADLINE)
    with Unregistering(), pytest.raises(StaleRegion, match="'other'"):
        agent.read(pair.peer, batch)
    agent.unregister_memory_region("torch")


def test_a_forked_child_keeps_the_values_of_a_tensor_that_its_parent_drops(pair):
    def fork_and_drop(it):
        def blocks():
            return Hooks(it.agent).arena_bytes()

        before, tensor = blocks(), it.agent.empty("w", MIB, np.uint8)
        tensor[:] = 5
        dropped, tell = os.pipe()
        if not (child := os.fork()):
            os.read(dropped, 1)
            os._exit(0 if (tensor == 5).all() else 1)
        it.agent.unregister_memory_region("w")
        del tensor
        gc.collect()
        os.write(tell, b"!")
        status = os.waitpid(child, 0)[1]
        eventually(lambda: blocks() <= before, "the freeing of its pages")
        return status

    assert pair.target.run(fork_and_drop) == 0


def wrapped(torch):
    class Float8Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, function, types, arguments, options=None):
            raise NotImplementedError

    return torch.Tensor._make_wrapper_subclass(
        Float8Wrapper, (8,), strides=(1,), storage_offset=64, dtype=torch.uint8
    )


def check_refused(pair, tensor, name):
    agent, peer = pair.agent, pair.peer
    remote = agent.remote(peer, pair.regions(8).name)
    for call in [
        lambda: agent.register_tensor("x", tensor),
        lambda: remote.read(tensor),
        lambda: remote.write(tensor),
        lambda: agent.send(peer, tensor),
        lambda: agent.recv(peer, tensor),
        lambda: weights.publish(agent, "model", {"w": tensor}, version=1),
    ]:
        with pytest.raises(RegistrationError, match=name):
            call()


def test_a_torch_wrapper_subclass_is_refused_by_name(pair, torch):
    check_refused(pair, wrapped(torch), "Float8Wrapper")


def test_a_masked_array_is_refused_by_name(pair):
    check_refused(pair, np.ma.masked_less(np.arange(8, dtype=np.uint8), 3), "MaskedArray")
