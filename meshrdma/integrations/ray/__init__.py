"""A transport for Ray Direct Transport, with which actors read each other's tensors."""

import threading

import torch
from ray.experimental import register_tensor_transport
from ray.experimental.rdt.util import transport_manager_info

from meshrdma.integrations.ray._transport import NAME, MeshTransport

__all__ = ["register"]

_registering = threading.Lock()


def register() -> None:
    """Make `tensor_transport="meshrdma"` known to Ray. Calling it again does nothing.

    Call it before you define the actors' classes. Ray passes the transport on to the actors that
    this process creates.
    """
    with _registering:
        # Ray may have registered it here already, on behalf of this actor's creator.
        if NAME not in transport_manager_info:
            register_tensor_transport(NAME, ["cpu", "cuda"], MeshTransport, torch.Tensor)
