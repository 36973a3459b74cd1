"""Where a command's agents meet: a control plane, a scope and a token."""

import contextlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field

import ctrlplane
import meshrdma


@dataclass(frozen=True)
class Venue:
    url: str | None = None
    scope: str | None = None
    token: str | None = field(default=None, repr=False)

    def agent(
        self, alias: str | None = None, transport: str | None = None, timeout: float = 30.0
    ) -> meshrdma.PeerAgent:
        return meshrdma.start_peer_agent(
            self.url,
            alias,
            scope=self.scope,
            token=self.token,
            transports=None if transport is None else [transport],
            timeout=timeout,
        )

    def client(self) -> ctrlplane.Client:
        return ctrlplane.Client(self.url, self.scope, self.token)


@contextlib.contextmanager
def private_venue(host: str = "127.0.0.1") -> Iterator[Venue]:
    """An embedded control plane, with a token that keeps the host's other users out."""
    token = secrets.token_hex(16)
    with ctrlplane.embedded(host, token=token) as ctrl:
        yield Venue(ctrl.url, token=token)
