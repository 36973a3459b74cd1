"""The settings of a server, which are the flags of `ctrlplane serve`."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from ctrlplane._schema.addresses import canonical
from ctrlplane._schema.arguments import check_integer, check_name, check_seconds, check_token
from ctrlplane._schema.limits import MAX_LEASE_SECONDS, MIN_LEASE_SECONDS
from ctrlplane._schema.protocol import DEFAULT_KEEP_SECONDS, DEFAULT_LEASE_SECONDS
from ctrlplane._schema.tokens import grant_of
from ctrlplane._server.store import MEMORY_URL


@dataclass
class Settings:
    host: str = "127.0.0.1"
    port: int = 0
    store: str = MEMORY_URL
    token: str | None = field(default=None, repr=False)
    lease: float = DEFAULT_LEASE_SECONDS
    insecure: bool = False
    tls_cert: Path | None = None
    tls_key: Path | None = None
    keep_finished: float = DEFAULT_KEEP_SECONDS
    plain_http: bool = False

    def __post_init__(self) -> None:
        self.host = canonical(check_name("host", self.host))
        self.token = check_token(self.token)
        if grant := grant_of(self.token):
            raise ValueError(
                f"the token is for scope {grant.scope!r}, and a control plane cannot start with "
                "it; use the administrator's, from which it was made"
            )
        self.port = check_integer("port", self.port, 0, 65535)
        if not MIN_LEASE_SECONDS <= self.lease <= MAX_LEASE_SECONDS:
            raise ValueError(
                f"the lease must be from {MIN_LEASE_SECONDS:g} to {MAX_LEASE_SECONDS:g} seconds, "
                f"but is {self.lease:g}"
            )
        check_seconds("--keep-finished", self.keep_finished, allow_zero=False)
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("--tls-cert and --tls-key go together; pass both or neither")


def default_store(port: int) -> str:
    """Return the URL of a SQLite file that is named after the port.

    A server on a random port keeps its state in memory, since no agent could find it again after a
    restart.
    """
    if port == 0:
        return MEMORY_URL
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    if not state.is_absolute():  # The XDG specification says to ignore a relative path.
        state = Path.home() / ".local" / "state"
    return f"sqlite:///{state / 'meshrdma' / f'ctrlplane-{port}.db'}"
