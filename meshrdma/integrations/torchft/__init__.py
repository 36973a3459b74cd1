"""A `CheckpointTransport` with which torchft heals a replica from a live one."""

from meshrdma.integrations.torchft._transport import MeshTransport

__all__ = ["MeshTransport"]
