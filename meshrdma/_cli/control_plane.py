"""The control plane that a command's agents join."""

import contextlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import ctrlplane
import meshrdma
from meshrdma._base.network import is_loopback


@dataclass(frozen=True)
class ControlPlaneOptions:
    """The values of `--url`, `--scope` and `--token`, with which it starts agents and clients."""

    url: str | None = None
    scope: str | None = None
    token: str | None = field(default=None, repr=False)
    host: str | None = None  # where its agents listen

    def agent(
        self, alias: str | None = None, transport: str | None = None, **options: Any
    ) -> meshrdma.PeerAgent:
        return meshrdma.start_peer_agent(
            self.url,
            alias,
            scope=self.scope,
            token=self.token,
            transports=None if transport is None else [transport],
            **{"host": self.host, **options},
        )

    def client(self) -> ctrlplane.Client:
        return ctrlplane.Client(self.url, self.scope, self.token)


@contextlib.contextmanager
def private_control_plane(host: str = "127.0.0.1") -> Iterator[ControlPlaneOptions]:
    """Run an embedded control plane, with a token that keeps the host's other users out."""
    token = secrets.token_hex(16)
    with ctrlplane.embedded(host, token=token) as ctrl:
        yield ControlPlaneOptions(ctrl.url, token=token, host=host if is_loopback(host) else None)
