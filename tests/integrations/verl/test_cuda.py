"""Syncs between GPUs: real ones with a real driver, and otherwise those of `torch_double`."""

import asyncio

import pytest
import torch

from tests.cuda import driver, torch_double
from tests.integrations.verl.support import KIB, add_engine, digest, digests, model
from tests.support.process import Process
from tests.support.waiting import eventually

pytestmark = pytest.mark.cuda


def _use_gpu(it, index):
    torch_double.install_for_good()
    it.gpu = torch.device("cuda", index % torch.cuda.device_count())
    torch.cuda.set_device(it.gpu)


def _leave_gpu(_):
    """Ray runs an async actor's methods on another thread than its constructor."""
    torch.cuda.set_device(0)


def start(job, gpus, **options):
    for index in gpus:
        job.callback((process := Process()).kill)
        process.run(_use_gpu, index, timeout=90)
        add_engine(process, 256 * KIB, **options).run(_leave_gpu)
        (job.rollouts if job.trainers else job.trainers).append(process)


def gather():
    """Make each weight on a stream that nobody else waits for, and overwrite it afterwards."""
    with torch.cuda.stream(torch.cuda.Stream()):
        for name, tensor in model(1):
            yield name, (on_gpu := tensor.detach().cuda())
            if on_gpu.is_contiguous():
                on_gpu.zero_()


def receive(it, global_steps):
    """Return the digests as another stream sees them, and whether all were on the worker's GPU."""

    async def consume():
        found, devices, stream = [], set(), torch.cuda.Stream(it.gpu)
        async for name, tensor in it.engine.receive_weights():
            devices.add(tensor.device)
            with torch.cuda.stream(stream):
                found.append(digest(name, tensor))
        return found, devices == {it.gpu}

    return asyncio.run(consume())


@pytest.mark.parametrize("transport", ["local", "tcp"])
def test_weights_pass_from_gpu_to_gpu(job, transport):
    # Of the stand-in's GPUs, the first two can be peers and the third cannot.
    start(job, [0, 1, 2], environment={"MESHRDMA_TRANSPORTS": transport})
    for _ in range(2):
        assert job.sync(gather, receive=receive) == [(digests(model(1)), True)] * 2


def test_the_ring_may_be_in_host_memory(job):
    start(job, [0, 1], device="cpu")
    assert job.sync(gather, receive=receive) == [(digests(model(1)), False)]


@pytest.mark.skipif(driver.IS_REAL, reason="only the stand-in counts")
def test_finalize_frees_the_ring_and_closes_the_neighbours_mapping(job):
    def held(_):
        return driver.count("allocations"), driver.count("imports")

    start(job, [0, 1])
    job.connect()
    assert job.trainers[0].run(held) == (1, 0)
    assert job.sync(lambda: [("w", torch.ones(0))], receive=receive)[0][1]
    trainer, rollout = job.trainers[0], job.rollouts[0]
    trainer.run(lambda _: torch.cuda.synchronize())
    eventually(lambda: trainer.run(held) == (0, 0) and not rollout.run(held)[1], "the release")
