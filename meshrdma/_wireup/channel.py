"""A socket during a link's set-up. It never reads ahead, so the data plane can take it over."""

import asyncio
import contextlib
import functools
import socket
import struct
from typing import Any, Self

import msgspec

from meshrdma._base import fork_safety
from meshrdma._errors import PeerUnavailable, TransportUnavailable
from meshrdma._wireup.protocol import MAGIC, PROTOCOL_VERSION

_HEADER = struct.Struct("<4sHI")
_MAX_MESSAGE = 256 * 2**10


class Channel:
    """For the event loop's thread. It raises OSError, TimeoutError or a MeshError."""

    def __init__(self, sock: socket.socket, timeout: float) -> None:
        self.socket = fork_safety.shield(sock)
        self.timeout = timeout  # for each send or receive
        self._loop = asyncio.get_running_loop()
        sock.setblocking(False)

    @classmethod
    async def connect(cls, family: int, address: Any, timeout: float) -> Self:
        channel = cls(socket.socket(family, socket.SOCK_STREAM), timeout)
        try:
            async with asyncio.timeout(timeout):
                await channel._loop.sock_connect(channel.socket, address)
        except BaseException:
            channel.close()
            raise
        return channel

    async def send(self, message: object) -> None:
        body = msgspec.msgpack.encode(message)
        unsent = _HEADER.pack(MAGIC, PROTOCOL_VERSION, len(body)) + body
        with contextlib.suppress(BlockingIOError):
            unsent = unsent[self.socket.send(unsent, socket.MSG_NOSIGNAL) :]
        if unsent:
            async with asyncio.timeout(self.timeout):
                await self._loop.sock_sendall(self.socket, unsent)

    async def receive(self, expected: Any) -> Any:
        deadline = self._loop.time() + self.timeout
        magic, version, length = _HEADER.unpack(await self._read(_HEADER.size, deadline))
        if magic != MAGIC:
            raise PeerUnavailable("what answers there is not a meshrdma agent")
        if version != PROTOCOL_VERSION:
            raise TransportUnavailable(
                f"one agent speaks link protocol {version} and the other {PROTOCOL_VERSION}; "
                "install the same meshrdma release on both"
            )
        if length > _MAX_MESSAGE:
            raise PeerUnavailable(f"it sent {length} bytes; the limit is {_MAX_MESSAGE}")
        return decode(await self._read(length, deadline), expected)

    def close(self) -> None:
        """Call it only once no send or receive is pending."""
        self.socket.close()

    async def _read(self, length: int, deadline: float) -> bytes:
        data = b""
        while len(data) < length:
            try:
                more = self.socket.recv(length - len(data))
            except BlockingIOError:
                await self._until_readable(deadline)
                continue
            if not more:
                raise ConnectionResetError("it closed the connection")
            data += more
        return data

    async def _until_readable(self, deadline: float) -> None:
        """By hand, since sock_recv within asyncio.timeout costs more than the rest of a set-up."""
        fd, readable = self.socket.fileno(), self._loop.create_future()

        def wake(is_readable: bool) -> None:
            if not readable.done():
                readable.set_result(is_readable)

        self._loop.add_reader(fd, wake, True)
        timer = self._loop.call_at(deadline, wake, False)
        try:
            if not await readable:
                raise TimeoutError
        finally:
            timer.cancel()
            self._loop.remove_reader(fd)


_decoder_for = functools.cache(msgspec.msgpack.Decoder)


def decode(data: bytes | msgspec.Raw, expected: Any) -> Any:
    try:
        return _decoder_for(expected).decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise PeerUnavailable(f"it sent a malformed message ({error})") from None


def tune(sock: socket.socket) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
