"""Trainer ranks and rollout workers in processes, driven in the order of verl's manager."""

import asyncio
import contextlib
import os

import torch
import xxhash
from verl.checkpoint_engine import CheckpointEngineRegistry

from meshrdma._cli import children
from tests.support.process import Process

# verl takes seconds to import, so the fork server does it once.
children.preload("pytest", "tests.support.process", "tests.faults.network", __name__)

KIB, MIB = 2**10, 2**20


def model(seed):
    """Yield weights of every awkward kind. Some are larger than a bucket of 64 KiB."""
    generator = torch.Generator().manual_seed(seed)

    def random(*shape):
        return torch.randn(shape, generator=generator)

    yield "odd", (random(7) * 50).to(torch.int8)
    yield "double", random(5, 3).double()
    yield "embedding", random(301, 257).bfloat16()
    yield "mask", random(3) > 0
    yield "complex", torch.complex(random(9), random(9)).cdouble().conj()
    yield "scalar", random()
    yield "empty", random(0, 4)
    yield "fp8", random(33, 5).to(torch.float8_e4m3fn)
    yield "parameter", torch.nn.Parameter(random(64, 64))
    yield "transposed", random(300, 200).T
    yield "long rows", random(2, 3, 9000)[:, :, ::2]
    yield "expanded", random(1).expand(5000)
    for index in range(50):
        yield f"layers.{index}.bias", random(index + 1).half()


def digest(name, tensor):
    plain = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    data = plain.view(-1).view(torch.uint8).numpy()
    return name, tensor.dtype, tuple(tensor.shape), xxhash.xxh3_64_hexdigest(data)


def digests(weights):
    return [digest(*weight) for weight in weights]


def send(it, make_weights, global_steps=None):
    """Leave in `it.has_drained` whether the engine has walked all the weights."""
    it.has_drained = False

    def weights():
        yield from make_weights()
        it.has_drained = True

    asyncio.run(it.engine.send_weights(weights(), global_steps=global_steps))


def receive(it, global_steps=None, take=digest):
    async def consume():
        weights = it.engine.receive_weights(global_steps=global_steps)
        return [take(*weight) async for weight in weights]

    return asyncio.run(consume())


def add_engine(process, bucket_size=64 * KIB, environment=(), **options):
    def add(it):
        os.environ.update(environment)
        it.engine = CheckpointEngineRegistry.new("meshrdma", bucket_size=bucket_size, **options)

    process.run(add, timeout=90)
    return process


class Job(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.trainers, self.rollouts = [], []

    def start(self, trainers, rollouts, **options):
        for _ in range(trainers):
            self.trainers.append(self.worker(is_master=not self.trainers, **options))
        self.rollouts += [self.worker(**options) for _ in range(rollouts)]

    def worker(self, **options):
        process = Process()
        self.callback(process.kill)
        return add_engine(process, **options)

    def connect(self):
        everyone = self.trainers + self.rollouts
        metadata = [each.run(lambda it: it.engine.prepare()) for each in everyone]
        topology = CheckpointEngineRegistry.get("meshrdma").build_topology(
            len(self.trainers), len(self.rollouts), metadata
        )
        for group, columns in zip((self.trainers, self.rollouts), topology, strict=True):
            assert all(len(column) == len(group) for column in columns.values())
            for rank, process in enumerate(group):
                row = {key: column[rank] for key, column in columns.items()}
                process.run(lambda it, row: it.engine.init_process_group(**row), row)
        return metadata

    def sync(self, make_weights, global_steps=None, receive=receive):
        """Return what each rollout worker has received."""
        self.connect()
        for trainer in self.trainers:
            trainer.begin(send, make_weights, global_steps)
        for rollout in self.rollouts:
            rollout.begin(receive, global_steps)
        results = []
        # Nobody waits for the others before it finalizes, which is harsher than verl.
        for process in self.trainers + self.rollouts:
            results.append(process.finish())
            process.run(lambda it: it.engine.finalize())
        return results[len(self.trainers) :]
