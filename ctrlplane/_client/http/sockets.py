"""Sockets for the HTTP client that can be listed after a fork and woken from another thread."""

import errno
import os
import select
import socket
import ssl
import threading
from typing import Any

from ctrlplane._schema.addresses import with_zone, without_zone

# NATs and firewalls forget a connection that is idle for minutes, and a few after 30 s.
_PROBE_SECONDS = 15
_MOST_PROBES = 127  # This is the kernel's limit, since our own timeouts decide when to give up.


class Sockets:
    """Opens sockets and keeps track of them. Its methods raise plain OSErrors."""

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

    def connect(self, host: str, port: int, timeout: float) -> socket.socket:
        """Return a connected socket, which only `release` may close."""
        failures = []
        found = socket.getaddrinfo(with_zone(host), port, type=socket.SOCK_STREAM)
        for family, _, _, _, address in found:
            try:
                return self._connect(family, address, timeout)
            except OSError as failure:
                failures.append(failure)
        raise failures[0]

    def release(self, sock: socket.socket) -> None:
        with self._lock:
            sock.close()
            self._open.pop(sock, None)

    def _connect(self, family: int, address: Any, timeout: float) -> socket.socket:
        sock = socket.socket(family, socket.SOCK_STREAM)
        try:
            # The connect starts under the lock, because shutdown() aborts only one that is under
            # way.
            with self._lock:
                if self.interrupted:
                    raise ConnectionAbortedError("closed by the caller")
                self._open[sock] = os.getpid()
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                keep_alive(sock)
                sock.setblocking(False)
                code = sock.connect_ex(address)
            if code == errno.EINPROGRESS:
                if not is_ready(sock, select.POLLOUT, timeout):
                    raise TimeoutError("timed out")
                code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if code:
                raise OSError(code, os.strerror(code))
            sock.settimeout(timeout)
        except BaseException:
            self.release(sock)
            raise
        return sock

    def start_tls(self, sock: socket.socket, tls: ssl.SSLContext, host: str) -> socket.socket:
        """Return the socket that replaces `sock`. A failed handshake releases both."""
        name = without_zone(host)
        try:
            with self._lock:
                secure = tls.wrap_socket(sock, server_hostname=name, do_handshake_on_connect=False)
                self._open[secure] = self._open.pop(sock)
                sock = secure
            secure.do_handshake()
        except BaseException:
            self.release(sock)
            raise
        return secure


def keep_alive(sock: socket.socket) -> None:
    """Make the kernel send probes while a TCP socket is idle, so that middleboxes remember it."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_SECONDS)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _PROBE_SECONDS)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _MOST_PROBES)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


def is_ready(sock: socket.socket, event: int, timeout: float) -> bool:
    poller = select.poll()
    poller.register(sock, event)
    return bool(poller.poll(timeout * 1000))


def _shut_down(sock: socket.socket) -> None:
    try:
        # Call the base class's method. SSLSocket's own would discard the TLS state that a reader is
        # using.
        socket.socket.shutdown(sock, socket.SHUT_RDWR)
    except OSError as error:
        if error.errno != errno.ENOTCONN:  # A broken connection has woken the reader already.
            raise
