"""The control plane of meshrdma: who exists, what they have registered, who wants to meet whom."""

from ctrlplane._client.client import Client
from ctrlplane._client.job import Job
from ctrlplane._schema.errors import CommandFailed, ControlPlaneError
from ctrlplane._server.embedded import embedded

__all__ = ["Client", "CommandFailed", "ControlPlaneError", "Job", "embedded"]
