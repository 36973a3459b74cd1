"""Gradient workers as Ray actors. Ray places them; they claim batches as commands, and the model
and its gradients travel over the mesh. Needs torch and ray."""

import os
import secrets

import ray
import torch
from torch import nn

import ctrlplane
import meshrdma
from meshrdma import weights

WORKERS, STEPS, BATCHES = 2, 3, 4


def build():
    torch.set_num_threads(1)
    return nn.Sequential(nn.Linear(32, 128), nn.Tanh(), nn.Linear(128, 1))


def gradient(model, step, batch):
    inputs = torch.randn(64, 32, generator=torch.Generator().manual_seed(step * BATCHES + batch))
    loss = nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))
    return nn.utils.parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))


@ray.remote(num_cpus=1)
class Worker:
    def __init__(self, url):
        self.model, self.version = build(), None
        self.agent = meshrdma.start_peer_agent(url)
        self.agent.on_command("gradient", self.compute)

    def compute(self, command):
        step, batch = command.args
        if self.version != step:
            self.version = weights.pull(self.agent, "model", into=self.model, version=step).version
        row = self.agent.remote("driver", "gradients")[batch]
        row.write(gradient(self.model, step, batch)).wait()

    def alias(self):
        return self.agent.alias


def main():
    # Ray sends arguments unencrypted, so the workers take the token from their environment. On a
    # cluster, set it on every node before `ray start`.
    token = os.environ.setdefault("MESHRDMA_TOKEN", secrets.token_hex(16))
    ray.init(num_cpus=WORKERS, include_dashboard=False, logging_level="ERROR")
    model = build()
    with (
        ctrlplane.embedded(token=token) as ctrl,  # On a cluster, also pass this node's address.
        ctrlplane.Client(ctrl.url) as client,
        meshrdma.start_peer_agent(ctrl.url, "driver") as agent,
    ):
        workers = [Worker.remote(ctrl.url) for _ in range(WORKERS)]
        ray.get([worker.alias.remote() for worker in workers], timeout=300)
        flat = nn.utils.parameters_to_vector(model.parameters()).detach()
        gradients = agent.empty("gradients", (BATCHES, len(flat)), torch.float32)
        for step in range(STEPS):
            weights.publish(agent, "model", model, version=step).wait()
            jobs = [client.submit("gradient", [step, batch], retries=1) for batch in range(BATCHES)]
            for job in jobs:
                job.result(timeout=300)

            expected = torch.stack([gradient(model, step, batch) for batch in range(BATCHES)])
            torch.testing.assert_close(gradients, expected, rtol=0, atol=0)
            count = len({job.agent for job in jobs})
            print(f"step {step}: verified {BATCHES} gradients from {count} workers")
            flat = flat - 0.01 * gradients.mean(0)
            nn.utils.vector_to_parameters(flat, model.parameters())
    ray.shutdown()


if __name__ == "__main__":
    main()
