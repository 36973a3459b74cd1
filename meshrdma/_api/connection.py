"""`Connection`, the public view of the link to one alias."""

from typing import Literal, Self

from ctrlplane._schema.arguments import check_seconds
from meshrdma._links.link import Link
from meshrdma._runtime.runtime import Runtime


class Connection:
    """A view of the connection to one alias, across its links and that peer's restarts.

    It comes from `PeerAgent.connect_to`. Any thread may use it.
    """

    def __init__(self, runtime: Runtime, alias: str) -> None:
        self._runtime = runtime
        self._alias = alias

    @property
    def peer_alias(self) -> str:
        return self._alias

    @property
    def state(self) -> Literal["connecting", "connected", "failed", "disconnected"]:
        """How it stands. "failed" means that trying again will not help; `wait` says why."""
        reconciler = self._runtime.link_manager.reconcilers.get(self._alias)
        if reconciler is not None and reconciler.healthy_link is not None:
            return "connected"
        if reconciler is None or not reconciler.is_wanted:
            return "disconnected"
        return "failed" if reconciler.has_lasting_error else "connecting"

    @property
    def transport(self) -> str | None:
        """Which one is in use. Like the properties below, None or empty without a link."""
        return link.choice.transport if (link := self._link()) else None

    @property
    def passed_over(self) -> dict[str, str]:
        """For each transport that would have been better, why it is not in use."""
        return dict(link.choice.passed_over) if (link := self._link()) else {}

    @property
    def note(self) -> str | None:
        """What keeps the transport in use from its best, such as a pair of NICs that failed."""
        return link.choice.lanes.note if (link := self._link()) else None

    @property
    def rails(self) -> list[tuple[str, str]]:
        """Each pair of NICs that carries data: this agent's, then the peer's."""
        return list(link.choice.lanes.rails) if (link := self._link()) else []

    @property
    def local_nic(self) -> str | None:
        """This agent's end of the first rail."""
        return rails[0][0] if (rails := self.rails) else None

    @property
    def remote_nic(self) -> str | None:
        """The peer's end of the first rail."""
        return rails[0][1] if (rails := self.rails) else None

    def is_connected(self) -> bool:
        return self._link() is not None

    def wait(self, timeout: float | None = 60) -> Self:
        """Block until the link is up, and return this connection.

        Raises TransportUnavailable or AuthError as soon as that is certain. When `timeout` runs
        out, the error is both a PeerUnavailable and a TimeoutError, and the agent keeps trying.
        """
        seconds = None if timeout is None else check_seconds("timeout", timeout)
        self._runtime.check()
        if not self.is_connected():
            self._runtime.event_loop.call(
                self._runtime.link_manager.await_link(self._alias, seconds)
            )
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Connection) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self._runtime, self._alias))

    def __repr__(self) -> str:
        link = self._link()
        how = f" over {link.choice.transport}" if link else ""
        why = "".join(f"; not {name}: {reason}" for name, reason in self.passed_over.items())
        return f"<Connection to {self._alias!r}: {self.state}{how}{why}>"

    def _link(self) -> Link | None:
        reconciler = self._runtime.link_manager.reconcilers.get(self._alias)
        return reconciler.healthy_link if reconciler else None
