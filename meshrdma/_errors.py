"""The public errors. The C binding imports this module by name, and raises them too."""


class MeshError(RuntimeError):
    """The base class of meshrdma's errors. A wrong argument is a `TypeError` or `ValueError`
    instead.

    An agent raises it directly once it is shut down, or in a child process that inherited it.

    Example:
        >>> agent.shutdown()
        >>> agent.list_agents()
        Traceback (most recent call last):
        meshrdma.MeshError: the agent has been shut down
    """


class ControlPlaneError(MeshError):
    """The control plane could not be reached, or it refused a request.

    Example:
        >>> ctrl.close()
        >>> meshrdma.start_peer_agent(ctrl.url, timeout=0.1)
        Traceback (most recent call last):
        meshrdma.ControlPlaneError: ...
    """


class AuthError(MeshError):
    """The control plane or a peer did not accept this agent's token.

    Example:
        >>> with ctrlplane.embedded(token="secret") as guarded:
        ...     meshrdma.start_peer_agent(guarded.url, token="wrong")
        Traceback (most recent call last):
        meshrdma.AuthError: ...
    """


class AliasInUse(MeshError):
    """Another live agent holds the alias, or has taken it from this agent.

    Example:
        >>> meshrdma.start_peer_agent(ctrl.url, "prefill")
        Traceback (most recent call last):
        meshrdma.AliasInUse: ...
    """


class PeerUnavailable(MeshError):
    """The peer has exited, is silent, cannot be reached, or has disconnected this agent.

    Example:
        >>> kv = agent.remote("prefill", "kv")
        >>> agent.disconnect("prefill")
        >>> kv.read().wait()
        Traceback (most recent call last):
        meshrdma.PeerUnavailable: ...
    """


class TransportUnavailable(MeshError):
    """No allowed transport works on this host, or between this agent and the peer.

    The message gives the reason for each transport.

    Example:
        >>> with meshrdma.start_peer_agent(ctrl.url, transports=["tcp"]) as plain:
        ...     plain.connect_to("prefill", transport="local")
        Traceback (most recent call last):
        meshrdma.TransportUnavailable: ...
    """


class RegionNotFound(MeshError):
    """Nothing is registered under that name.

    Example:
        >>> agent.remote("prefill", "absent")
        Traceback (most recent call last):
        meshrdma.RegionNotFound: ...
    """


class StaleRegion(MeshError):
    """The handle's registration has ended, or its owner has restarted.

    Example:
        >>> kv = agent.remote("prefill", "kv")
        >>> _ = other.unregister_memory_region("kv")
        >>> kv.read().wait()
        Traceback (most recent call last):
        meshrdma.StaleRegion: ...
    """


class OutOfBounds(MeshError):
    """A range does not fit in its region, or a message in its buffer. No byte has moved.

    Example:
        >>> _ = agent.register_tensor("kv", np.zeros(100))
        >>> agent.read("prefill", [("kv", 0, 0, 800)])
        Traceback (most recent call last):
        meshrdma.OutOfBounds: ...
    """


class AccessDenied(MeshError):
    """The region does not allow that operation. No byte has moved.

    Example:
        >>> _ = other.register_tensor("constant", np.zeros(2), access="r")
        >>> agent.remote("prefill", "constant").write(np.ones(2))
        Traceback (most recent call last):
        meshrdma.AccessDenied: ...
    """


class RegistrationError(MeshError):
    """The memory cannot be registered with the agent.

    Example:
        >>> agent.register_tensor("objects", np.array([None]))
        Traceback (most recent call last):
        meshrdma.RegistrationError: ...
    """


class LeaseExpired(MeshError):
    """The lease has run out or been revoked, or the peer never gave it.

    The bytes that a failed read has left in its buffer must not be used.

    Example:
        >>> (lease := other.lend(30)).revoke()
        >>> agent.remote("prefill", "kv").read(lease=lease.id).wait()
        Traceback (most recent call last):
        meshrdma.LeaseExpired: ...
    """


class TransferCancelled(MeshError):
    """The transfer was cancelled. Some of its bytes may have moved.

    Example:
        >>> _ = (transfer := agent.next_notification()).cancel()
        >>> transfer.wait()
        Traceback (most recent call last):
        meshrdma.TransferCancelled: ...
    """


class TransferTimeout(TransferCancelled, TimeoutError):
    """The transfer was cancelled because its `timeout` ran out.

    Example:
        >>> agent.next_notification(timeout=0.01).wait()
        Traceback (most recent call last):
        meshrdma.TransferTimeout: ...
    """


class InboxFull(MeshError):
    """The peer refused a notification, immediate or message, because it holds too many unread.

    Example:
        >>> try:
        ...     agent.notify("prefill", b"ready").wait()
        ... except meshrdma.InboxFull:
        ...     print("send it again later")
    """


class DeliveryError(MeshError):
    """The agent has shut down, and some of its writes, sends or notifications were not delivered.

    The attribute `undelivered` counts them by the peer's alias.

    Example:
        >>> sender = meshrdma.start_peer_agent(ctrl.url, timeout=0.2)
        >>> _ = sender.notify("never-started", b"ready")
        >>> try:
        ...     sender.shutdown()
        ... except meshrdma.DeliveryError as error:
        ...     print(error.undelivered)
        {'never-started': 1}
    """

    undelivered: dict[str, int]


class VersionUnavailable(MeshError):
    """That version of the weights is not published, or no agent serves it any more.

    If a wait for the version ran out of time, the error is also a `TimeoutError`.

    Example:
        >>> weights.pull(agent, "policy", version=0)
        Traceback (most recent call last):
        meshrdma.VersionUnavailable: ...
    """


class ChecksumMismatch(MeshError):
    """A verified pull received other bytes than the ones that were published.

    Example:
        >>> try:
        ...     pulled = weights.pull(agent, "policy", verify=True)
        ... except meshrdma.ChecksumMismatch:
        ...     print("do not use these weights")
    """


class OutOfResources(MeshError):
    """A process lacks threads, descriptors or memory, which may pass.

    Example:
        >>> try:
        ...     scratch = agent.empty("scratch", 1024, "uint8")
        ... except meshrdma.OutOfResources:
        ...     print("try again later")
    """


class VersionTimeout(VersionUnavailable, TimeoutError):
    """A wait for a version ran out of time. Callers catch it by either base class."""


class ConnectTimeout(PeerUnavailable, TimeoutError):
    """No link came up in time, in `Connection.wait` or on the first use of a peer.

    Example:
        >>> agent.connect_to("not-started-yet").wait(timeout=0.01)
        Traceback (most recent call last):
        meshrdma.ConnectTimeout: ...
    """
