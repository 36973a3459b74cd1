"""One-sided tensor transfers between processes, over RDMA, shared memory or TCP."""

from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _find_spec("meshrdma._core") is None:
    raise ImportError(
        f"{__path__[0]} is meshrdma's source, which has no compiled core; run from another "
        "folder, or install it with `pip install -e .`"
    )

from meshrdma import weights
from meshrdma._api.agent import PeerAgent
from meshrdma._api.announcements import Announcements
from meshrdma._api.connection import Connection
from meshrdma._api.lease import Lease
from meshrdma._api.retention import Retention
from meshrdma._api.start import start_direct_agent, start_peer_agent
from meshrdma._core import LocalRegion, Notification, RemoteRegion, Transfer
from meshrdma._errors import (
    AccessDenied,
    AliasInUse,
    AuthError,
    ChecksumMismatch,
    ConnectTimeout,
    ControlPlaneError,
    DeliveryError,
    InboxFull,
    LeaseExpired,
    MeshError,
    OutOfBounds,
    OutOfResources,
    PeerUnavailable,
    RegionNotFound,
    RegistrationError,
    StaleRegion,
    TransferCancelled,
    TransferTimeout,
    TransportUnavailable,
    VersionUnavailable,
)
from meshrdma._fleet.commands import Command
from meshrdma._futures.completions import wait
from meshrdma._launch.start import start_rank_agent
from meshrdma._tensors.remote import RemoteTensor, RemoteTensors

__version__ = "0.1.0"

__all__ = [
    "AccessDenied",
    "AliasInUse",
    "Announcements",
    "AuthError",
    "ChecksumMismatch",
    "Command",
    "ConnectTimeout",
    "Connection",
    "ControlPlaneError",
    "DeliveryError",
    "InboxFull",
    "Lease",
    "LeaseExpired",
    "LocalRegion",
    "MeshError",
    "Notification",
    "OutOfBounds",
    "OutOfResources",
    "PeerAgent",
    "PeerUnavailable",
    "RegionNotFound",
    "RegistrationError",
    "RemoteRegion",
    "RemoteTensor",
    "RemoteTensors",
    "Retention",
    "StaleRegion",
    "Transfer",
    "TransferCancelled",
    "TransferTimeout",
    "TransportUnavailable",
    "VersionUnavailable",
    "__version__",
    "start_direct_agent",
    "start_peer_agent",
    "start_rank_agent",
    "wait",
    "weights",
]

if not _TYPE_CHECKING:  # A type checker would otherwise accept any name.

    def __getattr__(name: str) -> object:
        """Answer for the other names that a DLSlime program imports beside its agent."""
        if (
            name == "available_nic"
            or name.startswith("RDMA")
            or name.endswith(("Endpoint", "Pool"))
        ):
            return getattr(_import_module("meshrdma.integrations.dlslime"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
