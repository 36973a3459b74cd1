"""A server on a thread of its own."""

import asyncio
import os
import threading
from concurrent.futures import Future
from typing import Self

from ctrlplane._server.run import serving
from ctrlplane._server.settings import Settings


class ServerThread:
    """A running control plane, at `url`. A context manager."""

    def __init__(self, settings: Settings) -> None:
        self._pid = os.getpid()
        self._stop: Future[None] = Future()
        self._stop_lock = threading.Lock()
        started: Future[str] = Future()
        # A daemon, so that a program that never closes it still exits.
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve(settings, started)),
            name="ctrlplane",
            daemon=True,
        )
        self._thread.start()
        try:
            self._url = started.result()
        except BaseException:
            self.close()
            raise

    @property
    def url(self) -> str:
        return self._url

    def close(self) -> None:
        """Stop serving and free the port. Harmless when repeated, or in a forked child."""
        if self._pid != os.getpid():
            return
        with self._stop_lock:
            if not self._stop.done():
                self._stop.set_result(None)
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<control plane at {self._url}>"

    async def _serve(self, settings: Settings, started: Future[str]) -> None:
        try:
            async with serving(settings) as url:
                started.set_result(url)
                await asyncio.wrap_future(self._stop)
        except BaseException as error:
            if started.done():
                raise
            started.set_exception(error)
