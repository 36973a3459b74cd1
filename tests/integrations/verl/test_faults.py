"""A side that dies, freezes, raises or stays away gives the others an error."""

import asyncio
import os
import signal
import sys
from functools import partial

import pytest
from verl.checkpoint_engine import CheckpointEngineRegistry

from meshrdma import MeshError, PeerUnavailable, TransferTimeout
from tests.integrations.verl.support import KIB, digests, model, receive, send

WEIGHTS = partial(model, 0)


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def _raise():
    raise ZeroDivisionError


def _weights_until(fault):
    for name, tensor in WEIGHTS():
        if name == "mask":
            fault()
        yield name, tensor


def _receive_until(it, fault):
    receive(it, take=lambda name, tensor: fault() if name == "mask" else None)


def _expect(processes, error=PeerUnavailable, match="The peer is"):
    for process in processes:
        with pytest.raises(error, match=match):
            process.finish()


def _assert_that_the_next_sync_works(job):
    assert job.sync(partial(model, 1)) == [digests(model(1))] * len(job.rollouts)


@pytest.mark.parametrize("transport", ["local", "tcp"])
@pytest.mark.parametrize("victim", range(4))
@pytest.mark.parametrize("when", ["before", "during"])
def test_a_death_fails_the_others_and_the_next_sync_works(job, transport, victim, when):
    options = {"environment": {"MESHRDMA_TRANSPORTS": transport}}
    job.start(1, 3, **options)
    job.connect()
    trainer, chain = job.trainers[0], job.trainers + job.rollouts
    dead = chain.pop(victim)
    if when == "before":
        dead.kill()
    elif dead is trainer:
        dead.begin(send, partial(_weights_until, _die))
    else:
        dead.begin(_receive_until, _die)
    for process in chain:
        process.begin(*((send, WEIGHTS) if process is trainer else (receive,)))
    _expect(chain)

    if dead is trainer:
        job.trainers[0] = job.worker(is_master=True, **options)
    else:
        assert trainer.run(lambda it: it.has_drained)  # The other ranks would wait for it.
        job.rollouts.remove(dead)
    _assert_that_the_next_sync_works(job)


def test_a_trainer_that_raises_fails_the_workers(job):
    job.start(1, 2)
    job.connect()
    job.trainers[0].begin(send, partial(_weights_until, _raise))
    for rollout in job.rollouts:
        rollout.begin(receive)
    _expect(job.trainers, ZeroDivisionError, None)
    _expect(job.rollouts[:1], match="trainer rank 0")
    _expect(job.rollouts[1:], match="rollout worker 0")
    _assert_that_the_next_sync_works(job)


def test_a_consumer_that_raises_fails_the_others(job):
    job.start(1, 2)
    job.connect()
    job.trainers[0].begin(send, WEIGHTS)
    job.rollouts[0].begin(receive)
    job.rollouts[1].begin(_receive_until, _raise)
    _expect(job.rollouts[1:], ZeroDivisionError, None)
    _expect(job.rollouts[:1], match="rollout worker 1")
    _expect(job.trainers, match="rollout worker 0")
    _assert_that_the_next_sync_works(job)


def test_a_worker_that_never_receives_times_the_trainer_out(job):
    job.start(1, 1, timeout=2)
    job.connect()
    with pytest.raises(TransferTimeout, match=r"raise engine_kwargs\.meshrdma\.timeout"):
        job.trainers[0].run(send, WEIGHTS)
    _assert_that_the_next_sync_works(job)


@pytest.mark.parametrize("victim", ["trainer rank 0", "rollout worker 0"])
def test_a_frozen_side_fails_the_other_long_before_the_timeout(job, victim):
    job.start(1, 1, timeout=600)
    (trainer,), (rollout,) = job.trainers, job.rollouts
    for process in (trainer, rollout):
        process.run(lambda it: setattr(sys.modules[it.engine.__module__], "_SILENCE_SECONDS", 2))
    job.connect()
    if victim == "trainer rank 0":
        trainer.freeze()
        rollout.begin(receive)
        _expect([rollout], match=victim)
    else:
        rollout.freeze()
        trainer.begin(send, WEIGHTS)
        _expect([trainer], match=victim)


def test_calls_that_were_abandoned_do_not_disturb_the_next_sync():
    trainer, worker = engines = [CheckpointEngineRegistry.new("meshrdma", 64 * KIB) for _ in "tw"]

    def connect():
        topology = trainer.build_topology(1, 1, [engine.prepare() for engine in engines])
        for engine, columns in zip(engines, topology, strict=True):
            engine.init_process_group(**{key: column[0] for key, column in columns.items()})

    async def main():
        connect()
        old_send = asyncio.create_task(trainer.send_weights(WEIGHTS()))
        old_receive = worker.receive_weights()
        await anext(old_receive)
        connect()
        with pytest.raises(MeshError):
            await old_send
        await old_receive.aclose()
        send = asyncio.create_task(trainer.send_weights(model(1)))
        received = [weight async for weight in worker.receive_weights()]
        await send
        return received

    try:
        assert digests(asyncio.run(main())) == digests(model(1))
    finally:
        for engine in engines:
            engine.finalize()
