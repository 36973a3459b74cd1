"""One-sided tensor transfers between processes, over RDMA, shared memory or TCP."""

from importlib.util import find_spec as _find_spec

if _find_spec("meshrdma._core") is None:
    raise ImportError(
        f"{__path__[0]} is meshrdma's source, which has no compiled core; run from another "
        "folder, or install it with `pip install -e .`"
    )

from meshrdma import weights
from meshrdma._agent import PeerAgent
from meshrdma._completions import wait
from meshrdma._connection import Connection
from meshrdma._core import LocalRegion, Notification, RemoteRegion, Transfer
from meshrdma._errors import (
    AccessDenied,
    AliasInUse,
    AuthError,
    ChecksumMismatch,
    ControlPlaneError,
    DeliveryError,
    InboxFull,
    MeshError,
    OutOfBounds,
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
from meshrdma._launch.start import start_rank_agent
from meshrdma._start import start_peer_agent
from meshrdma._tensors.remote import RemoteTensor, RemoteTensors

__all__ = [
    "AccessDenied",
    "AliasInUse",
    "AuthError",
    "ChecksumMismatch",
    "Command",
    "Connection",
    "ControlPlaneError",
    "DeliveryError",
    "InboxFull",
    "LocalRegion",
    "MeshError",
    "Notification",
    "OutOfBounds",
    "PeerAgent",
    "PeerUnavailable",
    "RegionNotFound",
    "RegistrationError",
    "RemoteRegion",
    "RemoteTensor",
    "RemoteTensors",
    "StaleRegion",
    "Transfer",
    "TransferCancelled",
    "TransferTimeout",
    "TransportUnavailable",
    "VersionUnavailable",
    "start_peer_agent",
    "start_rank_agent",
    "wait",
    "weights",
]
