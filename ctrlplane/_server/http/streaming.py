"""The server's end of a watch, which writes one line of JSON for each batch."""

import asyncio
import logging
import random

import msgspec
from aiohttp import web

from ctrlplane._schema.errors import ControlPlaneError
from ctrlplane._schema.protocol import Failure, WatchLine
from ctrlplane._server.services.watchers import Watcher

MEDIA_TYPE = "application/x-ndjson"

# These ask proxies to pass each line on at once, and not to buffer or compress the response.
_HEADERS = {
    "Content-Type": MEDIA_TYPE,
    "Cache-Control": "no-cache, no-transform",
    "X-Accel-Buffering": "no",
}
_LONGEST_SILENCE = 20.0  # Proxies end a response that is silent for 30 or 60 s.
_STUCK_READER_SECONDS = 60.0
_SMALL_BYTES = 4096  # A transport resumes writing before its buffer is this small.

_jitter = random.Random()  # An embedded server must not draw on its program's seeded generator.
_log = logging.getLogger("ctrlplane")


async def stream(
    request: web.Request, watcher: Watcher, *, everyone: bool, keep_alive: float
) -> web.StreamResponse:
    response = web.StreamResponse(headers=_HEADERS)
    try:
        await response.prepare(request)
        await _send(request, response, WatchLine(watcher.snapshot(everyone)))
        await _follow(request, response, watcher, min(keep_alive, _LONGEST_SILENCE))
    except (ConnectionError, TimeoutError) as error:
        _log.debug("the watch of %s broke: %r", watcher.agent_key, error)
        if request.transport is not None:
            request.transport.abort()
    return response


async def _follow(
    request: web.Request, response: web.StreamResponse, watcher: Watcher, keep_alive: float
) -> None:
    try:
        while True:
            # Without jitter, the watches that one change has woken would stay in step.
            batch = await watcher.next_batch(keep_alive * _jitter.uniform(0.8, 1.0))
            await _send(request, response, WatchLine(batch))
    except ControlPlaneError as error:
        await _send(request, response, WatchLine(failure=Failure.of(error)))


async def _send(request: web.Request, response: web.StreamResponse, line: WatchLine) -> None:
    data = msgspec.json.encode(line) + b"\n"
    # asyncio stalls to purge cancelled timers, so a write that cannot block gets none.
    transport = request.transport
    cannot_block = transport and transport.get_write_buffer_size() + len(data) < _SMALL_BYTES
    async with asyncio.timeout(None if cannot_block else _STUCK_READER_SECONDS):
        await response.write(data)
