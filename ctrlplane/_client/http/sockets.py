"""Sockets for the HTTP client that can be listed after a fork and woken from another thread.

httpx can do neither, so the client uses httpcore, the library beneath httpx, directly.
"""

import errno
import os
import select
import socket
import ssl
import threading
from collections.abc import Iterable
from typing import Any

import httpcore

_COALESCE_BYTES = 16 * 1024


class Sockets(httpcore.NetworkBackend):
    """An httpcore backend that tracks the sockets it opens. They raise plain OSErrors."""

    def __init__(self) -> None:
        # The lock keeps `interrupt` away from a descriptor that was just closed and may have been
        # reused. It is reentrant, since the garbage collector may finish an abandoned watch at any
        # point.
        self._lock = threading.RLock()
        self._open: dict[socket.socket, int] = {}  # The value is the pid that opened the socket.
        self.interrupted = False

    def descriptors(self) -> list[int]:
        """List the open descriptors. This takes no lock, so a forked child may call it."""
        return [fd for sock in self._open.copy() if (fd := sock.fileno()) >= 0]

    def interrupt(self) -> None:
        """Wake every thread that is blocked on one of these sockets, and refuse new ones."""
        with self._lock:
            self.interrupted = True
            for sock, pid in self._open.copy().items():
                if pid == os.getpid():
                    _shut_down(sock)

    def after_fork(self) -> None:
        """Replace the lock, since a thread that held it does not exist in a forked child."""
        self._lock = threading.RLock()

    def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[httpcore.SOCKET_OPTION] | None = None,
    ) -> httpcore.NetworkStream:
        failures = []
        for family, _, _, _, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
            try:
                return _Stream(self, self._connect(family, address, timeout))
            except OSError as failure:
                failures.append(failure)
        raise failures[0]

    def wrap(self, sock: socket.socket, context: ssl.SSLContext, name: str | None) -> ssl.SSLSocket:
        with self._lock:
            secure = context.wrap_socket(sock, server_hostname=name, do_handshake_on_connect=False)
            self._open[secure] = self._open.pop(sock)
        return secure

    def release(self, sock: socket.socket) -> None:
        with self._lock:
            sock.close()
            self._open.pop(sock, None)

    def _connect(self, family: int, address: Any, timeout: float | None) -> socket.socket:
        sock = socket.socket(family, socket.SOCK_STREAM)
        try:
            # The connect starts under the lock, because shutdown() aborts only one that is under
            # way.
            with self._lock:
                if self.interrupted:
                    raise ConnectionAbortedError("closed by the caller")
                self._open[sock] = os.getpid()
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sock.setblocking(False)
                code = sock.connect_ex(address)
            if code == errno.EINPROGRESS:
                if not _ready(sock, select.POLLOUT, timeout):
                    raise TimeoutError("timed out")
                code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if code:
                raise OSError(code, os.strerror(code))
        except BaseException:
            self.release(sock)
            raise
        return sock


class _Stream(httpcore.NetworkStream):
    def __init__(self, group: Sockets, sock: socket.socket) -> None:
        self._group = group
        self._sock = sock
        self._unsent = b""

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        self._set_timeout(timeout)
        self._flush()
        return self._sock.recv(max_bytes)

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        # A small write is held until the next read, so that a request's head and body share a
        # packet.
        if len(self._unsent) + len(buffer) <= _COALESCE_BYTES:
            self._unsent += buffer
            return
        self._set_timeout(timeout)
        self._flush()
        self._sock.sendall(buffer)

    def close(self) -> None:
        self._group.release(self._sock)

    def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> httpcore.NetworkStream:
        try:
            self._set_timeout(timeout)
            self._sock = secure = self._group.wrap(self._sock, ssl_context, server_hostname)
            secure.do_handshake()
        except BaseException:
            self.close()
            raise
        return self

    def get_extra_info(self, info: str) -> Any:
        # httpcore asks this of an idle connection, to learn whether the server has closed it.
        if info == "is_readable":
            return self._sock.fileno() < 0 or _ready(self._sock, select.POLLIN, 0)
        return None

    def _flush(self) -> None:
        if self._unsent:
            unsent, self._unsent = self._unsent, b""
            self._sock.sendall(unsent)

    def _set_timeout(self, timeout: float | None) -> None:
        if timeout != self._sock.gettimeout():  # Setting the timeout costs a system call.
            self._sock.settimeout(timeout)


def _ready(sock: socket.socket, event: int, timeout: float | None) -> bool:
    poller = select.poll()
    poller.register(sock, event)
    return bool(poller.poll(None if timeout is None else timeout * 1000))


def _shut_down(sock: socket.socket) -> None:
    try:
        # Call the base class's method. SSLSocket's own would discard the TLS state that a reader is
        # using.
        socket.socket.shutdown(sock, socket.SHUT_RDWR)
    except OSError as error:
        if error.errno != errno.ENOTCONN:  # A broken connection has woken the reader already.
            raise
