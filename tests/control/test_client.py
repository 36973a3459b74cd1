"""The public client: its defaults, arguments, waiting and errors."""

import http.server
import json
import ssl
import subprocess
import sys
import threading

import pytest

import ctrlplane
from ctrlplane import Client, ControlPlaneError
from ctrlplane._client import long_poll
from ctrlplane._client.membership import Membership
from ctrlplane._schema.errors import Unreachable
from tests.support.waiting import eventually

from .support import CONTACT_SECRET, ROOT, TIMEOUT, regions


def sockets_of(client):
    return Membership(client, timeout=TIMEOUT).descriptors()


def test_importing_loads_no_server():
    code = "import sys, ctrlplane; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not {"aiohttp", "yaml", "typer", "rich", "sqlite3"} & set(loaded)
    assert sorted(ctrlplane.__all__) == [
        "Client",
        "CommandFailed",
        "ControlPlaneError",
        "Job",
        "embedded",
        "scoped_token",
    ]


def test_defaults_come_from_the_environment(start, monkeypatch, closed_port):
    assert (Client().url, Client().scope) == ("http://127.0.0.1:3000", "default")
    server = start(token="sécret token")
    monkeypatch.setenv("MESHRDMA_CTRL_URL", server.url.removeprefix("http://") + "/")
    monkeypatch.setenv("MESHRDMA_TOKEN", "sécret token")
    for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{closed_port}")
    # Plain http must not load certificates.
    monkeypatch.setattr(ssl, "create_default_context", None)
    with Client() as client:
        assert (client.url, client.list_agents()) == (server.url, [])


@pytest.mark.parametrize("url", ["", "ftp://h", "h:port", "h:99999", "::1:80", "a b", "a..b"])
def test_a_bad_url_is_a_value_error(url):
    with pytest.raises(ValueError, match="not a URL"):
        Client(url)


@pytest.mark.parametrize("options", [{"url": "http://u:hunter2@h"}, {"token": "hunter2\n"}])
def test_a_refused_secret_is_not_quoted(options):
    with pytest.raises(ValueError, match="token") as caught:
        Client(**options)
    assert "hunter2" not in str(caught.value)


def test_listing_is_sorted_selected_and_scoped(client, connect, join):
    join("b", role="decode", rank="3", spare="true")
    join("a", role="decode")
    join("c", role="prefill")
    join("a", via=connect(scope="other"), role="prefill")
    assert client.list_agents() == ["a", "b", "c"]
    assert client.list_agents({"role": "prefill"}) == ["c"]
    assert client.list_agents({"role": "decode", "rank": 3, "spare": True}) == ["b"]


@pytest.mark.parametrize("round_seconds", [0.01, 30])
def test_listing_waits_for_enough_matches(connect, join, threads, monkeypatch, round_seconds):
    monkeypatch.setattr(long_poll, "MAX_WAIT_SECONDS", round_seconds)
    waiter = connect()
    waiting = threads.submit(waiter.list_agents, {"role": "x"}, at_least=2)
    eventually(lambda: sockets_of(waiter))
    join("gone", role="x").leave(TIMEOUT)
    join("other", role="y")
    join("a", role="x")
    assert not waiting.done()
    join("b", role="x")
    assert waiting.result(TIMEOUT) == ["a", "b"]


@pytest.mark.parametrize("timeout", [0, 0.05])
def test_a_timeout_says_how_many_were_seen(client, join, timeout):
    join("a")
    with pytest.raises(TimeoutError, match="saw 1 of 3"):
        client.list_agents(at_least=3, timeout=timeout)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"at_least": -1}, ValueError),
        ({"at_least": 1.5}, TypeError),
        ({"timeout": float("nan")}, ValueError),
        ({"timeout": "1"}, TypeError),
        ({"select": "role=x"}, TypeError),
    ],
)
def test_wrong_arguments_are_refused(client, options, error):
    with pytest.raises(error):
        client.list_agents(**options)


def test_close_wakes_a_waiting_call(client, threads):
    waiting = threads.submit(client.list_agents, at_least=1)
    eventually(lambda: sockets_of(client))
    client.close()
    assert "is closed" in str(waiting.exception(TIMEOUT))
    with pytest.raises(ControlPlaneError, match="is closed"):
        client.get_resource("a")


def test_a_resource_is_plain_json_without_the_contact(client, join):
    join("a", regions("z", "y"), role="x")
    resource = client.get_resource("a")
    assert set(resource) == {
        *("capabilities", "state", "status", "load", "counters"),
        *("alias", "host", "labels", "nics", "transports", "memory_keys", "regions"),
    }
    assert resource["memory_keys"] == ["y", "z"]
    assert resource["regions"]["y"] == {"name": "y", "nbytes": 64, "access": "rw"}
    assert resource["nics"][0]["ports"] == [{"port": 1, "link_type": "Loopback", "state": "ACTIVE"}]
    assert CONTACT_SECRET not in json.dumps(resource)
    assert client.get_resource("b") is None


def test_threads_share_a_client(client, join, threads):
    def publish(alias):
        member = join(alias, via=client)
        for number in range(8):
            member.update(regions(f"{alias}{number}"))
            assert len(client.get_resource(alias)["memory_keys"]) == number + 1

    list(threads.map(publish, "abcdefgh", timeout=TIMEOUT))
    assert len(sockets_of(client)) <= 8


def test_no_server_is_unreachable(closed_port):
    with pytest.raises(Unreachable, match=f"{closed_port}.*ctrlplane serve"):
        Client(f"127.0.0.1:{closed_port}").list_agents()


@pytest.mark.parametrize(
    ("answer", "error", "message"),
    [
        (b"HTTP/1.0 200 OK\r\n\r\n[]", ControlPlaneError, "is not a ctrlplane"),
        (b"HTTP/1.0 502 Bad\r\n\r\n", Unreachable, "gateway"),
        (b"HTTP/1.0 200 OK\r\nCtrlplane-Api: 2\r\n\r\n[]", ControlPlaneError, "speaks API '2'"),
        (b"HTTP/1.0 200 OK\r\nCtrlplane-Api: 1\r\n\r\n<p>", ControlPlaneError, "makes no sense"),
        (b"SSH-2.0-x\r\n\r\n", Unreachable, "is not a ctrlplane"),
    ],
)
def test_another_kind_of_server_is_named_as_such(stack, answer, error, message):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(answer)

    other = stack.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Handler))
    threading.Thread(target=other.handle_request, daemon=True).start()
    client = stack.enter_context(Client(f"127.0.0.1:{other.server_port}"))
    with pytest.raises(ControlPlaneError, match=message) as caught:
        client.get_resource("a")
    assert caught.type is error
