"""How a server is to run."""

import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from ctrlplane._schema.arguments import check_name, check_token
from ctrlplane._schema.limits import MAX_LEASE_SECONDS, MIN_LEASE_SECONDS
from ctrlplane._schema.protocol import DEFAULT_KEEP_SECONDS, DEFAULT_LEASE_SECONDS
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

    def __post_init__(self) -> None:
        self.host = check_name("host", self.host).removeprefix("[").removesuffix("]")
        self.token = check_token(self.token)
        if not isinstance(self.port, int):
            raise TypeError(f"port must be an int, not {type(self.port).__name__}")
        if not 0 <= self.port <= 65535:
            raise ValueError(f"port must be from 0 to 65535, but is {self.port}")
        if not MIN_LEASE_SECONDS <= self.lease <= MAX_LEASE_SECONDS:
            raise ValueError(
                f"the lease must be from {MIN_LEASE_SECONDS:g} to {MAX_LEASE_SECONDS:g} seconds, "
                f"but is {self.lease:g}"
            )
        if not self.keep_finished > 0:
            raise ValueError(f"--keep-finished must be above 0, but is {self.keep_finished:g}")
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("--tls-cert and --tls-key go together; pass both or neither")

    def tls_context(self) -> ssl.SSLContext | None:
        if self.tls_cert is None:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.tls_cert, self.tls_key)
        except OSError as error:
            raise ValueError(
                f"cannot load {self.tls_cert} and {self.tls_key} as a PEM certificate and its "
                f"key: {error}"
            ) from error
        return context


def default_store(port: int) -> str:
    """A file named by the port. No agent could find a random port again, so that needs none."""
    if port == 0:
        return MEMORY_URL
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    if not state.is_absolute():  # the XDG specification says to ignore such a value
        state = Path.home() / ".local" / "state"
    return f"sqlite:///{state / 'meshrdma' / f'ctrlplane-{port}.db'}"
