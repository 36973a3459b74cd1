"""Replicas in processes of their own, which die, freeze, are sharded or are on other hosts."""

import contextlib
import gc
import os
import signal
import threading
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
from torch.distributed.tensor.placement_types import _StridedShard

import meshrdma
from meshrdma.integrations.torchft import MeshTransport, _memory
from tests.faults.network import Network
from tests.integrations.torchft.support import LONG, SHORT
from tests.support.process import Process
from tests.support.waiting import eventually

_TOKEN = "shared-by-the-replicas"
_START = 120  # A process may take this long to import torch.


def _start(it, token=None):
    if token:
        os.environ["MESHRDMA_TOKEN"] = token
    it.transport = MeshTransport()
    return it.transport.metadata()


def _send(it):
    it.transport.send_checkpoint([1], 1, [torch.arange(2**20)], LONG)


def _receive(it, metadata):
    return torch.equal(it.transport.recv_checkpoint(0, metadata, 1, LONG)[0], torch.arange(2**20))


def test_a_source_that_freezes_or_dies_gives_an_error(pair, monkeypatch):
    receiver, allocate = pair[1], _memory.allocate
    with Process() as source:
        metadata = source.run(_start, timeout=_START)
        source.run(_send)
        source.freeze()
        with pytest.raises(TimeoutError, match="timed out"):
            receiver.recv_checkpoint(0, metadata, 1, SHORT)
        source.thaw()
        monkeypatch.setattr(_memory, "allocate", lambda sizes: source.kill() or allocate(sizes))
        with pytest.raises(meshrdma.PeerUnavailable, match="cannot heal from replica 0"):
            receiver.recv_checkpoint(0, metadata, 1, LONG)


def _freeze_while_reading(it, metadata):
    allocate = _memory.allocate

    def freeze_once_bytes_arrive(first):
        eventually(lambda: first[0] == 1, "the first byte")
        os.kill(os.getpid(), signal.SIGSTOP)

    def watched(sizes):
        _memory.allocate = allocate
        buffers = allocate(sizes)
        threading.Thread(target=freeze_once_bytes_arrive, args=[buffers[0].numpy()]).start()
        return buffers

    _memory.allocate = watched
    got = it.transport.recv_checkpoint(0, metadata, 1, LONG)
    return int(got.min()), int(got.max())


@pytest.mark.parametrize("transport", ["local", "tcp"])
def test_a_receiver_frozen_in_its_read_neither_holds_the_source_nor_gets_a_mix(transport):
    state = torch.ones(2**30, dtype=torch.uint8)
    with meshrdma.start_direct_agent(transports=[transport]) as agent, Process() as receiver:
        source = MeshTransport(agent)
        source.send_checkpoint([1], 1, state, timedelta(0))
        receiver.run(_start, timeout=_START)
        receiver.begin(_freeze_while_reading, source.metadata())
        eventually(lambda: _is_stopped(receiver), "the freeze")
        source.disallow_checkpoint()
        state.fill_(2)
        receiver.thaw()
        source.send_checkpoint([1], 1, state, LONG)
        assert receiver.finish() in [(1, 1), (2, 2)]
        source.shutdown()


def _is_stopped(process):
    return psutil.Process(process.pid).status() == psutil.STATUS_STOPPED


def test_hosts_need_the_same_token_and_say_so():
    with Network() as network:
        source, receiver = hosts = network.wired_host(), network.wired_host()
        for host in hosts:
            host.begin(_start)
        for host in hosts:
            host.finish(_START)
        for tokens in [(None, None), (_TOKEN, None), (_TOKEN, "another"), (_TOKEN, _TOKEN)]:
            metadata = source.run(_start, tokens[0])
            source.run(_send)
            receiver.run(_start, tokens[1])
            assert _TOKEN not in metadata
            if tokens == (_TOKEN, _TOKEN):
                assert receiver.run(_receive, metadata)
            else:
                with pytest.raises(meshrdma.MeshError, match="same MESHRDMA_TOKEN"):
                    receiver.run(_receive, metadata)


def _join_replica(it, rendezvous, rank, seed):
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    torch.manual_seed(seed)
    it.mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("dp", "tp"))
    it.model = fully_shard(torch.nn.Linear(300, 301), mesh=it.mesh["dp"])
    it.optimizer = torch.optim.AdamW(it.model.parameters())
    strided = _StridedShard(0, split_factor=2)
    it.others = [
        DTensor.from_local(torch.full([4, 4], seed + rank), it.mesh, placements)
        for placements in [(Partial("max"), Replicate()), (strided, Shard(0)), (Shard(1), Shard(0))]
    ]
    gc.freeze()
    return _start(it)


def _step(it):
    it.optimizer.zero_grad()
    it.model(torch.ones(2, 300)).square().sum().backward()
    it.optimizer.step()
    moments = [it.optimizer.state[each]["exp_avg"] for each in it.model.parameters()]
    tensors = [*it.model.parameters(), *moments, *it.others]
    return [(repr(each._spec), each.full_tensor().tolist()) for each in tensors]


def _send_shards(it):
    state = it.model.state_dict(), it.optimizer.state_dict(), it.others
    it.transport.send_checkpoint([1], 1, state, LONG)


def _heal_shards(it, metadata):
    model, optimizer, it.others = it.transport.recv_checkpoint(0, metadata, 1, LONG)
    assert model["weight"]._spec == it.model.weight._spec
    assert it.others[0].device_mesh is it.mesh
    it.model.load_state_dict(model)
    it.optimizer.load_state_dict(optimizer)


def _on_each(ranks, function):
    for rank in ranks:
        rank.begin(function)
    return [rank.finish(_START) for rank in ranks]


@pytest.mark.timeout(300)
def test_a_sharded_replica_heals_onto_its_own_meshes(tmp_path, pair):
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(Process()) for _ in range(4)]
        for index, rank in enumerate(ranks):
            rank.begin(_join_replica, tmp_path / str(index // 2), index % 2, index // 2)
        metadata = [rank.finish(_START) for rank in ranks]
        live, healing = ranks[:2], ranks[2:]
        _on_each(live, _step)
        _on_each(live, _send_shards)
        for rank, source in zip(healing, metadata[:2], strict=True):
            rank.run(_heal_shards, source)
        with pytest.raises(ValueError, match="give every replica the same device meshes"):
            pair[1].recv_checkpoint(0, metadata[0], 1, LONG)
        _on_each(live, lambda it: it.transport.disallow_checkpoint())
        assert _on_each(healing, _step) == _on_each(live, _step)
