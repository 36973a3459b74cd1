"""Builds the requests to one replica of the control plane, and interprets its responses."""

import functools
import os
import re
import secrets
import ssl
from collections.abc import Iterator
from http.client import HTTPException, HTTPResponse
from typing import NoReturn, TypeVar
from urllib.parse import quote, urlsplit

import msgspec

from ctrlplane._client.http.connection import Connection, Request
from ctrlplane._client.http.dialler import Dialler, OtherToken, SpeaksNoTls, Target
from ctrlplane._client.http.sockets import Sockets
from ctrlplane._schema.addresses import canonical
from ctrlplane._schema.errors import ControlPlaneError, Rejected, Unauthorized, Unreachable
from ctrlplane._schema.limits import MAX_BODY_BYTES, MAX_WAIT_SECONDS
from ctrlplane._schema.protocol import API_HEADER, API_VERSION, Failure
from ctrlplane._schema.uploads import MAX_PART_BYTES, MIN_PART_BYTES, UPLOAD_HEADER, Part

T = TypeVar("T")

# After one of these, the next replica is tried.
REPLICA_ERRORS = (OSError, HTTPException, Unreachable)

_LONGEST_TIMEOUT = 86_400.0  # A socket overflows on an infinite timeout.
_GATEWAY_STATUSES = (502, 503, 504)
_PLAIN_SCHEME = "http+plain"
_PLAIN_VARIABLE = "MESHRDMA_PLAIN_HTTP"


class TooLargeForProxy(Rejected):
    """A proxy has refused a request for its size, so the server has not seen it."""


