"""A control plane inside the calling process."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ctrlplane._server.thread import ServerThread


def embedded(host: str = "127.0.0.1", port: int = 0, *, token: str | None = None) -> "ServerThread":
    """Start a control plane in a background thread, with its state in memory.

    It is serving on return, at `.url`. Stop it with `.close()`, or use it as a context manager.
    Port 0 picks a free one. A host beyond loopback needs a token (ValueError); an address that
    cannot be bound is a ControlPlaneError.
    """
    # Imported here so that clients do not pay for loading the server.
    from ctrlplane._server.settings import Settings
    from ctrlplane._server.thread import ServerThread

    return ServerThread(Settings(host=host, port=port, token=token))
