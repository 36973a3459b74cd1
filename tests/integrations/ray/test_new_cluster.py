"""A driver that outlives its cluster, as a notebook does."""

import pytest
import ray
import torch

from tests.integrations.ray.actors import SECONDS, Actor


@pytest.mark.timeout(300)
def test_a_driver_gets_tensors_from_one_cluster_after_another():
    for _ in range(2):
        with ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=2**27):
            sender = Actor.remote()
            ref = sender.send.remote(lambda it: torch.arange(3))
            assert ray.get(ref, timeout=SECONDS).tolist() == [0, 1, 2]
