"""The server's handling of addresses, tokens, TLS and bad requests."""

import shutil
import socket
import subprocess
import threading
from urllib.parse import urlsplit

import httpx
import msgspec
import pytest

import ctrlplane
from ctrlplane import ControlPlaneError
from ctrlplane._client.membership import Membership
from ctrlplane._schema.errors import Rejected, Unauthorized
from ctrlplane._schema.limits import MAX_BODY_BYTES
from ctrlplane._schema.models import Changes, Host
from ctrlplane._server.http.routes import ROUTES

from .support import ROOT, TIMEOUT, post, record, regions, specs


@pytest.fixture
def http():
    with httpx.Client(trust_env=False, verify=False) as http:
        yield http


def send_raw(server, data):
    address = ("127.0.0.1", urlsplit(server.url).port)
    with socket.create_connection(address, TIMEOUT) as sock:
        sock.sendall(data)
        return sock.recv(4096)


def test_embedded_frees_its_port_and_thread():
    threads_before = set(threading.enumerate())
    with ctrlplane.embedded() as first:
        port = urlsplit(first.url).port
        with pytest.raises(ControlPlaneError, match="already in use"):
            ctrlplane.embedded(port=port)
    first.close()
    with ctrlplane.embedded(port=port) as second, ctrlplane.Client(second.url) as client:
        assert client.list_agents() == []
    assert set(threading.enumerate()) <= threads_before


def test_embedded_needs_a_token_beyond_loopback():
    with pytest.raises(ValueError, match="token"):
        ctrlplane.embedded("0.0.0.0")


def test_ipv6(start, connect, join):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError as error:
        pytest.skip(f"no IPv6 loopback: {error}")
    client = connect(start(host="::1"))
    join("a", via=client)
    assert client.url.startswith("http://[::1]:")
    assert client.list_agents() == ["a"]


def test_only_healthz_and_static_pages_answer_without_the_token(start, http):
    url = start(token="right").url
    statuses = {
        (r.method, r.path): http.request(r.method, url + r.path).status_code for r in ROUTES
    }
    scripts = [f"/{it.name}" for it in (ROOT / "ctrlplane/_server/http/page").glob("*.js")]
    for path in ("/healthz", "/", *scripts, "/page.css", "/openapi.json"):
        assert statuses.pop(("GET", path)) == 200
    assert set(statuses.values()) == {401}


@pytest.mark.parametrize("token", [None, "wr0ng"])
def test_a_bad_token_is_unauthorized_even_with_a_large_body(start, connect, join, token):
    client = connect(start(token="r1ght"), token=token)
    with pytest.raises(Unauthorized) as caught:
        join("a", regions(*(f"{number:500}" for number in range(5000))), via=client)
    assert "r1ght" not in str(caught.value)
    assert "wr0ng" not in str(caught.value)


def test_a_malformed_request_does_not_log_its_token(start, caplog):
    request = b"GET / HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer r1ght\x01\r\n\r\n"
    assert b" 400 " in send_raw(start(token="r1ght"), request)
    assert "not valid HTTP" in caplog.text
    assert "r1ght" not in caplog.text


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"scope": "\xff"}', b'{"scope": 1}'])
def test_a_malformed_body_is_rejected(server, http, body):
    for route in ROUTES:
        if route.method == "POST":
            response = http.post(server.url + route.path, content=body)
            assert (response.status_code, response.json()["error"]) == (400, "rejected")


def test_an_oversized_body_is_refused_unread(server):
    head = b"POST /v1/join HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n" % (MAX_BODY_BYTES + 1)
    assert b" 413 " in send_raw(server, head)


@pytest.mark.parametrize(
    ("mine", "changes"),
    [
        (record("x" * 257), Changes()),
        (record("a", note="x" * 1025), Changes()),
        (msgspec.structs.replace(record("a"), host=Host("x" * 2**18, "")), Changes()),
        (record("a"), regions("x" * 1025)),
        (record("a"), specs("x" * 257)),
    ],
)
def test_the_server_checks_the_limits_itself(client, mine, changes):
    with pytest.raises(Rejected, match="the limit is"):
        Membership(client, timeout=TIMEOUT).join(mine, changes)
    assert client.list_agents() == []


CALLER = {"scope": "s", "alias": "a", "run": "r", "owner": "o" * 16}
JOB = {"id": "1", "command": "work"}


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/search", {"scope": ""}, "scope must not be empty"),
        ("/v1/search", {"select": {"": "x"}}, "label name"),
        ("/v1/announcements", {"topic": "w", "scope": "\n"}, "scope must be printable"),
        ("/v1/announcements", {"topic": ""}, "topic must not be empty"),
        ("/v1/order", {"alias": "", "order": "stop"}, "alias must not be empty"),
        ("/v1/heartbeat", {"caller": CALLER | {"alias": ""}}, "alias must not be empty"),
        ("/v1/watch", {"caller": CALLER | {"scope": ""}}, "scope must not be empty"),
        ("/v1/update", {"caller": CALLER, "changes": {"announcements": {"": 1}}}, "topic"),
        ("/v1/jobs/submit", JOB | {"to": ""}, "to must not be empty"),
        ("/v1/jobs/broadcast", JOB | {"args": "x" * 2**19}, "args is"),
        (
            "/v1/jobs/finish",
            {"caller": CALLER, "id": "1", "claim": "", "result": "x" * 2**19},
            "result",
        ),
        ("/v1/topology", {"topology": {"links": [{"kind": "star"}]}}, "links[0]"),
        ("/v1/topology", {"topology": {"links": [{"kind": "x"}]}}, "links[0]"),
        ("/v1/topology", {"topology": {"links": [{"kind": "ring", "selct": {}}]}}, "links[0]"),
        ("/v1/topology", {"topology": {"links": [{"kind": "ring", "select": {"": ""}}]}}, "label"),
    ],
)
def test_the_server_checks_every_kind_of_body(server, path, body, message):
    response = post(server, path, body)
    assert response.status_code == 400
    assert message in response.json()["message"]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls(start, connect, join, follow, tmp_path, monkeypatch):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*command.split(), "-out", cert, "-keyout", key], check=True)
    server = start(tls_cert=cert, tls_key=key)
    with pytest.raises(ControlPlaneError, match="SSL_CERT_FILE"):
        connect(server).list_agents()
    monkeypatch.setenv("SSL_CERT_FILE", str(cert))
    member = join("a", via=connect(server))
    follower = follow(member)
    member.update(specs("b"))
    assert list(follower.views()) == ["b"]
    assert len(member.descriptors()) == 2
    follower.close()
    assert follower.step() is None
