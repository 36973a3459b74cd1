"""The server's TLS contexts, from `--tls-cert` or else from the token."""

import contextlib
import ctypes
import functools
import os
import ssl
import time
from collections.abc import Callable
from pathlib import Path

from ctrlplane._schema import tokens
from ctrlplane._server.settings import Settings

# It returns the context for a connection that has arrived at the given address of the server.
Contexts = Callable[[str], ssl.SSLContext]

_CACHED_HOSTS = 256
_RENEWAL_SECONDS = 30 * 86_400
_MFD_CLOEXEC = 1


def contexts_for(settings: Settings) -> Contexts | None:
    """Return None for a server without TLS. This blocks for about a tenth of a second."""
    if settings.tls_cert is not None:
        context = _from_files(settings.tls_cert, settings.tls_key)
        return lambda address: context
    return None if settings.token is None else _TokenContexts(settings.token)


def _from_files(certificate: Path, key: Path | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key)
    except OSError as error:
        raise ValueError(
            f"cannot load {certificate} and {key} as a PEM certificate and its key: {error}"
        ) from error
    return context


class _TokenContexts:
    """Certifies the name that a client asks for, or else the address that it has reached.

    Our client checks only the key. Browsers and other programs check the name too.
    """

    def __init__(self, token: str) -> None:
        # cryptography is imported here so that a server without a token does not load it.
        from cryptography.hazmat.primitives.serialization import (
            Encoding,
            NoEncryption,
            PrivateFormat,
        )

        from ctrlplane._schema.certificates import server_certificate

        key = tokens.server_private_key(token)
        self._key_pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        self._certify = functools.partial(server_certificate, key)
        self._cached = functools.lru_cache(_CACHED_HOSTS)(self._make)
        self("127.0.0.1")  # A host that cannot make a context should fail now.

    def __call__(self, host: str) -> ssl.SSLContext:
        return self._cached(host, time.time() // _RENEWAL_SECONDS)

    def _make(self, host: str, period: float) -> ssl.SSLContext:
        """`period` is only part of the cache's key, so that a certificate is renewed in time."""
        pem = self._key_pem + self._certify(host).encode()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.num_tickets = 0  # Clients keep their connections, and resume none.
        context.sni_callback = self._switch
        # The ssl module loads a key only from a path, and this file is on no disk.
        with open(_memfd_create(), "wb", buffering=0) as file:
            file.write(pem)
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context

    def _switch(
        self, connection: ssl.SSLSocket | ssl.SSLObject, name: str | None, context: object
    ) -> None:
        # No certificate can hold a malformed name, so such a client gets that of the address.
        with contextlib.suppress(ValueError):
            if name is not None:
                connection.context = self(name)


def _memfd_create() -> int:
    """A Python that was built for an old libc, such as conda-forge's, lacks `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"ctrlplane-key", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor
