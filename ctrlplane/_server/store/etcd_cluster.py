"""Sends requests to an etcd cluster, through the JSON gateway of whichever member answers."""

import asyncio
import logging
import math
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeVar
from urllib.parse import urlsplit

import aiohttp
import msgspec

from ctrlplane._server.store import etcd_access
from ctrlplane._server.store.etcd_errors import (
    AuthIsOff,
    MemberFailed,
    NoSuchRevision,
    Overloaded,
    TokenRefused,
    decode,
)
from ctrlplane._server.store.etcd_messages import KeyValue, Login, Range, end_of
from ctrlplane._server.store.interface import StoreError

T = TypeVar("T")

_DEFAULT_PORT = 2379
_ATTEMPT_SECONDS = 2.0
_TIMEOUT_SECONDS = 7.0  # This allows for several elections, and is less than a client waits.
_PATIENT_SECONDS = 60.0  # for an etcd that is overloaded, and for a request that is slow by nature
_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 1.0
_PAGE = 2000
_AUTHENTICATE = "/v3/auth/authenticate"
# With this header, a member that has lost its leader reports an error and does not stay silent.
_HEADERS = {"Grpc-Metadata-hasleader": "true"}

NETWORK_ERRORS = (aiohttp.ClientError, OSError)

_log = logging.getLogger("ctrlplane")


class Cluster:
    def __init__(self, url: str) -> None:
        """The URL is etcd://HOST:PORT,.../ROOT. The optional root keeps control planes apart."""
        scheme, _, rest = url.partition("://")
        if "@" in rest:  # The message leaves out the URL, which may hold a password.
            raise ValueError(
                "an etcd store's URL takes no credentials, since other users can see it in `ps`; "
                "set ETCDCTL_USER and ETCDCTL_PASSWORD"
            )
        hosts, _, root = rest.replace(f",{scheme}://", ",").partition("/")
        self.root = (root.strip("/") or "meshrdma") + "/"
        self._members = [_member_url(scheme, host.strip()) for host in hosts.split(",")]
        self._current = 0
        self._overloaded_at = -math.inf  # when etcd last said so
        self._streams: set[aiohttp.ClientResponse] = set()
        self._login = etcd_access.login()
        self._token: str | None = None
        self._logging_in = asyncio.Lock()
        self._advice = "check that most of its members are up"
        if scheme == "etcds":
            self._advice += ", and the files that ETCDCTL_CACERT, _CERT and _KEY name"
        connector = aiohttp.TCPConnector(
            ssl=etcd_access.tls_context() if scheme == "etcds" else True
        )
        self._session = aiohttp.ClientSession(
            connector=connector, headers=_HEADERS, timeout=aiohttp.ClientTimeout()
        )

    async def call(self, path: str, body: object, model: type[T], *, is_slow: bool = False) -> T:
        """Try one member after another until one answers. The request must be safe to repeat."""
        content = msgspec.json.encode(body)
        clock = asyncio.get_running_loop().time
        started, backoff = clock(), _PAUSE_SECONDS
        while True:
            member, pause = self._members[self._current], _PAUSE_SECONDS
            token = None if path == _AUTHENTICATE else self._token
            try:
                async with (
                    asyncio.timeout(_PATIENT_SECONDS if is_slow else _ATTEMPT_SECONDS),
                    await self._post(member + path, content, token) as response,
                ):
                    return decode(await response.read(), model)
            except TokenRefused as error:
                if path == _AUTHENTICATE or clock() >= self._deadline(started):
                    raise StoreError(f"etcd refuses the tokens that it gives: {error}") from None
                await self._replace_token(token)
            except Overloaded as error:
                # All members apply the same writes, so another one would be no better.
                self._overloaded_at = clock()
                if clock() >= self._deadline(started):
                    raise StoreError(f"etcd stays overloaded: {error}") from None
                backoff = min(2 * backoff, _LONGEST_PAUSE_SECONDS)
                pause = random.SystemRandom().uniform(0, backoff)
            except (*NETWORK_ERRORS, MemberFailed) as error:
                self._fail_over(member, error)
                if clock() >= self._deadline(started):
                    raise StoreError(
                        f"etcd does not answer at {', '.join(self._members)} "
                        f"({_reason(error)}); {self._advice}"
                    ) from error
            await asyncio.sleep(pause)

    async def scan(self, prefix: bytes) -> tuple[list[KeyValue], int]:
        """Return the keys under a prefix, and the revision at which they were read."""
        first = {"key": prefix, "range_end": end_of(prefix), "limit": _PAGE}
        while True:
            page = await self.call("/v3/kv/range", first, Range)
            found, revision = page.kvs, page.header.revision
            try:
                while page.more:
                    rest = {"key": found[-1].key + b"\0", "revision": str(revision)}
                    page = await self.call("/v3/kv/range", first | rest, Range)
                    found += page.kvs
            except NoSuchRevision:
                continue  # It was compacted between two pages.
            return found, revision

    async def metrics(self) -> str:
        url = f"{self._members[self._current]}/metrics"
        try:
            async with (
                asyncio.timeout(_TIMEOUT_SECONDS),
                self._session.get(url, allow_redirects=False) as response,
            ):
                return await response.text(errors="replace")
        except NETWORK_ERRORS as error:
            raise MemberFailed(f"{url}: {_reason(error)}") from error

    @asynccontextmanager
    async def stream(self, path: str, body: object) -> AsyncIterator[AsyncIterator[bytes]]:
        """Yield the lines of a streaming response, which ends if any request leaves its member."""
        member = self._members[self._current]
        try:
            async with asyncio.timeout(_ATTEMPT_SECONDS):
                response = await self._post(member + path, msgspec.json.encode(body), self._token)
            self._streams.add(response)
            try:
                yield _lines(response)
            finally:
                self._streams.discard(response)
                response.close()
        except (*NETWORK_ERRORS, MemberFailed) as error:
            self._fail_over(member, error)
            raise MemberFailed(f"{member}: {_reason(error)}") from error

    def end_streams(self) -> None:
        for response in self._streams:
            response.close()

    async def close(self) -> None:
        await self._session.close()

    def _deadline(self, started: float) -> float:
        """Return when a request gives up. An overloaded etcd also lets reads time out."""
        return min(max(started, self._overloaded_at) + _TIMEOUT_SECONDS, started + _PATIENT_SECONDS)

    async def _post(self, url: str, content: bytes, token: str | None) -> aiohttp.ClientResponse:
        headers = {} if token is None else {"Authorization": token}
        # A redirect would take the password to another server.
        return await self._session.post(url, data=content, headers=headers, allow_redirects=False)

    async def _replace_token(self, refused: str | None) -> None:
        """Log in once for all the requests that were refused, since a password is slow to check."""
        async with self._logging_in:
            if self._token not in (refused, None):
                return
            if self._login is None:
                raise StoreError("etcd has its auth on; set ETCDCTL_USER and ETCDCTL_PASSWORD")
            try:
                self._token = (await self.call(_AUTHENTICATE, self._login, Login)).token
            except AuthIsOff:
                self._token = None

    def _fail_over(self, member: str, error: Exception) -> None:
        if self._members[self._current] == member:
            _log.info("the etcd member at %s failed: %s", member, _reason(error))
            self._current = (self._current + 1) % len(self._members)
            # A token names a position in etcd's log. A restored etcd does not refuse one from
            # beyond the end of its log, but holds the request until the log has grown that far.
            self._token = None
            self.end_streams()


def _reason(error: Exception) -> str:
    """Describe an error without its repr, which may hold the request's headers."""
    return str(error) or "timed out"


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
