"""An actor that runs whatever a test hands it."""

import ray
from ray.experimental.rdt.util import get_tensor_transport_manager

import meshrdma.integrations.ray
from meshrdma._testing import Hooks

meshrdma.integrations.ray.register()

SECONDS = 100


@ray.remote(num_cpus=0)
class Actor:
    @ray.method(tensor_transport="meshrdma")
    def send(self, function, *args):
        return function(self, *args)

    def run(self, function, *args):
        return function(self, *args)


def run(actor, function, *args):
    return ray.get(actor.run.remote(function, *args), timeout=SECONDS)


def transport():
    return get_tensor_transport_manager("MESHRDMA")


def agent():
    """Return the agent of the calling process."""
    return transport()._agent.start().agent


def regions(it=None):
    """Return the names of the regions that objects have to themselves."""
    return [region.name for region in Hooks(agent()).regions() if region.name != "slots"]
