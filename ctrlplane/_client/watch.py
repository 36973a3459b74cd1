"""The client's end of a watch, which is a streaming response that tells an agent of changes."""

import logging
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Self

from ctrlplane._client.http.endpoint import REPLICA_ERRORS, Endpoint
from ctrlplane._client.http.pool import Pool
from ctrlplane._client.http.sockets import Sockets
from ctrlplane._schema.errors import Unreachable
from ctrlplane._schema.models import WatchBatch
from ctrlplane._schema.protocol import WatchLine, WatchRequest

_READ_BYTES = 64 * 1024

_log = logging.getLogger("ctrlplane")


class Watch:
    """An iterator over a snapshot and then batches of changes, on a connection of its own.

    Only one thread may iterate, and the request is sent when it starts. Iteration raises LeaseLost,
    Replaced or Unreachable, and ends normally only after `close`.
    """

    def __init__(
        self,
        pool: Pool,
        begin: Callable[[], tuple[WatchRequest, float]],
        timeout: float,
    ) -> None:
        """`begin` returns the request, and the longest time that a healthy server stays silent."""
        self._sockets = Sockets()
        self._pid = os.getpid()
        self._batches = _batches(pool, self._sockets, begin, timeout)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> WatchBatch:
        return next(self._batches)

    def close(self) -> None:
        """End the iteration. Any thread may call this, at any time and more than once."""
        if self._pid == os.getpid():
            self._sockets.interrupt()

    def descriptors(self) -> list[int]:
        return self._sockets.descriptors()


# This is not a method, so that there is no reference cycle and dropping a Watch closes its socket.
def _batches(
    pool: Pool,
    sockets: Sockets,
    begin: Callable[[], tuple[WatchRequest, float]],
    timeout: float,
) -> Generator[WatchBatch, None, None]:
    if sockets.interrupted:
        return
    endpoint = pool.endpoint
    body, read_timeout = begin()
    request = endpoint.request("/v1/watch", body, timeout)
    has_begun = False
    try:
        with (
            closing(endpoint.connection(sockets)) as connection,
            connection.send(request) as response,
        ):
            endpoint.check(response)
            connection.set_timeout(read_timeout)
            for text in _lines(iter(lambda: response.read1(_READ_BYTES), b"")):
                if sockets.interrupted:
                    return
                line, has_begun = endpoint.decode(text, WatchLine), True
                endpoint.silent_watches = 0
                if line.failure is not None:
                    raise line.failure.exception()
                if line.batch is not None:
                    yield line.batch
        raise Unreachable(f"the control plane at {endpoint.url} ended the watch; watch again")
    except REPLICA_ERRORS as error:
        if not sockets.interrupted:
            if isinstance(error, TimeoutError) and not has_begun:
                _note_silent_watch(endpoint)
            pool.move_on(endpoint)
            endpoint.raise_explained(error)


def _note_silent_watch(endpoint: Endpoint) -> None:
    """Warn once, since every other request works and the agent would seem to be well."""
    endpoint.silent_watches += 1
    if endpoint.silent_watches == 1:
        _log.warning(
            "a watch at %s does not begin, so this agent hears of no peers or commands; unless the "
            "server is frozen, a proxy buffers responses, which in nginx is proxy_buffering",
            endpoint.url,
        )


def _lines(chunks: Iterable[bytes]) -> Iterator[bytearray]:
    line = bytearray()
    for chunk in chunks:
        *endings, rest = chunk.split(b"\n")
        for ending in endings:
            yield line + ending
            line.clear()
        line += rest
