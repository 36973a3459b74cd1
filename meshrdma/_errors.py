"""The public errors. The C binding imports this module by name, and raises them too."""


class MeshError(RuntimeError):
    """The base of all errors here. Raised itself for an agent that is shut down or inherited."""


class ControlPlaneError(MeshError):
    """The control plane could not be reached, or refused a request."""


class AuthError(MeshError):
    """The control plane or a peer did not accept this agent's token."""


class AliasInUse(MeshError):
    """Another live agent holds the alias."""


class PeerUnavailable(MeshError):
    """The peer has exited, is silent, cannot be reached or has disconnected this agent."""


class TransportUnavailable(MeshError):
    """No allowed transport works, here or between this agent and the peer."""


class RegionNotFound(MeshError):
    """Nothing is registered under that name."""


class StaleRegion(MeshError):
    """The handle's registration has ended, or its owner has restarted."""


class OutOfBounds(MeshError):
    """A range does not fit in its region. No byte of the batch has moved."""


class AccessDenied(MeshError):
    """The region does not allow that operation."""


class RegistrationError(MeshError):
    """The memory cannot be registered, or cannot be pinned for a NIC."""


class TransferCancelled(MeshError):
    """The transfer was cancelled. Part of its bytes may have moved."""


class TransferTimeout(TransferCancelled, TimeoutError):
    """The transfer was cancelled because its `timeout` ran out. Callers catch it by either base."""


class InboxFull(MeshError):
    """The peer holds as many unread notifications, immediates or messages as it will."""


class DeliveryError(MeshError):
    """The agent has shut down, and some of its writes, sends or notifications were not delivered.

    `undelivered` counts them by the peer's alias.
    """

    undelivered: dict[str, int]


class VersionUnavailable(MeshError):
    """That version of the weights is not published."""


class ChecksumMismatch(MeshError):
    """The bytes that arrived are not the bytes that were published."""


class VersionTimeout(VersionUnavailable, TimeoutError):
    """A wait for a version ran out of time. Callers catch it by either base class."""


class ConnectTimeout(PeerUnavailable, TimeoutError):
    """A wait for a connection ran out. Callers catch it by either base."""
