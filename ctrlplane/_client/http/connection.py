"""One keep-alive HTTP connection, on a socket that another thread can interrupt."""

import contextlib
import http.client
import io
import select
import socket
import ssl
import time
from typing import Any, NamedTuple

from ctrlplane._client.http.dialler import Dialler
from ctrlplane._client.http.sockets import Sockets, is_ready

# This is below the limits of the server and of the usual proxies, so that none of them closes a
# connection as we reuse it.
_IDLE_SECONDS = 25.0


class Request(NamedTuple):
    method: str
    target: str
    body: bytes | None
    headers: dict[str, bytes]
    timeout: float  # in seconds, for connecting and for each read or write


class Connection:
    """Opens its socket on its first request. One thread at a time may use it."""

    def __init__(self, sockets: Sockets, dialler: Dialler) -> None:
        self._sockets, self._dialler = sockets, dialler
        self._http = http.client.HTTPConnection(dialler.target.host, dialler.target.port)
        self._socket: socket.socket | None = None
        self._used_at = 0.0

    def send(self, request: Request) -> http.client.HTTPResponse:
        """Return the response once its headers have come. Raises OSError or HTTPException."""
        if self._socket is None:
            self._socket = self._dialler.dial(self._sockets, request.timeout)
        self.set_timeout(request.timeout)
        stream = self._http.sock = _Stream(self._socket)
        self._http.request(request.method, request.target, request.body, request.headers)
        # A proxy may refuse a body and hang up before it has all of it. Reading then yields either
        # its answer or the error.
        with contextlib.suppress(BrokenPipeError, ConnectionResetError, ssl.SSLEOFError):
            self._socket.sendall(b"".join(stream.written))
        stream.written.clear()
        response = self._http.getresponse()
        self._used_at = time.monotonic()
        return response

    def set_timeout(self, timeout: float) -> None:
        # Setting the timeout costs a system call.
        if self._socket is not None and timeout != self._socket.gettimeout():
            self._socket.settimeout(timeout)

    def is_reusable(self) -> bool:
        """Return whether a connection whose last response was read whole can take another."""
        if self._socket is None or self._http.sock is None:
            return False
        is_fresh = time.monotonic() - self._used_at < _IDLE_SECONDS
        # An idle socket becomes readable when the server closes it.
        return is_fresh and not is_ready(self._socket, select.POLLIN, 0)

    def close(self) -> None:
        if self._socket is not None:
            self._sockets.release(self._socket)


class _Stream(io.RawIOBase):
    """The part of a socket that http.client uses. Only `Connection.close` closes the socket.

    Writes are only collected, so that a request's head and body share a packet.
    """

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self.written: list[bytes] = []

    def sendall(self, data: bytes) -> None:
        self.written.append(data)

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(_Stream(self._socket))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._socket.recv_into(buffer)
