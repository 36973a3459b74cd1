"""`Connection`, the public view of the link to one alias."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Self

from ctrlplane._schema.arguments import check_seconds
from ctrlplane._schema.models import ConnectionSpec
from ctrlplane._schema.spelling import did_you_mean
from meshrdma._api.dlslime_forms import FromDlslime
from meshrdma._links.link import Link
from meshrdma._runtime.runtime import Runtime
from meshrdma._wireup import contacts


@dataclass(frozen=True)
class Connection:
    """The state of this agent's connection to one alias.

    It comes from `PeerAgent.connect_to`, and any thread may use it. It stays valid when the link
    underneath is replaced, and unless it was made from a contact, when the peer restarts. While
    there is no link, the properties that describe the link are None or empty.

    Example:
        >>> agent.connect_to("prefill").wait()
        <Connection to 'prefill': connected over local>
    """

    _runtime: Runtime
    _alias: str
    _run: str | None = field(default=None, compare=False)  # the run that its contact names

    @property
    def peer_alias(self) -> str:
        """The alias by which this agent knows the peer.

        The alias of a contact never comes to stand for another run. It is "ALIAS@RUN" where the
        peer's own alias could.

        Example:
            >>> agent.connect_to("prefill").peer_alias
            'prefill'
        """
        return self._alias

    @property
    def state(self) -> Literal["connecting", "connected", "failed", "disconnected"]:
        """One of "connecting", "connected", "failed" and "disconnected".

        "failed" means that trying again will not help, or that the peer is known by its contact
        and is gone. `wait` then raises the reason.

        Example:
            >>> agent.connect_to("not-started-yet").state
            'connecting'
        """
        if self._link() is not None:
            return "connected"
        manager = self._runtime.link_manager
        if self._alias in manager.declaring:
            return "connecting"
        reconciler, contact = (
            manager.reconcilers.get(self._alias),
            manager.contacts.get(self._alias),
        )
        if self._run is not None and contact is None:
            return "failed"
        if contact is not None and not contact.is_active and contact.spec is not None:
            return "failed"
        if reconciler is None or not reconciler.is_wanted:
            return "disconnected"
        return "failed" if reconciler.has_lasting_error else "connecting"

    @property
    def transport(self) -> str | None:
        """The transport in use: "local" for shared memory, "rdma" or "tcp".

        Example:
            >>> agent.connect_to("prefill").wait().transport
            'local'
        """
        return link.choice.transport if (link := self._link()) else None

    @property
    def requested(self) -> dict[str, str | None]:
        """What the connection was declared with: `transport`, `local_device` and `peer_device`.

        Each is what either side named, or None. `by` is "self" if this agent has declared the
        connection, "peer" if only the peer has, and otherwise None.

        Example:
            >>> agent.connect_to("prefill", transport="tcp").requested
            {'by': 'self', 'transport': 'tcp', 'local_device': None, 'peer_device': None}
        """

        def specs() -> tuple[ConnectionSpec | None, ConnectionSpec | None]:
            reconciler = self._runtime.link_manager.reconcilers.get(self._alias)
            return (reconciler.spec, reconciler.their_spec) if reconciler else (None, None)

        ours, theirs = self._runtime.read_locked(specs)
        by = "self" if ours else "peer" if theirs else None
        ours, theirs = ours or ConnectionSpec(), theirs or ConnectionSpec()
        return {
            "by": by,
            "transport": ours.transport or theirs.transport,
            "local_device": ours.local_device or theirs.peer_device,
            "peer_device": ours.peer_device or theirs.local_device,
        }

    @property
    def encryption(self) -> Literal["all", "control", "none"] | None:
        """What the link encrypts: "all", "control" or "none".

        "control" covers notifications, small messages and memory keys, but not the bytes that RDMA
        moves. By default a link over loopback or shared memory encrypts nothing.

        Example:
            >>> with meshrdma.start_peer_agent(ctrl.url, "safe", transports=["tcp"], encrypt=True):
            ...     agent.connect_to("safe").wait().encryption
            'all'
        """
        return link.encryption if (link := self._link()) else None

    @property
    def passed_over(self) -> dict[str, str]:
        """For each transport that would have been better, the reason why it is not in use.

        Example:
            >>> with meshrdma.start_peer_agent(ctrl.url, "plain", transports=["tcp"]):
            ...     "local" in agent.connect_to("plain").wait().passed_over
            True
        """
        return dict(link.choice.passed_over) if (link := self._link()) else {}

    @property
    def note(self) -> str | None:
        """What keeps the transport from its best speed, such as a NIC that has failed, or None.

        Example:
            >>> print(agent.connect_to("prefill", transport="tcp").wait().note)
            None
        """
        return link.note if (link := self._link()) else None

    @property
    def rails(self) -> list[tuple[str, str]]:
        """The rails, which are the pairs of NICs that carry data: this agent's, then the peer's.

        Example:
            >>> agent.connect_to("prefill", transport="tcp").wait().rails
            [('lo', 'lo')]
        """
        return list(link.choice.lanes.rails) if (link := self._link()) else []

    @property
    def local_nic(self) -> str | None:
        """This agent's NIC on the first rail.

        Example:
            >>> agent.connect_to("prefill", transport="tcp").wait().local_nic
            'lo'
        """
        return rails[0][0] if (rails := self.rails) else None

    @property
    def remote_nic(self) -> str | None:
        """The peer's NIC on the first rail.

        Example:
            >>> agent.connect_to("prefill", transport="tcp").wait().remote_nic
            'lo'
        """
        return rails[0][1] if (rails := self.rails) else None

    def is_connected(self) -> bool:
        """Return whether the link is up now.

        Example:
            >>> agent.connect_to("prefill").wait().is_connected()
            True
        """
        return self._link() is not None

    def wait(self, timeout: float | None = 60) -> Self:
        """Block until the link is up, and return this connection.

        It raises `TransportUnavailable` or `AuthError` as soon as that is certain, and
        `PeerUnavailable` as soon as a peer that is known by its contact is gone. If `timeout`
        seconds run out it raises `ConnectTimeout`, and the agent goes on trying.

        Example:
            >>> agent.connect_to("prefill").wait(timeout=10).state
            'connected'
        """
        seconds = None if timeout is None else check_seconds("timeout", timeout)
        self._runtime.check()
        if not self.is_connected():
            self._runtime.event_loop.call(
                self._runtime.link_manager.await_link(self._alias, self._run is not None, seconds)
            )
        return self

    conn_id = FromDlslime(is_property=True)
    selection_reason = FromDlslime(is_property=True)
    peer_endpoint_info = FromDlslime(is_property=True)
    endpoint = FromDlslime(is_property=True)
    sync_memory_regions = FromDlslime()

    def __repr__(self) -> str:
        link = self._link()
        how = f" over {link.choice.transport}" if link else ""
        why = "".join(f"; not {name}: {reason}" for name, reason in self.passed_over.items())
        return f"<Connection to {self._alias!r}: {self.state}{how}{why}>"

    def _link(self) -> Link | None:
        reconciler = self._runtime.link_manager.reconcilers.get(self._alias)
        link = reconciler.healthy_link if reconciler else None
        return link if link is not None and self._run in (None, link.peer.run_id) else None


def connect(
    runtime: Runtime, peer: object, spec: ConnectionSpec, check_alias: Callable[[object], str]
) -> Connection:
    """Declare a connection to an alias or a contact. Any thread may call this."""
    manager, event_loop = runtime.link_manager, runtime.event_loop
    if isinstance(peer, str) and peer.startswith(contacts.PREFIX):
        card = runtime.contacts.check(peer)
        alias = manager.declared_alias(card, spec) or event_loop.run(
            lambda: manager.declare_contact(card, spec)
        )
        return Connection(runtime, alias, card.run)
    alias = check_alias(peer)
    if not runtime.presence.has_control_plane and manager.contacts.get(alias) is None:
        raise ValueError(
            f"{alias!r} is neither a contact nor the alias of a peer that this agent knows; "
            "a direct agent needs the peer's `contact`"
            + did_you_mean(alias, runtime.link_manager.contacts.aliases)
        )
    manager.declare_soon(alias, spec)
    return Connection(runtime, alias)
