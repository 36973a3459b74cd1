"""Runs a control plane on a background thread of the calling process.

`import ctrlplane` loads this module. It imports asyncio and the rest of the server only when a
server starts, so that clients do not pay for loading them.
"""

import contextlib
import os
import threading
from concurrent.futures import Future, InvalidStateError
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from ctrlplane._server.settings import Settings


class ServerThread:
    """A running control plane, at `url`. A context manager."""

    def __init__(self, settings: "Settings") -> None:
        import asyncio

        from ctrlplane._server.run import serving

        async def serve() -> None:
            try:
                async with serving(settings) as url:
                    started.set_result(url)
                    await asyncio.wrap_future(self._stop)
            except BaseException as error:
                if started.done():
                    raise
                started.set_exception(error)

        def run() -> None:
            # The server's TLS needs asyncio's own loop, whichever the program has made the default.
            with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
                runner.run(serve())

        self._pid = os.getpid()
        self._stop: Future[None] = Future()
        started: Future[str] = Future()
        # The thread is a daemon, so that a program that never closes the server still exits.
        self._thread = threading.Thread(target=run, name="ctrlplane", daemon=True)
        self._thread.start()
        try:
            self.url = started.result()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Stop serving and free the port. Harmless when repeated, or in a forked child."""
        if self._pid != os.getpid():
            return
        with contextlib.suppress(InvalidStateError):  # An earlier call has set it.
            self._stop.set_result(None)
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<control plane at {self.url}>"


def embedded(host: str = "127.0.0.1", port: int = 0, *, token: str | None = None) -> ServerThread:
    """Start a control plane on a background thread, with its state in memory.

    It is serving at `.url` when this returns. Stop it with `.close()`, or use it in a `with` block.
    Port 0 picks a free port. A host other than loopback needs a token, or this raises `ValueError`.
    Its URL is then https://, and clients know the server by that token. An address that cannot be
    bound raises `ControlPlaneError`.

    Example:
        >>> with ctrlplane.embedded() as own, meshrdma.start_peer_agent(own.url, "a") as alone:
        ...     alone.list_agents()
        ['a']
    """
    from ctrlplane._server.settings import Settings

    return ServerThread(Settings(host=host, port=port, token=token))
