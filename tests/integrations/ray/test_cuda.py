"""Actors with GPUs: real ones with a real driver, and otherwise those of `torch_double`."""

import pytest
import ray
import torch
from ray.experimental import set_target_device_for_ref, set_target_for_ref

from tests.cuda import torch_double
from tests.cuda.torch_double import last_device
from tests.integrations.ray.actors import SECONDS, Actor, run

pytestmark = [pytest.mark.cuda, pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def actors():
    """Yield a sender and a receiver that have GPUs, and a receiver that has none."""
    ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=2**27)
    shown, hidden = (
        {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"},
        {"CUDA_VISIBLE_DEVICES": ""},
    )
    actors = [Actor.options(runtime_env={"env_vars": it}).remote() for it in (shown, shown, hidden)]
    for actor in actors[:2]:
        for options in ({}, {"concurrency_group": "_ray_system"}):
            call = actor.__ray_call__.options(**options)
            ray.get(call.remote(lambda _: torch_double.install_for_good()), timeout=SECONDS)
    yield actors
    ray.shutdown()


def numbers():
    large = torch.arange(90_000.0).view(300, 300)
    return [large, large.T, large[0, :5], large[1, :9], torch.arange(3)]


def compute(_):
    """Leave the kernels queued on a stream that no other waits for. The last tensor stays here."""
    with torch.cuda.stream(torch.cuda.Stream(last_device())):
        *moved, kept = numbers()
        return [*(it.to(last_device()) + 0 for it in moved), kept]


def devices_of(_, tensors):
    """Check the values, on a stream other than the one that has received them."""
    has_gpu = torch.cuda.is_available()
    with torch.cuda.stream(torch.cuda.Stream() if has_gpu else None):
        assert all(map(torch.equal, [it.cpu() for it in tensors], numbers()))
    return [str(it.device) for it in tensors]


def test_arguments_arrive_on_the_first_gpu_or_else_in_host_memory(actors):
    sender, receiver, without_gpu = actors
    sent = sender.send.remote(compute)
    assert run(receiver, devices_of, sent) == ["cuda:0"] * 4 + ["cpu"]
    assert run(without_gpu, devices_of, sent) == ["cpu"] * 5


@pytest.mark.parametrize("target", ["current", "device", "buffers"])
def test_get_fills_the_device_that_was_asked_for(actors, target):
    def get(it, sender):
        sent, device = sender.send.remote(compute), last_device()
        with torch.cuda.stream(torch.cuda.Stream(device if target == "current" else "cuda:0")):
            if target == "device":
                set_target_device_for_ref(sent, device)
            elif target == "buffers":
                buffers = [torch.ones(it.shape, dtype=it.dtype, device=device) for it in numbers()]
                set_target_for_ref(sent, buffers)
            received = ray.get(sent, timeout=SECONDS)
        return devices_of(it, received), device

    devices, wanted = run(actors[1], get, actors[0])
    assert devices == [wanted] * 4 + ["cpu" if target == "current" else wanted]
