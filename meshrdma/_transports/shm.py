"""Sets up the shared-memory transport, which users know as "local".

The two ends swap file descriptors over a Unix socket. That they can do so proves that they share a
kernel and a user. Where process_vm_readv is forbidden, nothing is done to allow it: a shared ring
carries those bytes instead.
"""

import contextlib
import hmac
import os
import socket
import struct
from pathlib import Path

from msgspec import Struct

from meshrdma._base import fork_safety
from meshrdma._errors import TransportUnavailable
from meshrdma._transports import _shm
from meshrdma._transports.base import Transport, TransportContext
from meshrdma._wireup.negotiation import BuiltLink, Setup

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_DESCRIPTORS = 5
_BACKLOG = 16


class _Params(Struct):
    boot: str  # the kernel's boot id, which identifies the host
    # This is the network namespace, since an abstract Unix socket is visible in only one.
    network: int
    user: int


class ShmTransport(Transport):
    def __init__(self, context: TransportContext) -> None:
        self._arena = context.arena
        self._liveness: _shm.LivenessFutex | None = None
        self._why_not: str | None = None
        try:
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            self._params = _Params(boot, os.stat("/proc/thread-self/ns/net").st_ino, os.geteuid())
        except OSError as error:
            self._why_not = f"/proc does not say which host this is ({error})"

    def why_not(self) -> str | None:
        return self._why_not

    def params(self) -> _Params:
        return self._params

    async def establish(self, setup: Setup) -> BuiltLink:
        mine, theirs = setup.params("local", _Params)
        if mine.boot != theirs.boot:
            raise setup.decline("the two are on different hosts")
        if mine.network != theirs.network:
            raise setup.decline("the two are in different network namespaces")
        if mine.user != theirs.user:
            raise setup.decline("the two run as different users")

        self._liveness = self._liveness or _shm.LivenessFutex()
        link, own_fds = _shm.open_link(setup.peer)
        own_fds += (self._liveness.fileno(), self._arena.fileno())
        swap = _swap_as_dialler if setup.handshake.is_dialler else _swap_as_acceptor
        try:
            with contextlib.ExitStack() as opened:
                sock, fds = await swap(setup, own_fds, opened)
                probe_error = _shm.join_link(link, sock.fileno(), fds, _credentials_of(sock)[0])
        except BaseException:
            link.close("its set-up failed", "")
            raise
        note = None
        if probe_error:
            note = (
                f"process_vm_readv does not work on the peer ({os.strerror(probe_error)}), "
                "so its threads copy through a shared ring"
            )
        rails = [(setup.mine.interface, setup.theirs.interface)]
        return BuiltLink(link, rails, 1, note, is_same_host=True)

    def close(self) -> None:
        if self._liveness is not None:
            self._liveness.end()


# In the two swaps below, each socket call follows an exchange which proves that the other end has
# done its part, so none of the calls can block.


async def _swap_as_dialler(
    setup: Setup, own_fds: list[int], opened: contextlib.ExitStack
) -> tuple[socket.socket, list[int]]:
    await setup.exchange()
    sock = _open_socket(opened)
    sock.connect(_address(setup))
    _send_fds(sock, setup.handshake.lane_token("from the dialler"), own_fds)
    await setup.exchange()
    await setup.exchange()
    return sock, _receive_fds(sock, setup.handshake.lane_token("from the acceptor"), opened)


async def _swap_as_acceptor(
    setup: Setup, own_fds: list[int], opened: contextlib.ExitStack
) -> tuple[socket.socket, list[int]]:
    listener = _open_socket(opened)
    listener.bind(_address(setup))
    listener.listen(_BACKLOG)
    await setup.exchange()
    await setup.exchange()
    sock = opened.enter_context(fork_safety.shield(listener.accept()[0]))
    sock.setblocking(False)
    fds = _receive_fds(sock, setup.handshake.lane_token("from the dialler"), opened)
    _send_fds(sock, setup.handshake.lane_token("from the acceptor"), own_fds)
    await setup.exchange()
    return sock, fds


def _address(setup: Setup) -> str:
    return f"\0meshrdma-{setup.handshake.lane_token('unix socket').hex()[:32]}"


def _open_socket(opened: contextlib.ExitStack) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    return opened.enter_context(fork_safety.shield(sock))


def _credentials_of(sock: socket.socket) -> tuple[int, ...]:
    """Return the other end's pid, uid and gid. The pid is 0 if our namespace cannot see it."""
    return _CREDENTIALS.unpack(
        sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    )


def _send_fds(sock: socket.socket, lane_token: bytes, fds: list[int]) -> None:
    if _credentials_of(sock)[1] != os.geteuid():
        raise TransportUnavailable("another user's process is on the Unix socket")
    socket.send_fds(sock, [lane_token], fds)


def _receive_fds(sock: socket.socket, lane_token: bytes, opened: contextlib.ExitStack) -> list[int]:
    # socket.recv_fds ignores its flags, and these descriptors must close on exec.
    rights = struct.Struct(f"{_DESCRIPTORS}i")
    presented, extras, _, _ = sock.recvmsg(
        len(lane_token), socket.CMSG_SPACE(rights.size), socket.MSG_CMSG_CLOEXEC
    )
    fds = [fd for _, _, data in extras for (fd,) in struct.iter_unpack("i", data)]
    for fd in fds:
        opened.callback(os.close, fd)
    if not hmac.compare_digest(presented, lane_token):
        raise TransportUnavailable("a process other than the peer is on the Unix socket")
    if len(fds) != _DESCRIPTORS:
        raise TransportUnavailable("the peer's descriptors did not arrive; check `ulimit -n`")
    return fds