class Endpoint:
    """The URL and the token of one replica."""

    def __init__(self, url: str, token: str | None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        try:
            parts = urlsplit(self.url)
            schemes = "http", "https", _PLAIN_SCHEME
            if parts.scheme not in schemes or not parts.hostname or parts.fragment:
                raise ValueError(
                    f"it needs a host, and http, https or {_PLAIN_SCHEME} as its scheme"
                )
            if " " in url or not (url.isascii() and url.isprintable()):
                raise ValueError("it must be ASCII, without spaces")
            host = canonical(parts.hostname.encode("idna").decode())
            port = parts.port
        except ValueError as error:
            raise ValueError(
                f"{url!r} is not a URL like http://127.0.0.1:3000 or [::1]:3000: {error}"
            ) from None
        secure = parts.scheme == "https"
        if port is None:
            port = 443 if secure else 80
        self._base_path = quote(parts.path, safe="/%")
        self.silent_watches = 0  # how many in a row have timed out before their first line
        self._part_bytes = MAX_BODY_BYTES  # the largest body that is sent whole
        host_header = re.sub("%.*]", "]", parts.netloc)  # It has no zone.
        self._headers = {"Host": host_header.encode()}
        if token is not None:
            self._headers["Authorization"] = f"Bearer {token}".encode()
        self._token = token
        self.target = Target(
            host,
            port,
            host_header,
            self._base_path,
            is_https=secure,
            has_token=token is not None,
            allows_plain=parts.scheme == _PLAIN_SCHEME or _environment_allows_plain(),
        )
        self._dialler = Dialler(self.target, functools.partial(_authority, token))

    def connection(self, sockets: Sockets) -> Connection:
        return Connection(sockets, self._dialler)

    def authority(self) -> str | None:
        """Return the dialler's authority, or None if it will never speak TLS."""
        return _authority(self._token) if self.target.has_token or self.target.is_https else None

    def request(self, path: str, body: object, timeout: float) -> Request:
        """Build a POST of `body`, or a GET if that is None."""
        target, timeout = self._base_path + path, min(max(timeout, 0.001), _LONGEST_TIMEOUT)
        if body is None:
            return Request("GET", target, None, self._headers, timeout)
        content = msgspec.json.encode(body)
        if len(content) > MAX_BODY_BYTES:
            raise Rejected(
                f"the request is {len(content)} bytes long; the limit is {MAX_BODY_BYTES}. "
                "Register fewer regions at once."
            )
        headers = self._headers | {"Content-Type": b"application/json"}
        return Request("POST", target, content, headers, timeout)

    def split(self, request: Request) -> Iterator[Request]:
        """Yield requests that pass this replica's proxy. The last one gets `request`'s response."""
        body, size = request.body, self._part_bytes
        if body is None or len(body) <= size:
            yield request
            return
        upload, starts = secrets.token_hex(16), range(size, len(body), size)
        for number, start in enumerate(starts, 1):
            part = Part(upload, number, body[start : start + size])
            yield self.request("/v1/part", part, request.timeout)
        headers = request.headers | {UPLOAD_HEADER: f"{upload} {len(starts)}".encode()}
        yield request._replace(body=body[:size], headers=headers)

    def lower_limit(self, refused: Request) -> bool:
        """Split bodies of that size from now on. Returns False if it is too small to split."""
        if (size := min(len(refused.body or b"") // 2, MAX_PART_BYTES)) < MIN_PART_BYTES:
            return False
        self._part_bytes = min(self._part_bytes, size)
        return True

    def check(self, response: HTTPResponse) -> None:
        """Raise unless the response comes from a control plane and reports success."""
        version = response.headers[API_HEADER]
        if version is None and response.status in _GATEWAY_STATUSES:
            raise Unreachable(
                f"a gateway at {self.url} answered HTTP {response.status}; check that the control "
                f"plane behind it is running, and that it waits over {MAX_WAIT_SECONDS:g} s for an "
                "answer, which in nginx is proxy_read_timeout"
            )
        if version is None and response.status == 413:
            raise TooLargeForProxy(
                f"a proxy at {self.url} refuses the request for its size (HTTP 413); raise its "
                "limit on bodies, which in nginx is client_max_body_size, to 1 MiB"
            )
        if version is None:
            raise ControlPlaneError(
                f"{self.url} answered HTTP {response.status} but is not a ctrlplane; "
                "check the URL, or start `ctrlplane serve` on another port"
            )
        if version != API_VERSION:
            raise ControlPlaneError(
                f"the control plane at {self.url} speaks API {version!r} and "
                f"this client speaks {API_VERSION!r}; install the same meshrdma release on both"
            )
        if response.status != 200:
            raise self.decode(response.read(), Failure).exception()

    def decode(self, content: bytes | bytearray, model: type[T]) -> T:
        try:
            return msgspec.json.decode(content, type=model)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise ControlPlaneError(
                f"the answer from {self.url} makes no sense ({error}); "
                "check that it is a ctrlplane of the same meshrdma release"
            ) from None

    def raise_explained(self, error: Exception) -> NoReturn:
        """Raise one of REPLICA_ERRORS as a ControlPlaneError with advice."""
        if isinstance(error, Unreachable):
            raise error
        if isinstance(error, OtherToken):
            trouble = (
                "has another token, or is an impostor, so the token was not sent; use the one it "
                "started with"
                if self.target.has_token
                else "needs a token; pass one or set MESHRDMA_TOKEN"
            )
            raise Unauthorized(f"the control plane at {self.url} {trouble}") from None
        if isinstance(error, SpeaksNoTls):
            raise ControlPlaneError(self._advice_without_tls(error)) from None
        if isinstance(error, ssl.SSLCertVerificationError):
            raise ControlPlaneError(
                f"the certificate of {self.url} is not trusted ({error.verify_message}); "
                "point SSL_CERT_FILE at the authority that signed it"
            ) from error
        if isinstance(error, ssl.SSLError | HTTPException | ConnectionResetError):
            advice = "it has stopped, is not a ctrlplane, or differs on http:// and https://"
        else:
            advice = "start one with `ctrlplane serve`, or set MESHRDMA_CTRL_URL to where it runs"
        raise Unreachable(
            f"no answer from the control plane at {self.url} ({error}); {advice}"
        ) from error

    def _advice_without_tls(self, error: SpeaksNoTls) -> str:
        if error.is_demanded:
            return (
                f"{self.url} is a proxy that speaks only plain HTTP, and the control plane behind "
                "it refuses that from other hosts; if that network is trusted, start the control "
                "plane with --plain-http"
            )
        return (
            f"{self.url} speaks only plain HTTP, so the token was not sent; if the network is "
            f"trusted, use {_PLAIN_SCHEME}://{self.url.partition('://')[2]} or set "
            f"{_PLAIN_VARIABLE}=1. A control plane that has the token speaks TLS."
        )


def _authority(token: str | None) -> str:
    from ctrlplane._schema import certificates  # It loads cryptography, which only TLS needs.

    return certificates.authority_for_client(token)


def _environment_allows_plain() -> bool:
    if (value := os.environ.get(_PLAIN_VARIABLE, "")) not in ("", "0", "1"):
        raise ValueError(f"{_PLAIN_VARIABLE} must be 0 or 1, not {value!r}")
    return value == "1"


def endpoints_of(urls: str, token: str | None) -> list[Endpoint]:
    """Return an endpoint for each replica in a comma-separated list."""
    if not isinstance(urls, str):
        raise TypeError(f"url must be a str, not {type(urls).__name__}")
    if "@" in urls or "?" in urls:  # The message leaves out the URL, which may hold a password.
        raise ValueError("the control plane's URL takes no credentials or query; use `token`")
    listed = [url.strip() for url in urls.split(",") if url.strip()]
    return [Endpoint(url, token) for url in dict.fromkeys(listed or [urls])]
