"""How a client tells the true server from an impostor, by nothing but its token."""

import datetime
import os
import signal
import socket
import ssl
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import ctrlplane
from ctrlplane import ControlPlaneError
from ctrlplane._schema import certificates, tokens
from ctrlplane._schema.errors import Unauthorized

from .support import TIMEOUT

TOKEN = "the-administrators-token"


def https(server, host="127.0.0.1"):
    return SimpleNamespace(url=f"https://{host}:{server.url.rpartition(':')[2]}")


def scoped():
    return ctrlplane.scoped_token("team", token=TOKEN)


def resigned(pem, key, *, subject=None):
    """Return a copy of a certificate that holds `key` and is signed by it."""
    model = x509.load_pem_x509_certificate(pem.encode())
    builder = x509.CertificateBuilder(
        subject or model.issuer,
        subject or model.subject,
        key.public_key(),
        model.serial_number,
        model.not_valid_before_utc,
        model.not_valid_after_utc,
        list(model.extensions),
    )
    return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()


@pytest.fixture
def mock_server(stack, threads, tmp_path):
    """Starts a TLS server that shows `chain`, and lists what each client says after a handshake."""

    def start(chain, key):
        pem = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        (path := tmp_path / "mock.pem").write_text(pem.decode() + chain)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(path)
        listener, heard = stack.enter_context(socket.create_server(("127.0.0.1", 0))), []

        def serve():
            while True:  # The shutdown below ends it.
                sock = listener.accept()[0]
                sock.settimeout(TIMEOUT)
                try:
                    with context.wrap_socket(sock, server_side=True) as secure:
                        heard.append(secure.recv(4096))
                except (ssl.SSLError, ConnectionError):
                    continue  # The client has refused the certificate.

        threads.submit(serve)
        stack.callback(listener.shutdown, socket.SHUT_RDWR)
        return SimpleNamespace(url=f"https://127.0.0.1:{listener.getsockname()[1]}", heard=heard)

    return start


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_either_kind_of_token_knows_every_replica(start, connect, join, follow, host):
    for server in (start(token=TOKEN), start(token=TOKEN)):
        member = join("a", via=connect(https(server, host), token=scoped()))
        assert follow(member).snapshot == {}
        assert connect(https(server, host), scope="team", token=TOKEN).list_agents() == ["a"]


@pytest.mark.parametrize(
    ("token", "message"), [("wrong", "another token"), (None, "needs a token")]
)
def test_a_wrong_or_missing_token_is_unauthorized(start, connect, token, message):
    with pytest.raises(Unauthorized, match=message):
        connect(https(start(token=TOKEN)), token=token).list_agents()


@pytest.mark.parametrize("kind", ["self-signed", "another token", "copy", "scoped holder"])
def test_an_impostor_receives_nothing(mock_server, connect, kind):
    key = ec.generate_private_key(ec.SECP256R1())
    genuine = certificates.server_certificate(tokens.server_private_key(TOKEN), "127.0.0.1")
    if kind == "self-signed":
        chain = resigned(genuine, key, subject=x509.Name.from_rfc4514_string("CN=localhost"))
    elif kind == "another token":
        key = tokens.server_private_key("another")
        chain = certificates.server_certificate(key, "127.0.0.1")
    elif kind == "copy":
        chain = resigned(genuine, key) + genuine
    else:
        key = tokens.server_private_key(scoped())
        authority = certificates.authority_for_client(scoped())
        chain = certificates.server_certificate(key, "127.0.0.1")
        chain += resigned(authority, key) + authority
    impostor = mock_server(chain, key)
    for token in (TOKEN, scoped()):
        with pytest.raises(ControlPlaneError, match=r"impostor|not trusted"):
            connect(impostor, token=token).list_agents()
    assert impostor.heard == []


@pytest.mark.parametrize("year", [1975, 2500])
def test_the_key_is_enough_whatever_the_name_and_the_clocks(
    mock_server, connect, monkeypatch, year
):
    class Clock(datetime.datetime):
        @classmethod
        def now(cls, zone):
            return cls(year, 1, 1, tzinfo=zone)

    monkeypatch.setattr(certificates, "datetime", SimpleNamespace(datetime=Clock, UTC=datetime.UTC))
    key = tokens.server_private_key(TOKEN)
    server = mock_server(certificates.server_certificate(key, "elsewhere.test"), key)
    with pytest.raises(ControlPlaneError, match="no answer"):
        connect(server, token=TOKEN).list_agents()
    assert TOKEN.encode() in server.heard[0]


def test_an_authority_is_trusted_only_for_its_host(mock_server, connect, tmp_path, monkeypatch):
    key = tokens.server_private_key("another")
    (path := tmp_path / "authority.pem").write_text(certificates.authority_for_client("another"))
    monkeypatch.setenv("SSL_CERT_FILE", str(path))
    server = mock_server(certificates.server_certificate(key, "elsewhere.test"), key)
    with pytest.raises(ControlPlaneError):
        connect(server, token=TOKEN).list_agents()
    assert server.heard == []


def test_the_server_takes_only_tls_1_3(start):
    context = ssl.create_default_context(cadata=certificates.authority_for_client(TOKEN))
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    address = "127.0.0.1", int(start(token=TOKEN).url.rpartition(":")[2])
    with socket.create_connection(address) as sock, pytest.raises(ssl.SSLError) as refusal:
        context.wrap_socket(sock, server_hostname="127.0.0.1")
    assert not isinstance(refusal.value, ssl.SSLCertVerificationError)


def test_a_python_that_was_built_for_an_old_libc_can_serve(start, connect, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # conda-forge's has none.
    assert connect(https(start(token=TOKEN)), token=TOKEN).list_agents() == []


def test_a_name_that_is_not_ascii_writes_nothing_to_the_log(spawn, connect):
    server, hello = spawn("--port", 0, "--token", TOKEN), ssl.MemoryBIO()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with pytest.raises(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), hello, server_hostname="cafe.test").do_handshake()
    with socket.create_connection(("127.0.0.1", server.port), TIMEOUT) as sock:
        sock.sendall(hello.read().replace(b"cafe.test", b"caf\xe9.test"))
        sock.recv(1)
    assert connect(https(server), token=TOKEN).list_agents() == []
    assert server.stop(signal.SIGTERM) == ""


def test_closing_leaves_no_socket_of_an_idle_or_silent_client(start, connect, stack):
    server = start(token=TOKEN)
    port = int(server.url.rpartition(":")[2])
    stack.enter_context(socket.create_connection(("127.0.0.1", port)))
    assert connect(https(server), token=TOKEN).list_agents() == []
    server.close()
    assert [it for it in psutil.Process().net_connections() if it.laddr.port == port] == []


def test_a_program_without_a_token_does_not_load_cryptography():
    program = (
        "import sys, ctrlplane, meshrdma\n"
        "with ctrlplane.embedded() as ctrl, meshrdma.start_peer_agent(ctrl.url):\n"
        "    assert 'cryptography' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


def test_the_variable_for_plain_http_is_0_or_1(monkeypatch):
    monkeypatch.setenv("MESHRDMA_PLAIN_HTTP", "false")
    with pytest.raises(ValueError, match="must be 0 or 1"):
        ctrlplane.Client()
