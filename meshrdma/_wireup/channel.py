"""Sends and receives framed messages on a socket while a link is being set up.

Only its TLS session reads ahead, and that goes with the socket. So the C data plane can take a
channel over at any message boundary.
"""

import asyncio
import errno
import functools
import os
import socket
import struct
from typing import Any, Self

import msgspec

from ctrlplane._client.http.sockets import keep_alive
from meshrdma import _core
from meshrdma._base import fork_safety
from meshrdma._base.network import is_loopback
from meshrdma._errors import PeerUnavailable, TransportUnavailable
from meshrdma._wireup import encryption
from meshrdma._wireup.protocol import MAGIC, PROTOCOL_VERSION, PeerGone

_HEADER = struct.Struct("<4sHI")  # magic, protocol version, length of the body
_MAX_MESSAGE = 256 * 2**10
_ESTABLISHED = b"\x01"  # TCP_INFO begins with the state of the connection.


class SetupSocket:
    """A control socket or a tcp lane's socket, until C takes it over.

    Only the event loop thread may use it. Its methods raise OSError, TimeoutError or a MeshError.
    """

    def __init__(self, sock: socket.socket, timeout: float) -> None:
        self.socket = fork_safety.shield(sock)
        self.timeout = timeout  # in seconds, for each send or receive
        self.tls: _core.TlsSession | None = None
        self._loop = asyncio.get_running_loop()
        self._readable: asyncio.Future[bool] | None = None  # what a pending receive waits for
        self._is_watched = False
        if sock.getblocking():
            sock.setblocking(False)
        self.is_same_host = sock.family == socket.AF_UNIX  # See same_host.py.

    @classmethod
    async def connect(cls, family: int, address: Any, timeout: float) -> Self:
        """Open a TCP connection to an agent's port. Every dialled TCP socket is opened here."""
        channel = cls(socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK), timeout)
        try:
            await channel._connect(address)
            set_no_delay(channel.socket)
            keep_alive(channel.socket)  # The answers to its probes keep the other direction open.
        except BaseException:
            channel.close()
            raise
        return channel

    def is_on_loopback(self) -> bool:
        return self.is_same_host or is_loopback(self.socket.getsockname()[0])

    def begin_tls(self, key: bytes, *, is_client: bool) -> _core.TlsSession:
        """Begin TLS with a key that both ends have. Call `finish_tls` before anything else.

        Sockets that all begin before any finishes share the round trips of their handshakes.
        """
        encryption.load_library()
        self.tls = _core.TlsSession(key, is_client)
        _core.shake_hands_now(self.socket, self.tls)
        return self.tls

    async def finish_tls(self) -> None:
        deadline = self._loop.time() + self.timeout
        while not _core.shake_hands_now(self.socket, self.tls):
            await self._until_readable(deadline)

    async def send(self, message: object) -> None:
        unsent = encode(message)
        while unsent := unsent[_core.send_now(self.socket, self.tls, unsent) :]:
            await self._until_writable()

    async def receive(self, expected: Any) -> Any:
        """Return the next message, which must have the type, or one of the types, `expected`."""
        deadline = self._loop.time() + self.timeout
        magic, version, length = _HEADER.unpack(await self._read(_HEADER.size, deadline))
        if magic != MAGIC:
            raise PeerGone("what answers there is not a meshrdma agent")
        if version != PROTOCOL_VERSION:
            raise TransportUnavailable(
                f"one agent speaks link protocol {version} and the other {PROTOCOL_VERSION}; "
                "install the same meshrdma release on both"
            )
        if length > _MAX_MESSAGE:
            raise PeerUnavailable(f"it sent {length} bytes; the limit is {_MAX_MESSAGE}")
        return decode(await self._read(length, deadline), expected)

    async def until_readable(self) -> None:
        """Wait until a message begins to arrive on a socket without TLS, or the peer closes it."""
        deadline = self._loop.time() + self.timeout
        while not _core.is_readable(self.socket):
            await self._until_readable(deadline)

    def detach(self) -> tuple[int, _core.TlsSession | None]:
        """Give the descriptor and the session to the caller. No send or receive may be pending."""
        self._stop_watching()
        return self.socket.detach(), self.tls

    def close(self) -> None:
        """Close the socket. No send or receive may be pending."""
        self._stop_watching()
        self.socket.close()
        if self.tls is not None:
            self.tls.close()

    async def _connect(self, address: Any) -> None:
        sock = self.socket
        if (code := sock.connect_ex(address)) == errno.EINPROGRESS:
            # Within one host the connection is made by now, and there is nothing to wait for.
            if sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1) != _ESTABLISHED:
                await self._until_writable()
            code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))

    async def _until_writable(self) -> None:
        is_writable = asyncio.Event()
        self._loop.add_writer(self.socket.fileno(), is_writable.set)
        try:
            async with asyncio.timeout(self.timeout):
                await is_writable.wait()
        finally:
            self._loop.remove_writer(self.socket.fileno())

    async def _read(self, length: int, deadline: float) -> bytes:
        data = b""
        while len(data) < length:
            try:
                more = _core.receive_now(self.socket, self.tls, length - len(data))
            except ConnectionResetError:
                raise ConnectionResetError("it closed the connection") from None
            if not more:
                await self._until_readable(deadline)
            data += more
        return data

    async def _until_readable(self, deadline: float) -> None:
        """Wait by hand: sock_recv within asyncio.timeout costs more than the rest of a set-up."""
        readable = self._readable = self._loop.create_future()
        if not self._is_watched:
            self._loop.add_reader(self.socket.fileno(), self._wake, True)
            self._is_watched = True
        timer = self._loop.call_at(deadline, self._wake, False)
        try:
            if not await readable:
                raise TimeoutError
        finally:
            timer.cancel()
            self._readable = None

    def _wake(self, is_readable: bool) -> None:
        """The loop watches the socket from one wait to the next, unless bytes come in between."""
        if self._readable is None:
            self._stop_watching()
        elif not self._readable.done():
            self._readable.set_result(is_readable)

    def _stop_watching(self) -> None:
        if self._is_watched:
            self._is_watched = False
            self._loop.remove_reader(self.socket.fileno())


def encode(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _HEADER.pack(MAGIC, PROTOCOL_VERSION, len(body)) + body


_decoder_for = functools.cache(msgspec.msgpack.Decoder)


def decode(data: bytes | msgspec.Raw, expected: Any) -> Any:
    try:
        return _decoder_for(expected).decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise PeerUnavailable(f"it sent a malformed message ({error})") from None


def set_no_delay(sock: socket.socket) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
