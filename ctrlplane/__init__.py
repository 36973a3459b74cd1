"""The control plane of meshrdma. It records the agents, their regions, links and commands."""

from ctrlplane._client.client import Client
from ctrlplane._client.job import Job
from ctrlplane._client.scoped_token import scoped_token
from ctrlplane._schema.errors import CommandFailed, ControlPlaneError
from ctrlplane._server.embedded import embedded

__all__ = ["Client", "CommandFailed", "ControlPlaneError", "Job", "embedded", "scoped_token"]
