"""Accepts TLS and plain HTTP on one port, and tells them apart by a connection's first byte."""

import asyncio
import logging
import socket
import weakref
from asyncio import sslproto
from collections.abc import Callable

from ctrlplane._server.tls import Contexts

_TLS_HANDSHAKE = b"\x16"
_FIRST_BYTE_SECONDS = 60.0
_RETRY_SECONDS = 1.0
# A handshake takes up to a few milliseconds, so a fleet that reconnects at once takes turns with
# the requests of those that are connected.
_HANDSHAKES_PER_TURN = 16

_log = logging.getLogger("ctrlplane")


class _Tls(sslproto.SSLProtocol):
    # Each connection has a buffer of this size. asyncio's 256 KiB would be 1 GiB for 2,000 agents.
    max_size = 16 * 1024


class Acceptor:
    def __init__(
        self, listener: socket.socket, http: Callable[[], asyncio.Protocol], tls: Contexts | None
    ) -> None:
        self._listener, self._http, self._tls = listener, http, tls
        self._loop = asyncio.get_running_loop()
        self._retry: asyncio.TimerHandle | None = None
        self._opening: dict[asyncio.Task[None], socket.socket] = {}
        self._transports: weakref.WeakSet[asyncio.Transport] = weakref.WeakSet()

    def start(self) -> None:
        self._listener.setblocking(False)
        self._loop.add_reader(self._listener, self._accept)

    def stop(self) -> None:
        """Take no more connections."""
        if self._retry is not None:
            self._retry.cancel()
        self._loop.remove_reader(self._listener)
        self._listener.close()
        for task in self._opening:
            task.cancel()

    async def drop_connections(self) -> None:
        """Close what is left, since a TLS connection would wait for its client's goodbye."""
        await asyncio.gather(*self._opening, return_exceptions=True)
        for transport in list(self._transports):
            if not transport.is_closing():
                transport.abort()
        await asyncio.sleep(0)  # The sockets close in the next turn.

    def _accept(self) -> None:
        for _ in range(socket.SOMAXCONN if self._tls is None else _HANDSHAKES_PER_TURN):
            try:
                sock, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:  # The process is short of descriptors or of memory.
                _log.error("cannot accept a connection: %s", error)
                self._loop.remove_reader(self._listener)
                self._retry = self._loop.call_later(_RETRY_SECONDS, self.start)
                return
            sock.setblocking(False)
            task = self._loop.create_task(self._open(sock))
            self._opening[task] = sock
            task.add_done_callback(self._finish)

    def _finish(self, task: asyncio.Task[None]) -> None:
        sock = self._opening.pop(task)
        if task.cancelled():
            sock.close()
        elif (error := task.exception()) is not None:
            sock.close()
            # A client that hangs up or stays silent is no fault of the server.
            is_usual = isinstance(error, ConnectionError | TimeoutError)
            level = logging.DEBUG if is_usual else logging.ERROR
            _log.log(level, "cannot open a connection", exc_info=error)

    async def _open(self, sock: socket.socket) -> None:
        protocol: asyncio.BaseProtocol
        if self._tls is not None and await self._first_byte(sock) == _TLS_HANDSHAKE:
            context = self._tls(sock.getsockname()[0])
            protocol = _Tls(self._loop, self._http(), context, None, server_side=True)  # type: ignore[arg-type]
        else:
            protocol = self._http()
        transport, _ = await self._loop.connect_accepted_socket(lambda: protocol, sock)
        self._transports.add(transport)

    async def _first_byte(self, sock: socket.socket) -> bytes:
        is_readable = asyncio.Event()
        self._loop.add_reader(sock, is_readable.set)
        try:
            async with asyncio.timeout(_FIRST_BYTE_SECONDS):
                await is_readable.wait()
        finally:
            self._loop.remove_reader(sock)
        return sock.recv(1, socket.MSG_PEEK)
