"""The abstract Unix socket on which an agent accepts the control sockets of its own host.

Only a process in the same network namespace can reach it, and each end keeps a connection only if
its own user is at the other. Shared memory is set up over such a control socket, and over no other.
"""

import contextlib
import errno
import logging
import os
import socket
import struct
from collections.abc import Iterator

from meshrdma._errors import PeerUnavailable

_log = logging.getLogger("meshrdma")

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_RUN_LENGTH = 32  # A longer id, which no agent has, might not fit in an address.
_KIND = socket.SOCK_STREAM | socket.SOCK_NONBLOCK


def listen(run: str) -> socket.socket | None:
    """Return a socket that listens, or None if this process may not have one."""
    with _unless_forbidden(), contextlib.ExitStack() as undo:
        sock = undo.enter_context(socket.socket(socket.AF_UNIX, _KIND))
        sock.bind(_address(run))
        sock.listen(socket.SOMAXCONN)
        undo.pop_all()
        return sock
    return None


def connect(run: str) -> socket.socket | None:
    """Return a socket to that run, or None if this user does not run it here. It never blocks."""
    with _unless_forbidden():
        sock = socket.socket(socket.AF_UNIX, _KIND)
        code = sock.connect_ex(_address(run))
        if not code and user_at(sock) == os.geteuid():
            return sock
        sock.close()
        if code == errno.EAGAIN:
            raise PeerUnavailable("it has more connections waiting than it can accept")
    return None


def user_at(sock: socket.socket) -> int:
    """Return the uid that the other end had when it connected or began to listen."""
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[1])


@contextlib.contextmanager
def _unless_forbidden() -> Iterator[None]:
    """A sandbox may forbid Unix sockets, and the agent's port then serves for all its links."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EAFNOSUPPORT, errno.EACCES, errno.EPERM):
            raise
        _log.debug("this process may not use a Unix socket: %s", error)


def _address(run: str) -> str:
    return f"\0meshrdma-{run[:_RUN_LENGTH]}"
