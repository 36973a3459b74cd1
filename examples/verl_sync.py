"""verl's own manager and rollout workers sync weights through meshrdma, on Ray and on the CPU.

Two trainer ranks hold a small model, and two rollout workers receive it after each step. A stand-in
takes the place of the inference server. It needs verl: `make verl`, and then

    scripts/in-layer verl python examples/verl_sync.py
"""

import ray
import torch
from verl.checkpoint_engine import (
    CheckpointEngineManager,
    CheckpointEngineRegistry,
    CheckpointEngineWorker,
)
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.workers.config import CheckpointEngineConfig, RolloutConfig

# This is all that a verl job needs to say.
CONFIG = CheckpointEngineConfig(backend="meshrdma", update_weights_bucket_megabytes=1)


def checksum(weights):
    return {name: tensor.double().sum().item() for name, tensor in weights.items()}


class Trainer(Worker):
    """It uses the checkpoint engine as verl's ActorRolloutRefWorker does."""

    def __init__(self, config):
        super().__init__()
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Linear(512, 1024), torch.nn.Linear(1024, 8))
        self.engine = CheckpointEngineRegistry.new(
            config.backend,
            is_master=self.rank == 0,
            bucket_size=config.update_weights_bucket_megabytes << 20,
        )

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def train(self):
        self.model.zero_grad()
        self.model(torch.randn(4, 512)).square().mean().backward()
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter -= 0.01 * parameter.grad
        return checksum(self.model.state_dict())

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
    async def update_weights(self, global_steps=None, mode="auto"):
        await self.engine.send_weights(self.model.named_parameters(), global_steps=global_steps)

    @register(dispatch_mode=Dispatch.DP_COMPUTE, blocking=False)
    def execute_checkpoint_engine(self, method, *args, **kwargs):
        return getattr(self.engine, method)(*args, **kwargs)


class Server:
    """It stands in for the adapter that hands weights to vLLM or SGLang."""

    async def update_weights(self, weights, **options):
        self.weights = {name: tensor async for name, tensor in weights}


class Rollout(CheckpointEngineWorker):
    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def checksum(self):
        return checksum(self.server_adapter.weights)


class Replica:
    """It has no requests to pause and no KV cache to release."""

    def __init__(self, workers):
        self.workers = workers

    async def _do_nothing(self, **options):
        pass

    abort_all_requests = release_kv_cache = resume_kv_cache = resume_generation = _do_nothing


def start(size, worker_class, *args):
    pool = RayResourcePool([size], use_gpu=False, max_colocate_count=1)
    return RayWorkerGroup(pool, RayClassWithInitArgs(ray.remote(worker_class), *args))


def main():
    trainers = start(2, Trainer, CONFIG)
    rollouts = start(
        2, Rollout, RolloutConfig(name="vllm", checkpoint_engine=CONFIG), None, Server()
    )
    manager = CheckpointEngineManager(CONFIG, trainers, [Replica(rollouts.workers)])
    for step in range(3):
        trained = trainers.train()[0]
        manager.update_weights(global_steps=step)
        assert rollouts.checksum() == [trained] * 2
        print(f"step {step}: both rollout workers have the trainer's weights")


if __name__ == "__main__":
    with ray.init(address="local", num_cpus=5, include_dashboard=False):
        main()
