"""DLSlime's connection, and what its members mean for a `meshrdma.Connection`."""

from typing import Any, NoReturn, Self

import meshrdma
from meshrdma.integrations.dlslime import _bandwidth


class NoEndpoint(meshrdma.MeshError, AttributeError):
    """It is an AttributeError too, so that `hasattr(connection, "endpoint")` is False."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(
            "meshrdma has no raw endpoints; call read(), write(), send() and recv() on the agent, "
            "with the names of regions or with handles from agent.get_handle(name, peer_alias)"
        )


def conn_id(connection: meshrdma.Connection) -> str:
    """An agent has one connection to each peer, so the peer's alias identifies it."""
    return connection.peer_alias


def selection_reason(connection: meshrdma.Connection) -> str:
    requested = connection.requested
    if requested.pop("by") != "self":
        return "peer_selected"
    return "explicit_request" if any(requested.values()) else "best_available"


def sync_memory_regions(
    connection: meshrdma.Connection, timeout: float = 60.0
) -> meshrdma.Connection:
    """A linked peer is asked for a region at its first use, so only the link is needed."""
    if timeout <= 0:
        raise ValueError(f"timeout must be positive, not {timeout}")
    return connection.wait(timeout)


def endpoint(connection: meshrdma.Connection) -> NoReturn:
    raise NoEndpoint


def peer_endpoint_info(connection: meshrdma.Connection) -> NoReturn:
    raise NoEndpoint


class PeerConnection:
    """A `meshrdma.Connection`, which is `native`, with DLSlime's members beside its own."""

    def __init__(
        self, native: meshrdma.Connection, min_bw: str | None = None, ib_port: int = 1
    ) -> None:
        self.native, self._min_bw, self._ib_port = native, min_bw, ib_port

    @property
    def peer_alias(self) -> str:
        return self.native.peer_alias

    @property
    def conn_id(self) -> str:
        return conn_id(self.native)

    @property
    def state(self) -> str:
        return self.native.state

    @property
    def transport(self) -> str | None:
        return self.native.transport or self.native.requested["transport"]

    @property
    def selection_reason(self) -> str:
        return selection_reason(self.native)

    @property
    def local_nic(self) -> str | None:
        return self.native.local_nic or self.native.requested["local_device"]

    @property
    def remote_nic(self) -> str | None:
        return self.native.remote_nic or self.native.requested["peer_device"]

    @property
    def endpoint(self) -> NoReturn:
        raise NoEndpoint

    @property
    def peer_endpoint_info(self) -> NoReturn:
        raise NoEndpoint

    def wait(self, timeout: float = 60.0) -> Self:
        self.native.wait(timeout)
        if self._min_bw is not None:
            _bandwidth.check(self.native, self._min_bw, self._ib_port)
        return self

    def is_connected(self) -> bool:
        is_up = self.native.is_connected()
        if is_up and self._min_bw is not None:
            _bandwidth.check(self.native, self._min_bw, self._ib_port)
        return is_up

    def sync_memory_regions(self, timeout: float = 60.0) -> Self:
        sync_memory_regions(self.native, timeout)
        return self.wait(timeout)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "native"), name)

    def __eq__(self, other: object) -> bool:
        return self.native == getattr(other, "native", other)

    def __hash__(self) -> int:
        return hash(self.native)

    def __repr__(self) -> str:
        return repr(self.native)
