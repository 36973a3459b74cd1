"""Sends requests to an etcd cluster, through the JSON gateway of whichever member answers."""

import asyncio
import logging
import os
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aiohttp
import msgspec
from msgspec import Struct

from ctrlplane._server.store.interface import StoreError

T = TypeVar("T")

_DEFAULT_PORT = 2379
_ATTEMPT_SECONDS = 2.0
_TIMEOUT_SECONDS = 7.0  # This allows for several elections, and is less than a client waits.
_PAUSE_SECONDS = 0.05
_NOT_FOUND = 5  # These are gRPC's status codes.
_WORTH_REPEATING = (1, 2, 4, 14)  # cancelled, unknown, deadline exceeded, unavailable
# With this header, a member that has lost its leader reports an error and does not stay silent.
_HEADERS = {"Grpc-Metadata-hasleader": "true"}

NETWORK_ERRORS = (aiohttp.ClientError, OSError)

_log = logging.getLogger("ctrlplane")


class LeaseEnded(StoreError):
    """The request named a lease that etcd does not have."""


class MemberFailed(StoreError):
    """The request failed, but may succeed at another member or later."""


class _ErrorReply(Struct):
    """An error from the gateway. In a stream, the same fields are nested in `error`."""

    error: Any = None
    code: int | None = None
    message: str = ""


class Cluster:
    def __init__(self, url: str) -> None:
        """The URL is etcd://HOST:PORT,.../ROOT. The optional root keeps control planes apart."""
        scheme, _, rest = url.partition("://")
        if "@" in rest:  # The message leaves out the URL, which may hold a password.
            raise ValueError(
                "an etcd store takes no credentials; use etcds:// with a certificate, "
                "and leave etcd's own auth off"
            )
        hosts, _, root = rest.replace(f",{scheme}://", ",").partition("/")
        self.root = (root.strip("/") or "meshrdma") + "/"
        self._members = [_member_url(scheme, host.strip()) for host in hosts.split(",")]
        self._current = 0
        self._streams: set[aiohttp.ClientResponse] = set()
        connector = aiohttp.TCPConnector(ssl=_tls() if scheme == "etcds" else True)
        self._session = aiohttp.ClientSession(
            connector=connector, headers=_HEADERS, timeout=aiohttp.ClientTimeout()
        )

    async def call(self, path: str, body: object, model: type[T]) -> T:
        """Try one member after another until one answers. The request must be safe to repeat."""
        content = msgspec.json.encode(body)
        loop = asyncio.get_running_loop()
        deadline = loop.time() + _TIMEOUT_SECONDS
        while True:
            member = self._members[self._current]
            try:
                async with (
                    asyncio.timeout(_ATTEMPT_SECONDS),
                    self._session.post(member + path, data=content) as response,
                ):
                    return decode(await response.read(), model)
            except (*NETWORK_ERRORS, MemberFailed) as error:
                self._fail_over(member, error)
                if loop.time() >= deadline:
                    raise StoreError(
                        f"etcd does not answer at {', '.join(self._members)} "
                        f"({str(error) or 'timed out'}); check that most of its members are up"
                    ) from error
            await asyncio.sleep(_PAUSE_SECONDS)

    @asynccontextmanager
    async def stream(self, path: str, body: object) -> AsyncIterator[AsyncIterator[bytes]]:
        """Yield the lines of a streaming response, which ends if any request leaves its member."""
        member = self._members[self._current]
        try:
            async with asyncio.timeout(_ATTEMPT_SECONDS):
                response = await self._session.post(member + path, data=msgspec.json.encode(body))
            self._streams.add(response)
            try:
                yield _lines(response)
            finally:
                self._streams.discard(response)
                response.close()
        except (*NETWORK_ERRORS, MemberFailed) as error:
            self._fail_over(member, error)
            raise MemberFailed(f"{member}: {error!r}") from error

    async def close(self) -> None:
        await self._session.close()

    def _fail_over(self, member: str, error: Exception) -> None:
        if self._members[self._current] == member:
            _log.info("the etcd member at %s failed: %r", member, error)
            self._current = (self._current + 1) % len(self._members)
            for response in self._streams:
                response.close()


def decode(content: bytes, model: type[T]) -> T:
    try:
        reply = msgspec.json.decode(content, type=_ErrorReply)
        if reply.error is None and reply.code is None:
            # Decoding is not strict, because the gateway writes 64-bit numbers as strings.
            return msgspec.json.decode(content, type=model, strict=False)
    except msgspec.DecodeError:
        raise MemberFailed(
            f"its answer is not that of etcd 3.4 or later: {content[:200]!r}"
        ) from None
    code, message = reply.code, reply.message
    if isinstance(inner := reply.error, dict):
        code, message = inner.get("grpc_code", inner.get("code")), inner.get("message", "")
    if code == _NOT_FOUND and "lease" in message:
        raise LeaseEnded(message)
    if code in _WORTH_REPEATING:
        raise MemberFailed(message)
    raise StoreError(f"etcd refused a request: {message}")


async def _lines(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """Split a response into lines.

    aiohttp's own reader refuses a long line, and the events of one commit can take megabytes.
    """
    parts: list[bytes] = []
    async for chunk in response.content.iter_any():
        *endings, rest = chunk.split(b"\n")
        for ending in endings:
            yield b"".join([*parts, ending])
            parts.clear()
        parts.append(rest)
    raise MemberFailed(f"it ended the stream: {b''.join(parts)[:200]!r}")


def _member_url(scheme: str, host: str) -> str:
    try:
        parts = urlsplit(f"//{host}")
        if not parts.hostname:
            raise ValueError("it has no host")
        address = host if parts.port else f"{host}:{_DEFAULT_PORT}"
    except ValueError as error:
        raise ValueError(f"{host!r} is not an etcd member's HOST:PORT: {error}") from None
    return f"{'https' if scheme == 'etcds' else 'http'}://{address}"


def _tls() -> ssl.SSLContext:
    """Build a TLS context from the environment variables that etcdctl reads."""
    try:
        context = ssl.create_default_context(cafile=os.environ.get("ETCDCTL_CACERT"))
        if certificate := os.environ.get("ETCDCTL_CERT"):
            context.load_cert_chain(certificate, os.environ.get("ETCDCTL_KEY"))
    except OSError as error:
        raise ValueError(f"cannot load ETCDCTL_CACERT, _CERT or _KEY: {error}") from error
    return context
