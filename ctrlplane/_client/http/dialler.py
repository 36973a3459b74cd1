"""Opens a socket to one replica on which it is safe to send the token.

The keeper's process uses this module too, so it needs nothing beyond the standard library.
"""

import http.client
import ipaddress
import socket
import ssl
from collections.abc import Callable
from typing import NamedTuple

from ctrlplane._client.http.sockets import Sockets
from ctrlplane._schema.addresses import canonical
from ctrlplane._schema.plain_http import PROBE_PATH, TLS_REQUIRED_HEADER

# The ssl module has no names for these two of OpenSSL's constants.
_X509_V_FLAG_NO_CHECK_TIME = 0x200000
_X509_V_ERR_CERT_SIGNATURE_FAILURE = 7
# These are what OpenSSL's releases call an answer in plain HTTP.
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "PACKET_LENGTH_TOO_LONG")


class OtherToken(OSError):
    """The server's certificate claims to come from a token, and does not come from ours."""


class SpeaksNoTls(OSError):
    """An http:// URL needs TLS, and the far end has answered in plain HTTP."""

    def __init__(self, *, is_demanded: bool) -> None:
        self.is_demanded = is_demanded  # whether the server asked for TLS, through a proxy


class Target(NamedTuple):
    host: str
    port: int
    host_header: str
    base_path: str
    is_https: bool
    has_token: bool
    allows_plain: bool  # whether the token may go beyond loopback in the clear


class Dialler:
    """Any thread may dial. `authority` returns the PEM certificate of the token's authority."""

    def __init__(self, target: Target, authority: Callable[[], str]) -> None:
        self.target, self._authority = target, authority
        self._expects_token_key = target.has_token  # which kind of certificate to try first
        self._contexts: dict[bool, ssl.SSLContext] = {}

    def dial(self, sockets: Sockets, timeout: float) -> socket.socket:
        """Return a socket, which only `sockets` may close. Raises OSError or HTTPException."""

        def connect() -> socket.socket:
            return sockets.connect(self.target.host, self.target.port, timeout)

        sock, is_demanded = connect(), False
        if not (self.target.is_https or self.target.has_token):
            return sock
        try:
            if self._may_be_plain(sock):
                # A tunnel on loopback may end on another host than the server's, so ask first.
                is_demanded, is_closed = self._probe(sock)
                if is_demanded or is_closed:
                    sockets.release(sock)
                    sock = connect()
                if not is_demanded and self._may_be_plain(sock):
                    return sock
            return self._authenticate(sockets, sock, connect)
        except BaseException as error:
            sockets.release(sock)
            if getattr(error, "reason", None) in _NOT_TLS and not self.target.is_https:
                raise SpeaksNoTls(is_demanded=is_demanded) from error
            raise

    def _may_be_plain(self, sock: socket.socket) -> bool:
        if self.target.is_https:
            return False
        peer = ipaddress.ip_address(canonical(sock.getpeername()[0]))
        return peer.is_loopback or self.target.allows_plain

    def _probe(self, sock: socket.socket) -> tuple[bool, bool]:
        """Return whether the server refuses plain HTTP on this path, and whether it hangs up."""
        path, host = self.target.base_path + PROBE_PATH, self.target.host_header
        sock.sendall(f"HEAD {path} HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
        with http.client.HTTPResponse(sock, method="HEAD") as response:
            response.begin()
            return TLS_REQUIRED_HEADER in response.headers, bool(response.will_close)

    def _authenticate(
        self, sockets: Sockets, sock: socket.socket, connect: Callable[[], socket.socket]
    ) -> socket.socket:
        """Accept the token's key under any name, or an authority's certificate for this host.

        The two need different checks, so the second takes a handshake of its own.
        """
        failures: dict[bool, ssl.SSLCertVerificationError] = {}
        first = self._expects_token_key
        for by_token in (first, not first):
            context = self._context(by_token)
            try:
                secure = sockets.start_tls(
                    connect() if failures else sock, context, self.target.host
                )
            except ssl.SSLCertVerificationError as error:
                failures[by_token] = error
            else:
                self._expects_token_key = by_token
                return secure
        if failures[True].verify_code == _X509_V_ERR_CERT_SIGNATURE_FAILURE:
            raise OtherToken
        raise failures[False]

    def _context(self, by_token: bool) -> ssl.SSLContext:
        """Make each context on first use, since either takes up to a tenth of a second."""
        if by_token not in self._contexts:
            if by_token:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                context.load_verify_locations(cadata=self._authority())
                context.check_hostname = False
                context.verify_flags |= _X509_V_FLAG_NO_CHECK_TIME
            else:
                context = ssl.create_default_context()  # This honours SSL_CERT_FILE.
            self._contexts[by_token] = context
        return self._contexts[by_token]
