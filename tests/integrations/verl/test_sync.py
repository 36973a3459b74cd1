"""Syncs between processes, through verl's registry."""

import asyncio
import ctypes
import pickle
import re
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry

from meshrdma import AuthError
from tests.faults.network import Network
from tests.integrations.verl.support import KIB, MIB, add_engine, digest, digests, model, receive
from tests.support.waiting import eventually

TRANSPORTS = pytest.mark.parametrize("transport", ["local", "tcp"])


@TRANSPORTS
def test_every_worker_gets_every_sync_whatever_its_step(job, transport):
    job.start(2, 3, environment={"MESHRDMA_TRANSPORTS": transport})
    for seed, step in enumerate([None, None, 5, 5, 2]):
        assert job.sync(partial(model, seed), step) == [digests(model(seed))] * 3
        assert all(trainer.run(lambda it: it.has_drained) for trainer in job.trainers)


def test_workers_may_come_and_go_and_have_other_buckets(job):
    job.start(1, 0)
    assert job.sync(partial(model, 0)) == []
    assert job.trainers[0].run(lambda it: it.has_drained)
    job.rollouts += [job.worker(bucket_size=MIB), job.worker(bucket_size=16 * KIB + 1)]
    assert job.sync(partial(model, 1)) == [digests(model(1))] * 2
    job.rollouts.pop(0).kill()
    assert job.sync(partial(model, 2)) == [digests(model(2))]


def test_no_weights_and_more_than_one_header_can_name(job):
    def tiny():
        return ((f"{'experts.' * 40}{index}", torch.tensor(index)) for index in range(3000))

    job.start(1, 2, bucket_size=16 * MIB)
    assert job.sync(list) == [[], []]
    assert job.sync(tiny) == [digests(tiny())] * 2


def test_the_trainer_may_reuse_a_tensor_and_the_consumer_may_keep_one(job):
    def reused():
        tensor = torch.empty(700)
        return ((str(index), tensor.fill_(index)) for index in range(100))

    def keep(it, step):
        it.kept = receive(it, step, lambda *weight: weight)

    job.start(1, 2)
    job.sync(reused, receive=keep)
    job.sync(partial(model, 0))
    for rollout in job.rollouts:
        assert rollout.run(lambda it: digests(it.kept)) == digests(reused())


def test_workers_may_wait_for_each_other_between_weights(job, tmp_path):
    """The tensor-parallel ranks of an SGLang replica gather each batch with a collective."""

    def join_group(it, rank):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=3)

    def digest_together(*weight):
        dist.barrier()
        return digest(*weight)

    job.start(1, 3, timeout=10)
    for rank, rollout in enumerate(job.rollouts):
        rollout.begin(join_group, rank)
    for rollout in job.rollouts:
        rollout.finish()
    received = job.sync(partial(model, 0), receive=partial(receive, take=digest_together))
    assert received == [digests(model(0))] * 3


def _status(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * KIB


def _reset_peak(it):
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    it.resident = _status("VmRSS")


@TRANSPORTS
@pytest.mark.parametrize(("rows", "count"), [(256, 256), (24 * 1024, 1)], ids=["many", "huge"])
def test_the_peak_of_memory_is_within_the_bucket(job, transport, rows, count):
    """The weights are 256 of 1 MiB, or one of three buckets that is not contiguous."""
    bucket, nbytes = 32 * MIB, rows * 4 * KIB

    def weights():
        return ((str(index), torch.ones(1024, rows).T) for index in range(count))

    def drop(it, step):
        return sum(receive(it, step, lambda name, tensor: tensor.nbytes))

    job.start(2, 2, bucket_size=bucket, environment={"MESHRDMA_TRANSPORTS": transport})
    job.sync(partial(model, 0))  # The first sync runs scrypt, and loads code.
    everyone = job.trainers + job.rollouts
    for process in everyone:
        process.run(_reset_peak)
    assert job.sync(weights, receive=drop) == [count * nbytes] * 2
    peaks = [process.run(lambda it: _status("VmHWM") - it.resident) for process in everyone]
    # A weight that is larger than the bucket must still exist whole, once.
    allowed = bucket + (nbytes if nbytes > bucket else 0)
    assert all(nbytes / 2 < peak <= allowed for peak in peaks), peaks


def test_syncs_leave_no_thread_descriptor_or_buffer_behind(job):
    def usage(process):
        found = psutil.Process(process.pid)
        rings = [each.path for each in found.memory_maps() if "meshrdma" in each.path]
        return found.num_threads(), found.num_fds(), [it for it in rings if "memfd" in it]

    job.start(1, 2)
    everyone = job.trainers + job.rollouts
    job.sync(partial(model, 0))
    before = [usage(process) for process in everyone]
    for seed in range(5):
        job.sync(partial(model, seed))
    for process, (threads, descriptors, _) in zip(everyone, before, strict=True):
        eventually(lambda it=process, most=threads: usage(it)[0] <= most)
        assert usage(process)[1] <= descriptors
        assert usage(process)[2] == []


def test_two_hosts_need_no_setting(job):
    with Network() as network:
        job.trainers.append(add_engine(network.wired_host(), is_master=True))
        job.rollouts += [add_engine(network.wired_host()) for _ in range(2)]
        assert job.sync(partial(model, 0)) == [digests(model(0))] * 2


def test_a_made_up_token_is_each_workers_own_and_is_never_shown(job):
    job.start(1, 1)
    one, other = job.connect()
    assert one.token != other.token
    assert one.token not in repr(one)


def test_the_users_token_never_travels(job):
    job.start(1, 1, environment={"MESHRDMA_TOKEN": "the-users-own"})
    assert b"the-users-own" not in pickle.dumps(job.connect())
    assert job.sync(partial(model, 0)) == [digests(model(0))]

    job.rollouts[0] = job.worker(environment={"MESHRDMA_TOKEN": "another"})
    with pytest.raises(AuthError, match="token"):
        job.connect()
    job.rollouts[0] = job.worker()
    with pytest.raises(AuthError, match="set it on every node"):
        job.connect()


@pytest.mark.parametrize(
    "options", [{"bucket_size": 0}, {"timeout": 0}, {"timeout": "1"}, {"device": "meta"}], ids=str
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        CheckpointEngineRegistry.new("meshrdma", **{"bucket_size": MIB} | options)


def test_calls_out_of_order_are_refused(job):
    engine = CheckpointEngineRegistry.new("meshrdma", bucket_size=MIB)
    assert isinstance(engine, CheckpointEngine)
    with pytest.raises(RuntimeError, match="call prepare"):
        engine.init_process_group(place=None)
    with pytest.raises(RuntimeError, match="call prepare"):
        asyncio.run(engine.send_weights([]))
    with pytest.raises(ValueError, match="from every rollout worker"):
        engine.build_topology(1, 1, [])
    job.start(1, 1)
    job.connect()
    with pytest.raises(RuntimeError, match="only a rollout worker"):
        job.trainers[0].run(receive)
