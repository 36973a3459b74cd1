"""The C side's TLS session, on a pair of sockets."""

import contextlib
import datetime
import errno
import os
import socket
import ssl
import subprocess
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from meshrdma import _core
from tests.native.building import HERE, ROOT
from tests.support.needs import require

KEY = bytes(range(32))
ROUNDS = 5  # A handshake needs fewer.


@pytest.fixture
def sockets():
    _core.load_tls(None)
    one, other = socket.socketpair()
    with one, other:
        yield one, other


def shake_hands(sockets, server_key=KEY):
    ends = (
        (sockets[0], _core.TlsSession(KEY, True)),
        (sockets[1], _core.TlsSession(server_key, False)),
    )
    assert [[_core.shake_hands_now(*end) for end in ends] for _ in range(ROUNDS)][-1] == [True] * 2
    return ends


def drain(end):
    return b"".join(iter(lambda: _core.receive_now(*end, 4096), b""))


def test_the_declarations_agree_with_openssls_headers():
    require(Path("/usr/include/openssl/ssl.h").exists(), "OpenSSL", "apt-get install libssl-dev")
    source = HERE / "openssl_declarations.c"
    subprocess.run(["cc", "-fsyntax-only", f"-I{ROOT / 'csrc'}", source], check=True)


def test_another_key_ends_the_handshake(sockets):
    with pytest.raises(OSError, match="TLS") as caught:
        shake_hands(sockets, server_key=bytes(32))
    assert caught.value.errno == errno.EBADMSG


def test_a_server_with_a_certificate_in_place_of_the_key_is_refused(sockets, tmp_path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=any")
    now = datetime.datetime.now(datetime.UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now)
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (tmp_path / "both.pem").write_bytes(
        builder.sign(key, hashes.SHA256()).public_bytes(pem)
        + key.private_bytes(pem, form, serialization.NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "both.pem")
    sockets[1].setblocking(False)
    client = sockets[0], _core.TlsSession(KEY, True)
    with context.wrap_socket(sockets[1], True, do_handshake_on_connect=False) as server:
        assert not _core.shake_hands_now(*client)
        with contextlib.suppress(ssl.SSLWantReadError):
            server.do_handshake()
        with pytest.raises(OSError, match="TLS"):
            _core.shake_hands_now(*client)


@pytest.mark.parametrize("room", [4096, 30_000, 200_000])
def test_a_send_counts_exactly_the_bytes_that_the_peer_can_read(sockets, room):
    """A lane takes a reply to bytes that it believes to be unsent for a malformed frame."""
    sender, receiver = shake_hands(sockets)
    sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, room)
    data = os.urandom(2**20 + 17)
    sent, received = 0, b""
    for _ in range(len(data) // 1000):
        sent += _core.send_now(*sender, data[sent:])
        received += drain(receiver)
        assert len(received) == sent
    assert received == data


def test_the_key_changes_long_before_it_is_worn_out(sockets):
    sender, receiver = shake_hands(sockets)
    sizes = []
    for _ in range(2**16 + 10):
        assert _core.send_now(*sender, b"x") == 1
        sizes.append(len(sockets[1].recv(4096, socket.MSG_PEEK)))
        assert drain(receiver) == b"x"
    assert sizes.count(sizes[0]) == len(sizes) - 1  # A KeyUpdate precedes one of the records.
