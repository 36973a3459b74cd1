"""Gradient workers as Ray actors. The model and its gradients travel by Ray Direct Transport, so
each process reads them straight from another's memory. Needs torch and ray."""

import ray
import torch
from torch import nn

import meshrdma.integrations.ray

WORKERS, STEPS, BATCHES = 2, 3, 4

meshrdma.integrations.ray.register()


def build():
    torch.set_num_threads(1)
    return nn.Sequential(nn.Linear(32, 128), nn.Tanh(), nn.Linear(128, 1))


def gradient(model, step, batch):
    inputs = torch.randn(64, 32, generator=torch.Generator().manual_seed(step * BATCHES + batch))
    loss = nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))
    return nn.utils.parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))


@ray.remote(num_cpus=1)
class Worker:
    def __init__(self):
        self.model = build()

    @ray.method(tensor_transport="meshrdma")
    def compute(self, state, step, batch):
        self.model.load_state_dict(state)
        return gradient(self.model, step, batch)


def main():
    ray.init(num_cpus=WORKERS, include_dashboard=False, logging_level="ERROR")
    model, workers = build(), [Worker.remote() for _ in range(WORKERS)]
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    gradients = torch.empty(BATCHES, len(flat))
    rows = list(gradients)
    for step in range(STEPS):
        state = ray.put(model.state_dict(), _tensor_transport="meshrdma")
        refs = [workers[it % WORKERS].compute.remote(state, step, it) for it in range(BATCHES)]
        for ref, row in zip(refs, rows, strict=True):
            ray.experimental.set_target_for_ref(ref, [row])
        ray.get(refs, timeout=300)  # Each gradient lands in its row.

        expected = torch.stack([gradient(model, step, batch) for batch in range(BATCHES)])
        torch.testing.assert_close(gradients, expected, rtol=0, atol=0)
        print(f"step {step}: verified {BATCHES} gradients from {WORKERS} workers")
        flat = flat - 0.01 * gradients.mean(0)
        nn.utils.vector_to_parameters(flat, model.parameters())
    ray.shutdown()


if __name__ == "__main__":
    main()
